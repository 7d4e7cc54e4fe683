"""The KV cache. In generation, each new token attends to the stored keys and values before it."""

import torch
from torch import Tensor

from .attention import AttentionPattern, Rows, attention
from .batch import flatten
from .device import on_device, rounded_up
from .recurrence import NextTokens, Past


class Cache:
    """It takes the place of Rows. The first pass reads the prompts, and each later one a token."""

    start = 0  # the position of each row's first stored token

    def __init__(self, prompts: list[list[int]], capacity: int, device: torch.device) -> None:
        self.ids, rows = flatten(prompts, device)  # what the next pass is to read
        self.prompts = rows  # These stay for past(), even if a subclass gives attention other rows.
        self.unread: Rows | None = rows  # the prompts, until they have been read
        self.places = rows.positions  # where in its row each of `ids` is stored
        self.lengths = [len(prompt) for prompt in prompts]
        self.capacity = capacity
        self.layers: dict[int, Tensor] = {}  # each [2, rows, kv_heads, capacity, head_dim]
        self.states: list[Tensor] = []  # all that recurrent layers carry, each [rows, ...]
        self.masks: dict[AttentionPattern, Tensor] = {}
        padded = [path + [path[-1]] * (rows.longest - len(path)) for path in rows.paths]
        self.slots = on_device(padded, device)  # [rows, longest]

    @property
    def positions(self) -> Tensor:
        return self.start + self.places

    def advance(self, tokens: dict[int, int]) -> None:
        """Give each of these rows its next token, and forget the other rows."""
        if len(tokens) < len(self.lengths):
            for index, layer in self.layers.items():
                self.layers[index] = layer[:, list(tokens)]
            for index, state in enumerate(self.states):
                self.states[index] = state[list(tokens)]
        lengths = [self.lengths[row] for row in tokens]
        self.ids = on_device(list(tokens.values()), self.ids.device)
        self.places = on_device(lengths, self.ids.device)
        self.lengths = [length + 1 for length in lengths]
        self.unread = None
        self.masks.clear()

    def past(self) -> Past:
        if not self.unread:
            return NextTokens(self.states)
        earlier, self.states = self.states, []
        return self.prompts.past(earlier, self.states)

    def attend(
        self, pattern: AttentionPattern, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        rows = len(self.lengths)
        filled = max(self.lengths)
        _, kv_heads, head_dim = k.shape
        kv = torch.stack([k, v])  # [2, tokens, kv_heads, head_dim]
        if self.unread:
            stored = k.new_zeros(2, rows, kv_heads, self.capacity, head_dim)
            stored[:, :, :, :filled] = kv[:, self.slots].transpose(2, 3)
            self.layers[layer] = stored
            return self.unread.attend(pattern, layer, q, k, v)

        # From here on there is one token for each row, which goes in at that row's end.
        places = self.places.view(1, rows, 1, 1, 1).expand(2, rows, kv_heads, 1, head_dim)
        stored = self.layers[layer].scatter_(3, places, kv[:, :, :, None])
        stored = stored[:, :, :, : rounded_up(filled, q.device)]  # The mask hides any spare keys.
        # The heads that share a KV head pose as several queries of one head, so no key is copied.
        q = q.unflatten(1, (kv_heads, -1))  # [rows, kv_heads, group, head_dim]
        out = self.attend_to_stored(pattern, layer, q, stored)
        return out.flatten(1)  # [rows, heads * head_dim]

    def attend_to_stored(
        self, pattern: AttentionPattern, layer: int, q: Tensor, stored: Tensor
    ) -> Tensor:
        k, v = stored  # each [rows, kv_heads, keys, head_dim]
        return attention(q, k, v, self.mask(pattern, q, k.shape[2]), pattern.kernel)

    def mask(self, pattern: AttentionPattern, q: Tensor, keys: int) -> Tensor:
        """[rows, kv_heads, group, keys]. Layers with the same pattern share it."""
        if pattern not in self.masks:
            rows, kv_heads, group, _ = q.shape
            key_positions = torch.arange(keys, device=q.device)
            mask = pattern.mask(self.positions[:, None], key_positions, q.dtype)
            mask = mask.expand(rows, kv_heads * group, 1, keys)
            self.masks[pattern] = mask.reshape(rows, kv_heads, group, keys)
        return self.masks[pattern]
