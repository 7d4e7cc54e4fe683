"""The KV cache. In generation, each new token attends to the stored keys and values before it."""

import torch
from torch import Tensor

from .attention import AttentionPattern, Rows, attention
from .kernels import on_device


class Cache:
    """It takes the place of Rows. The first pass reads the prompts, and each later one a token."""

    def __init__(self, prompts: Rows, capacity: int) -> None:
        self.prompts: Rows | None = prompts  # None once they have been read
        self.capacity = capacity
        self.positions = prompts.positions
        self.lengths = [len(path) for path in prompts.paths]
        self.layers: list[Tensor] = []  # each [2, rows, kv_heads, capacity, head_dim]
        self.masks: dict[AttentionPattern, Tensor] = {}
        longest = max(self.lengths)
        padded = [path + [path[-1]] * (longest - len(path)) for path in prompts.paths]
        self.slots = on_device(padded, self.positions.device)  # [rows, longest]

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
        _, kv_heads, head_dim = k.shape
        kv = torch.stack([k, v])  # [2, tokens, kv_heads, head_dim]
        if self.prompts is not None:
            stored = k.new_zeros(2, rows, kv_heads, self.capacity, head_dim)
            stored[:, :, :, :longest] = kv[:, self.slots].transpose(2, 3)
            self.layers.append(stored)
            return self.prompts.attend(pattern, layer, q, k, v)

        # From here on there is one token for each row, which goes in at that row's position.
        stored = self.layers[layer]
        places = self.positions.view(1, rows, 1, 1, 1).expand(2, rows, kv_heads, 1, head_dim)
        stored.scatter_(3, places, kv[:, :, :, None])
        keys, values = stored[:, :, :, :longest]  # each [rows, kv_heads, longest, head_dim]
        # The heads that share a KV head pose as several queries of one head, so no key is copied.
        queries = q.unflatten(1, (kv_heads, -1))  # [rows, kv_heads, heads / kv_heads, head_dim]
        if pattern not in self.masks:
            key_positions = torch.arange(longest, device=q.device)
            mask = pattern.mask(self.positions[:, None], key_positions, q.dtype)
            mask = mask.expand(rows, q.shape[1], 1, longest)
            self.masks[pattern] = mask.reshape(rows, kv_heads, -1, longest)
        out = attention(queries, keys, values, self.masks[pattern], pattern.kernel)
        return out.flatten(1)  # [rows, heads * head_dim]
