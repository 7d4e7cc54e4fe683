"""The KV cache. In generation, each new token attends to the stored keys and values before it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .attention import AttentionPattern, attention
from .kernels import on_device
from .round_shapes import rounded_up
from .tiled_attention import TiledRows


class Prefix(NamedTuple):
    """What every prompt starts with. It is read once and stored once, for any number of rows."""

    length: int
    layers: list[Tensor]  # each [2, 1, kv_heads, length, head_dim]


NO_PREFIX = Prefix(0, [])


class Cache:
    """It takes the place of Rows. The first pass reads the prompts, and each later one a token.

    `prompts` and `capacity` count the prefix too, but the first pass is given only what follows it.
    """

    def __init__(self, prompts: TiledRows, capacity: int, prefix: Prefix = NO_PREFIX) -> None:
        self.prompts: TiledRows | None = prompts  # None once they have been read
        self.prefix = prefix
        self.capacity = capacity - prefix.length
        self.positions = prompts.positions[prefix.length :]
        self.lengths = [len(path) for path in prompts.paths]
        self.layers: list[Tensor] = []  # each [2, rows, kv_heads, capacity, head_dim]
        self.masks: dict[AttentionPattern, Tensor] = {}
        padded = [path + [path[-1]] * (prompts.longest - len(path)) for path in prompts.paths]
        slots = on_device(padded, self.positions.device)  # [rows, longest]
        self.slots = slots[:, prefix.length :] - prefix.length

    def advance(self, keep: list[int]) -> None:
        """Make room for one more token in the rows to `keep`, and forget the others."""
        if len(keep) < len(self.lengths):
            for index, layer in enumerate(self.layers):
                self.layers[index] = layer[:, keep]
        lengths = [self.lengths[row] for row in keep]
        self.positions = on_device(lengths, self.positions.device)
        self.lengths = [length + 1 for length in lengths]
        self.prompts = None
        self.masks.clear()

    def attend(
        self, pattern: AttentionPattern, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        rows = len(self.lengths)
        longest = max(self.lengths)
        filled = longest - self.prefix.length
        _, kv_heads, head_dim = k.shape
        kv = torch.stack([k, v])  # [2, tokens, kv_heads, head_dim]
        if self.prompts is not None:
            stored = k.new_zeros(2, rows, kv_heads, self.capacity, head_dim)
            stored[:, :, :, :filled] = kv[:, self.slots].transpose(2, 3)
            self.layers.append(stored)
            if not self.prefix.length:
                return self.prompts.attend(pattern, layer, q, k, v)
            k, v = torch.cat([self.prefix.layers[layer][:, 0].transpose(1, 2), kv], dim=1)
            return self.prompts.attend_in_tiles(pattern, q, k, v)

        # From here on there is one token for each row, which goes in at that row's position.
        stored = self.layers[layer]
        places = (self.positions - self.prefix.length).view(1, rows, 1, 1, 1)
        stored.scatter_(3, places.expand(2, rows, kv_heads, 1, head_dim), kv[:, :, :, None])
        filled = min(rounded_up(filled, q.device), self.capacity)  # The mask hides any spare keys.
        longest = self.prefix.length + filled
        own = stored[:, :, :, :filled]  # [2, rows, kv_heads, filled, head_dim]
        # The heads that share a KV head pose as several queries of one head, so no key is copied.
        queries = q.unflatten(1, (kv_heads, -1))  # [rows, kv_heads, group, head_dim]
        if pattern not in self.masks:
            key_positions = torch.arange(longest, device=q.device)
            mask = pattern.mask(self.positions[:, None], key_positions, q.dtype)
            mask = mask.expand(rows, q.shape[1], 1, longest)
            self.masks[pattern] = mask.reshape(rows, kv_heads, -1, longest)
        if self.prefix.length:
            out = attend_after_prefix(queries, self.prefix.layers[layer], own, self.masks[pattern])
        else:
            out = attention(queries, own[0], own[1], self.masks[pattern], pattern.kernel)
        return out.flatten(1)  # [rows, heads * head_dim]


def attend_after_prefix(q: Tensor, shared: Tensor, own: Tensor, mask: Tensor) -> Tensor:
    """Attention over the prefix and then a row's own keys, with no copy of the prefix for a row."""
    # All of it is fp32, since large scores overflow in fp16 and lose their differences in bf16.
    shared_k, shared_v = shared[:, 0].float()  # each [kv_heads, prefix, head_dim]
    own_k, own_v = own.float()  # each [rows, kv_heads, filled, head_dim]
    queries = q.float() * q.shape[-1] ** -0.5  # [rows, kv_heads, group, head_dim]
    # The letters are row, KV head, group, key and dimension.
    on_shared = torch.einsum("rhgd,hkd->rhgk", queries, shared_k)
    on_own = queries @ own_k.mT
    weights = (torch.cat([on_shared, on_own], dim=-1) + mask).softmax(dim=-1)
    on_shared, on_own = weights.split([shared_k.shape[1], own_k.shape[2]], dim=-1)
    out = torch.einsum("rhgk,hkd->rhgd", on_shared, shared_v) + on_own @ own_v
    return out.to(q.dtype)
