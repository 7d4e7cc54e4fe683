"""`generate`: answer one prompt, a file of prompts, or a live chat."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from tqdm import tqdm

from minilora.data.built_in import NO_CHAT_FORMAT
from minilora.data.chat import Format
from minilora.data.conversation import Conversation, Turn
from minilora.data.dataset import Source, each_entry
from minilora.data.tokenizer import readable
from minilora.errors import InputError
from minilora.loading.data import check_token, open_prompt_files
from minilora.loading.description import Description, describe
from minilora.loading.loaded import Loaded, complete, load_model, sampling_of
from minilora.models.sampling import Sampling, check_prompt, generating, new_tokens
from minilora.options.config import Config
from minilora.system.memory import tune_allocator
from minilora.system.messages import note, printable
from minilora.training.plugins import Plugins

UNFINISHED = "did not end within --max-new-tokens or the model's length."


class Prompt(NamedTuple):
    text: str
    ids: list[int]


def generate(config: Config, plugins: Plugins) -> None:
    chatting = config.prompt is None and not config.data
    if config.prompt is not None and config.data:
        raise InputError("--prompt and --data are both given. Give one.")
    if config.json and chatting:
        raise InputError("--json needs something to answer. Add --prompt or --data.")
    sources = open_prompt_files(config) if config.data else []
    description = describe(config, plugins.family, [source.shape for source in sources], chatting)
    prompts = list(read_prompts(description, sources))
    check_token(max((max(prompt.ids) for prompt in prompts), default=0), description)
    longest = max((len(prompt.ids) for prompt in prompts), default=1)
    loaded = load_model(description, plugins.layer, longest)
    tune_allocator(keep_freed=True)
    torch.manual_seed(config.seed)

    sampling = sampling_of(config)
    if chatting:
        chat(loaded, sampling)
    elif config.data or config.json:
        answer_all(loaded, prompts, sampling, config.json)
    else:
        stream(loaded, prompts[0].ids, sampling)


def read_prompts(description: Description, sources: list[Source]) -> Iterator[Prompt]:
    """That of --prompt, or one for each row of --data."""
    config = description.config
    form = description.form
    max_positions = description.stored.sizes.positions
    if config.prompt is not None:
        ids = form.bare_prompt_ids(config.prompt)
        check_prompt(ids, max_positions)
        yield Prompt(config.prompt, ids)
    marker = form.wording.answer_after
    for entry, source in islice(each_entry(sources), config.max_rows):
        try:
            content = source.reading.read_prompt(entry.row, source.shape, form.escape)
            if isinstance(content, str) and marker and marker in content:
                content = content.rpartition(marker)[0] + marker
            text = content if isinstance(content, str) else readable(content.turns[-1].text)
            if source.shape.text == "text" and not form.source.endswith(NO_CHAT_FORMAT):
                content = Conversation([form.user_turn(text)])  # The adapter learnt to answer it.
            ids = form.prompt_ids(content)
            check_prompt(ids, max_positions)
        except InputError as error:
            raise entry.row.error(str(error)) from None
        yield Prompt(text, ids)


def answer_all(loaded: Loaded, prompts: list[Prompt], sampling: Sampling, as_json: bool) -> None:
    answers = complete(loaded, [prompt.ids for prompt in prompts], sampling)
    bar = tqdm(prompts, "answering", unit=" rows", delay=1, disable=None)
    unfinished = 0
    for prompt, answer in zip(bar, answers, strict=True):
        if as_json:
            tqdm.write(json.dumps({"prompt": prompt.text, "response": answer.text}), sys.stdout)
        else:
            tqdm.write(printable(f"> {prompt.text}\n{answer.text}\n"), sys.stdout)
        unfinished += not answer.ended
    if unfinished:
        note(f"{unfinished} of the answers {UNFINISHED}")


def stream(loaded: Loaded, prompt: list[int], sampling: Sampling) -> str:
    """Prints the answer as it is made, and returns it."""
    stops = loaded.description.form.stops
    ended = False

    def tokens() -> Iterator[int]:
        nonlocal ended
        for _, token in new_tokens(loaded.model, [prompt], sampling, stops, loaded.tokenizer.size):
            ended = token in stops
            if not ended:
                yield token

    answer = ""
    with generating(loaded.model):
        for piece in text_pieces(tokens(), loaded.description.form):
            # A program that reads the answer from a pipe needs it exactly.
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            answer += piece
    print(flush=True)
    if not ended:
        note(f"The answer {UNFINISHED}")
    return answer


def text_pieces(tokens: Iterable[int], form: Format) -> Iterator[str]:
    """A token alone loses its spacing or is half a character, so all are decoded each time."""
    ids: list[int] = []
    text = shown = ""
    for token in tokens:
        ids.append(token)
        decoded = form.tokenizer.decode(ids)
        text = form.without_empty_block(decoded)
        may_be_empty_block = "".join(decoded.split()) in "".join(form.block)
        if not text.endswith("\ufffd") and not may_be_empty_block:
            yield text[len(shown) :]
            shown = text
    yield text[len(shown) :]


def chat(loaded: Loaded, sampling: Sampling) -> None:
    note("Type a message. /new starts again; /exit or Ctrl-D ends the chat.")
    form = loaded.description.form
    conversation = Conversation([])
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        text = line.strip()
        if not line or text == "/exit":
            return
        if text == "/new":
            conversation.turns.clear()
        elif text:
            conversation.turns.append(form.user_turn(text))
            try:
                answer = stream(loaded, form.prompt_ids(conversation), sampling)
            except InputError as error:
                conversation.turns.pop()
                note(f"Not answered: {error} /new starts again.")
                continue
            conversation.turns.append(Turn("assistant", form.escape(answer)))
