"""Generation: a batch of prompts is read once, and then each row grows by a token at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from minilora.core.adapt import lora_layers
from minilora.core.batch import common_length, share_prefixes
from minilora.core.cache import NO_PREFIX, Cache, Prefix
from minilora.core.kernels import on_device
from minilora.core.lora import LoRALinear
from minilora.core.quant import FourBitLinear
from minilora.core.tiled_attention import TiledRows
from minilora.errors import InputError, RunFailed
from minilora.models.decoder import Decoder, evaluating

DEFAULT_NEW_TOKENS = 256
SHORTEST_PREFIX = 64  # A shorter one is cheaper to read again than to attend to apart.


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


@contextmanager
def generating(model: Decoder) -> Iterator[None]:
    """Inside this block there is no dropout, and 4-bit layers are set up for a few rows."""
    layers = set()
    if model.dtype == torch.bfloat16:
        layers = {module for module in model.modules() if isinstance(module, FourBitLinear)}
    # A custom layer may ask for base.dense() at every token, which weaving would slow down.
    layers -= {lora.base for lora in lora_layers(model).values() if type(lora) is not LoRALinear}
    with evaluating(model):
        try:
            for layer in layers:
                layer.weave()
            yield
        finally:
            for layer in layers:
                layer.unweave()


@torch.no_grad()
def read_prefix(model: Decoder, prompts: list[list[int]]) -> Prefix:
    """The keys and values of what all prompts start with, if that is a good part of them."""
    if len(prompts) < 2:
        return NO_PREFIX
    length = common_length(min(prompts), max(prompts))  # All others lie between these two.
    length = min(length, min(map(len, prompts)) - 1)  # A row's last token must still be read.
    longest = max(prompts, key=len)
    if length < max(SHORTEST_PREFIX, len(longest) // 3):
        return NO_PREFIX
    check_prompt(longest, model.sizes.positions)
    cache = Cache(TiledRows([list(range(length))], model.device), capacity=length)
    model(on_device(longest[:length], model.device), cache)
    return Prefix(length, cache.layers)


@torch.no_grad()
def new_tokens(
    model: Decoder,
    prompts: list[list[int]],
    sampling: Sampling,
    stops: Collection[int],
    vocab: int,
    prefix: Prefix = NO_PREFIX,
) -> Iterator[tuple[int, int]]:
    """Yields (row, token) as each is made. A row that ends by itself ends with one of `stops`.

    `vocab` is the tokenizer's size. The model's spare tokens beyond it have no text.
    """
    limits = []
    for prompt in prompts:
        check_prompt(prompt, model.sizes.positions)
        limits.append(min(len(prompt) + sampling.max_new_tokens, model.sizes.positions))
    ids, paths = share_prefixes(prompts)
    cache = Cache(TiledRows(paths, model.device), max(limits), prefix)
    last_slots = [path[-1] - prefix.length for path in paths]
    unread = on_device(ids[prefix.length :], model.device)
    hidden = model(unread, cache)[last_slots]  # [rows, width]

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
