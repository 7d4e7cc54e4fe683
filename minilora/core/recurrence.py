"""What a recurrent layer may ask of a flat batch: the token before, and a state along each row.

Neighbouring slots need not be in one row, so a plain loop over the slots would leak. We cut the
rows into chunks wherever they part or end, and each chunk goes on from the one before it:

    row 0   slots 0 1 2 3      wave 0   [0 1]             from a state of zeros
    row 1   slots 0 1 4 5      wave 1   [2 3] and [4 5]   both from the state after slot 1

So a shared prefix is computed once here too. The chunks of a wave are computed together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from .device import on_device
from .layout import Layout

CHUNK = 64  # the most tokens in a chunk
START = -1  # what stands before a row's first slot

# A state [rows, heads, ...] and inputs [rows, heads, length, ...] -> the output and the next state.
Step = Callable[..., tuple[Tensor, Tensor]]


class Chunks(Layout):
    """Whole rows. For generation, it adds to `kept` what each call leaves at the rows' ends.

    If the rows all follow a prefix that was read before, `earlier` is what that left.
    """

    def __init__(
        self,
        paths: list[list[int]],
        device: torch.device | str,
        slots: int = 0,
        earlier: list[Tensor] | None = None,
        kept: list[Tensor] | None = None,
    ) -> None:
        self.paths = paths
        self.earlier = earlier
        self.kept = kept
        self.before = {slot: last for path in paths for last, slot in pairwise([START, *path])}
        sharers = Counter(chain(*paths))  # It falls wherever rows part or end.
        wave_of = {START: -1}
        self.waves = defaultdict(list)
        chunk: list[int] = []
        for slot, last in self.before.items():
            if sharers[slot] != sharers[last] or len(chunk) == CHUNK:
                chunk = []
                wave = wave_of[last] + 1
                self.waves[wave].append(chunk)
            chunk.append(slot)
            wave_of[slot] = wave
        super().__init__(list(self.waves.values()), device, slots)
        self.sources = on_device([max(0, self.before.get(n, 0)) for n in self.all_slots], device)
        self.firsts = on_device([path[0] for path in paths], device)
        # The padding repeats a chunk's last slot, and only that slot's first place is real.
        is_real = self.places[self.padded] == torch.arange(len(self.padded), device=device)
        self.is_real = self.split(is_real.view(-1, 1, 1))

    def previous(self, x: Tensor) -> Tensor:  # [tokens, width]
        """Each token gets the value of the one before it in its row. A row's first gets zeros."""
        self.keep(x)
        shifted = x.index_select(0, self.sources)
        shifted[self.firsts] = self.earlier.pop(0) if self.earlier else 0
        return shifted

    def scan(self, by_token: Step, by_chunk: Step, zeros: Tensor, *inputs: Tensor) -> Tensor:
        """Carry a state along each row.

        Inputs of width 1 are gates. Where all of them are zero, a step must leave the state alone.
        """
        after = {START: self.earlier.pop(0)[0] if self.earlier else zeros}  # the state, by slot
        outputs = []
        waves = zip(self.waves.values(), self.is_real, *map(self.lay_out, inputs), strict=True)
        for chunks, is_real, *blocks in waves:
            state = torch.stack([after[self.before[chunk[0]]] for chunk in chunks])
            # The gates are shut on the padding. The rest is copied once, and not in each product.
            blocks = [x * is_real if x.shape[3] == 1 else x.contiguous() for x in blocks]
            out, state = by_chunk(state, *blocks)
            after.update(zip([chunk[-1] for chunk in chunks], state, strict=True))
            outputs.append(out)
        self.keep(after)
        return self.put_back(outputs)

    def keep(self, by_slot: Any) -> None:
        if self.kept is not None:
            self.kept.append(torch.stack([by_slot[path[-1]] for path in self.paths]))


class NextTokens:
    """One more token for each row. Each call takes up what the same call left in the last pass."""

    def __init__(self, kept: list[Tensor]) -> None:
        self.kept = kept  # a queue, of tensors that are [rows, ...]

    def previous(self, x: Tensor) -> Tensor:  # [rows, width]
        self.kept.append(x)
        return self.kept.pop(0)

    def scan(self, by_token: Step, by_chunk: Step, zeros: Tensor, *inputs: Tensor) -> Tensor:
        out, state = by_token(self.kept.pop(0), *[x.unsqueeze(2) for x in inputs])
        self.kept.append(state)
        return out.squeeze(2)


Past = Chunks | NextTokens
