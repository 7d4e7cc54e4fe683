"""Generation: a batch of prompts is read once, and then each row grows by a token at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.cache import Cache
from ..errors import InputError, RunFailed
from .decoder import Decoder

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0
    top_p: float = 1
    batch_size: int = 1  # how many prompts are answered at once


def new_seeds(count: int) -> list[int]:
    """One for each answer, so that none depends on which others are made beside it."""
    return torch.randint(2**31, [count]).tolist()


def next_tokens(
    logits: Tensor, temperature: float, top_p: float, generators: list[torch.Generator]
) -> Tensor:
    """[rows, vocab] -> [rows]. Each row draws from its own generator."""
    if temperature == 0:
        return logits.argmax(dim=-1)
    logits = logits.float()
    # With the largest logit at 0, even a tiny temperature cannot overflow.
    logits = logits - logits.amax(dim=-1, keepdim=True)
    probabilities = (logits / max(temperature, 1e-30)).softmax(dim=-1)
    if top_p < 1:
        ranked, tokens = probabilities.sort(descending=True)
        mass_before = ranked.cumsum(dim=-1) - ranked  # The likeliest token always stays.
        probabilities.scatter_(1, tokens, ranked.masked_fill_(mass_before >= top_p, 0))
    # The Gumbel-max trick: if u is uniform, p / -log u is largest at each token with probability p.
    uniform = torch.empty_like(probabilities)
    for row, generator in zip(uniform, generators, strict=True):
        row.uniform_(generator=generator)
    return probabilities.div_(uniform.log_().neg_()).argmax(dim=-1)


def check_prompt(ids: list[int], max_positions: int) -> None:
    if not ids:
        raise InputError("the prompt is empty. Give some text to go on from.")
    if len(ids) >= max_positions:
        raise InputError(
            f"the prompt has {len(ids)} tokens, and the model takes {max_positions}. Shorten it."
        )


@torch.no_grad()
def new_tokens(
    model: Decoder,
    prompts: list[list[int]],
    sampling: Sampling,
    stops: Collection[int],
    vocab: int,
    make_cache: Callable[..., Cache] = Cache,
    seeds: list[int] | None = None,
) -> Iterator[tuple[int, int]]:
    """Yields (row, token) as each is made. A row that ends by itself ends with one of `stops`.

    `vocab` is the tokenizer's size. The model's spare tokens beyond it have no text.
    """
    room = []  # how many more tokens each row may get
    for prompt in prompts:
        check_prompt(prompt, model.sizes.positions)
        room.append(min(sampling.max_new_tokens, model.sizes.positions - len(prompt)))
    capacity = min(max(map(len, prompts)) + sampling.max_new_tokens, model.sizes.positions)
    seeds = seeds or new_seeds(len(prompts))
    generators = [torch.Generator(model.device).manual_seed(seed) for seed in seeds]
    # The prompts are a flat batch, so one that is answered many times is read only once.
    cache = make_cache(prompts, capacity, model.device)
    hidden = model(cache.ids, cache)[cache.slots[:, -1]]  # [rows, width], at each prompt's end
    active = list(range(len(prompts)))  # the rows that are still growing
    while True:
        logits = model.lm_head(hidden)[:, :vocab]  # [active, vocab]
        if not logits.amax().isfinite():
            raise RunFailed("The model's output is not finite. Try --dtype bf16 or fp32.")
        own = [generators[row] for row in active]
        tokens = next_tokens(logits, sampling.temperature, sampling.top_p, own).tolist()
        growing = {}
        for index, (row, token) in enumerate(zip(active, tokens, strict=True)):
            yield row, token
            room[row] -= 1
            if room[row] and token not in stops:
                growing[index] = token
        if not growing:
            return
        active = [active[index] for index in growing]
        cache.advance(growing)
        hidden = model(cache.ids, cache)
