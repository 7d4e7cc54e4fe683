"""`generate`: answer one prompt, a file of prompts, or a live chat."""

import json
import sys
from collections.abc import Iterable, Iterator

import torch

from minilora.chat.conversation import Conversation, Turn
from minilora.errors import InputError
from minilora.fast.decode import generating
from minilora.models.generate import Sampling, new_tokens
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.data import open_files, read_prompts
from minilora.run.describe import describe
from minilora.run.evaluation import progress_bar
from minilora.run.loaded import Loaded, load_model, sampling_of
from minilora.system.memory import tune_allocator
from minilora.system.terminal import note, printable
from minilora.training.objective import Sample

UNFINISHED = "did not end within --max-new-tokens or the model's length."


def generate(config: Config, plugins: Plugins) -> None:
    chatting = config.prompt is None and not config.data
    if config.prompt is not None and config.data:
        raise InputError("--prompt and --data are both given. Give one.")
    if config.json and chatting:
        raise InputError("--json needs something to answer. Add --prompt or --data.")
    files = open_files(config, answers=False) if config.data else []
    description = describe(config, plugins, [file.shape for file in files], chatting=chatting)
    prompts = read_prompts(files, description)
    ids = [ids for _, ids in prompts]
    loaded = load_model(description, longest=max(map(len, ids), default=1))
    tune_allocator(keep_freed=True)
    torch.manual_seed(config.seed)
    sampling = sampling_of(config)
    if chatting:
        chat(loaded, sampling)
    elif not (config.data or config.json):
        stream(loaded, ids[0], sampling)
    else:
        unfinished = 0
        answers: Iterable[Sample] = loaded.complete(ids, sampling)
        if not sys.stdout.isatty():  # In a terminal, the answers themselves show the progress.
            answers = progress_bar(answers, "answering", len(ids))
        for (prompt, _), answer in zip(prompts, answers, strict=True):
            if config.json:
                print(json.dumps({"prompt": prompt, "response": answer.text}))
            else:
                print(printable(f"> {prompt}\n{answer.text}\n"))
            unfinished += not answer.ended
        if unfinished:
            note(f"{unfinished} of the answers {UNFINISHED}")


def stream(loaded: Loaded, prompt: list[int], sampling: Sampling) -> str:
    """Prints the answer as it is made, and returns it."""
    form = loaded.description.form
    tokens = []

    def until_the_end() -> Iterator[int]:
        for _, token in new_tokens(
            loaded.model, [prompt], sampling, form.stops, loaded.tokenizer.size
        ):
            tokens.append(token)
            if token not in form.stops:
                yield token

    answer = ""
    with generating(loaded.model):
        for piece in form.text_pieces(until_the_end()):
            # A program that reads the answer from a pipe needs it exactly.
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            answer += piece
    print(flush=True)
    if tokens[-1] not in form.stops:
        note(f"The answer {UNFINISHED}")
    return answer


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
