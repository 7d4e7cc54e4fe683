"""Generation: a batch of prompts is read once, and then each row grows by a token at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from minilora.core.attention import Rows
from minilora.core.batch import share_prefixes
from minilora.core.cache import Cache
from minilora.core.kernels import on_device
from minilora.errors import InputError, RunFailed
from minilora.models.decoder import Decoder

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0
    top_p: float = 1
    batch_size: int = 1  # how many prompts are answered at once


def pick(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """[rows, vocab] -> [rows]."""
    if temperature == 0:
        return logits.argmax(dim=-1)
    logits = logits.float()
    # With the largest logit at 0, even a tiny temperature cannot overflow.
    logits = logits - logits.amax(dim=-1, keepdim=True)
    probabilities = (logits / max(temperature, 1e-30)).softmax(dim=-1)
    probabilities, tokens = probabilities.sort(descending=True)
    mass_before = probabilities.cumsum(dim=-1) - probabilities  # The likeliest token always stays.
    probabilities = probabilities.masked_fill(mass_before >= top_p, 0)
    return tokens.gather(1, torch.multinomial(probabilities, 1))[:, 0]


def check_prompt(ids: list[int], max_positions: int) -> None:
    if not ids:
        raise InputError("the prompt is empty. Give some text to go on from.")
    if len(ids) >= max_positions:
        raise InputError(
            f"the prompt has {len(ids)} tokens, and the model takes {max_positions}. Shorten it."
        )


@torch.no_grad()
def new_tokens(
    model: Decoder, prompts: list[list[int]], sampling: Sampling, stops: Collection[int], vocab: int
) -> Iterator[tuple[int, int]]:
    """Yields (row, token) as each is made. A row that ends by itself ends with one of `stops`.

    `vocab` is the tokenizer's size. The model's spare tokens beyond it have no text.
    """
    limits = []
    for prompt in prompts:
        check_prompt(prompt, model.sizes.positions)
        limits.append(min(len(prompt) + sampling.max_new_tokens, model.sizes.positions))
    ids, paths = share_prefixes(prompts)
    cache = Cache(Rows(paths, model.device), capacity=max(limits))
    last_slots = [path[-1] for path in paths]
    hidden = model(on_device(ids, model.device), cache)[last_slots]  # [rows, width]

    active = list(range(len(prompts)))  # the rows that are still growing
    while True:
        logits = model.lm_head(hidden)[:, :vocab]  # [active, vocab]
        if not logits.amax().isfinite():
            raise RunFailed("The model's output is not finite. Try --dtype bf16 or fp32.")
        tokens = pick(logits, sampling.temperature, sampling.top_p).tolist()
        yield from zip(active, tokens, strict=True)

        keep = []
        for index, row in enumerate(active):
            has_room = cache.lengths[index] + 1 < limits[row]
            if has_room and tokens[index] not in stops:
                keep.append(index)
        if not keep:
            return
        active = [active[index] for index in keep]
        cache.advance(keep)
        hidden = model(on_device([tokens[index] for index in keep], model.device), cache)
