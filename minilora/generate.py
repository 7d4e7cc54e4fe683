"""Answers: a batch of prompts is read once, and then each row grows by a token at a time."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

from minilora.assemble import Assembly
from minilora.attention import Cache, Rows
from minilora.config import Config
from minilora.data.batches import share_prefixes
from minilora.data.chat import Format, readable
from minilora.data.dataset import Source, each_row, open_files
from minilora.data.shapes import Conversation, read_prompt
from minilora.data.tokenizer import Tokenizer
from minilora.device import on_device, tune_allocator
from minilora.messages import InputError, RunFailed, note
from minilora.models.decoder import Decoder, evaluating

UNFINISHED = "did not end within --max-new-tokens or the model's length."


def pick(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """[rows, vocab] -> [rows]."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = logits.float()
    scaled = (logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)
    p, order = scaled.softmax(-1).sort(descending=True)
    p = p.masked_fill(p.cumsum(-1) - p >= top_p, 0)  # the likeliest token always stays
    return order.gather(1, torch.multinomial(p, 1))[:, 0]


def check_prompt(ids: list[int], model: Decoder) -> list[int]:
    if not ids:
        raise InputError("the prompt is empty. Give some text to go on from.")
    if len(ids) >= (limit := model.sizes.positions):
        raise InputError(
            f"the prompt has {len(ids)} tokens, and the model takes {limit}. Shorten it."
        )
    return ids


@torch.no_grad()
def new_tokens(
    model: Decoder, form: Format, prompts: list[list[int]], config: Config
) -> Iterator[tuple[int, int]]:
    """Yields (row, token) as each is made. A row that ends by itself ends with a stop token."""
    ids, paths = share_prefixes([check_prompt(prompt, model) for prompt in prompts])
    limits = [min(len(p) + config.max_new_tokens, model.sizes.positions) for p in prompts]
    cache, active = Cache(Rows(paths, model.device), max(limits)), list(range(len(prompts)))
    hidden = model(on_device(ids, model.device), cache)[[path[-1] for path in paths]]
    while True:
        logits = model.lm_head(hidden)[:, : form.tokenizer.size]  # spare rows have no text
        if not logits.amax().isfinite():
            raise RunFailed("The model's output is not finite. Try --dtype bf16 or fp32.")
        tokens = pick(logits, config.temperature, config.top_p).tolist()
        yield from zip(active, tokens, strict=True)
        keep = [
            place
            for place, row in enumerate(active)
            if tokens[place] not in form.stops and cache.lengths[place] + 1 < limits[row]
        ]
        if not keep:
            return
        active = [active[place] for place in keep]
        cache.advance(keep)
        hidden = model(on_device([tokens[place] for place in keep], model.device), cache)


def complete(
    model: Decoder, form: Format, prompts: list[list[int]], config: Config
) -> Iterator[tuple[str, bool]]:
    """Each prompt's answer, and whether it stopped by itself. A batch is answered at a time."""
    for start in range(0, len(prompts), config.batch_size):
        batch = prompts[start : start + config.batch_size]
        answers: list[list[int]] = [[] for _ in batch]
        with evaluating(model):
            for row, token in new_tokens(model, form, batch, config):
                answers[row].append(token)
        for ids in answers:
            ended = ids[-1] in form.stops
            yield form.tokenizer.decode(ids[:-1] if ended else ids), ended


def text_pieces(tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """A token alone loses its spacing or is half a character, so all are decoded each time."""
    ids: list[int] = []
    shown = ""
    for token in tokens:
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):
            yield text[len(shown) :]
            shown = text
    yield tokenizer.decode(ids)[len(shown) :]


def stream(model: Decoder, form: Format, prompt: list[int], config: Config) -> str:
    answer, ended = "", False

    def tokens() -> Iterator[int]:
        nonlocal ended
        for _, token in new_tokens(model, form, [prompt], config):
            if not (ended := token in form.stops):
                yield token

    for piece in text_pieces(tokens(), form.tokenizer):
        print(piece, end="", flush=True)
        answer += piece
    print(flush=True)
    if not ended:
        note(f"The answer {UNFINISHED}")
    return answer


def chat(model: Decoder, form: Format, config: Config) -> None:
    note("Type a message. /new starts again; /exit or Ctrl-D ends the chat.")
    talk = Conversation([])
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if (text := (sys.stdin.readline() or "/exit").strip()) == "/exit":
            return
        if text == "/new":
            talk.messages.clear()
        elif text:
            talk.messages.append(form.user_turn(text))
            try:
                answer = form.tokenizer.escape(stream(model, form, form.prompt_ids(talk), config))
                talk.messages.append({"role": "assistant", "content": answer})
            except InputError as error:
                talk.messages.pop()
                note(f"Not answered: {error} /new starts again.")


def questions(parts: Assembly, sources: list[Source]) -> Iterator[tuple[str, list[int]]]:
    """The text and the ids of --prompt, or of each row of --data."""
    config, form = parts.config, parts.form
    if config.prompt is not None:
        yield config.prompt, check_prompt(form.bare_prompt_ids(config.prompt), parts.model)
    for row, shape in islice(each_row(config, sources, answers=False), config.max_rows):
        content = read_prompt(row, shape, form.tokenizer.escape)
        text = content if isinstance(content, str) else readable(content.messages[-1]["content"])
        try:
            yield text, check_prompt(form.prompt_ids(content), parts.model)
        except InputError as error:
            raise row.error(str(error)) from None


def generate(config: Config) -> None:
    chatting = config.prompt is None and not config.data
    if config.prompt is not None and config.data:
        raise InputError("--prompt and --data are both given. Give one.")
    if config.json and chatting:
        raise InputError("--json needs something to answer. Add --prompt or --data.")
    sources = open_files(config, config.data, answers=False) if config.data else []
    parts = Assembly(config, sources, chatting)
    asked = list(questions(parts, sources))
    model, form, prompts = parts.model, parts.form, [ids for _, ids in asked]
    parts.check_token(max(map(max, prompts), default=0))
    parts.load_for_use(max(map(len, prompts), default=1))
    tune_allocator(roomy=True)
    torch.manual_seed(config.seed)
    if chatting:
        chat(model, form, config)
    elif not (config.data or config.json):
        stream(model, form, prompts[0], config)
    else:
        unfinished, answers = 0, complete(model, form, prompts, config)
        bar = tqdm(asked, "answering", unit=" rows", delay=1, disable=None)
        for (text, _), (answer, ended) in zip(bar, answers, strict=True):
            line = json.dumps({"prompt": text, "response": answer})
            tqdm.write(line if config.json else f"> {text}\n{answer}\n", sys.stdout)
            unfinished += not ended
        if unfinished:
            note(f"{unfinished} of the answers {UNFINISHED}")
