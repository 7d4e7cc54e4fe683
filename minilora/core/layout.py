"""From a flat batch to padded blocks of rows, which is what a batched product takes, and back."""

import torch
from torch import Tensor

from .device import on_device, rounded_up


class Layout:
    """Each block is a list of paths through the slots. A short path is padded on the right."""

    def __init__(
        self, blocks: list[list[list[int]]], device: torch.device | str, slots: int
    ) -> None:
        """`slots` may count spare ones at the end, which belong to no path."""
        self.shapes: list[tuple[int, int]] = []  # the rows and the length of each block
        padded: list[int] = []  # the slot at each place of the layout
        places: dict[int, int] = {}  # the first place of each slot in the layout
        for block in blocks:
            length = rounded_up(max(map(len, block)), device)
            self.shapes.append((len(block), length))
            for path in block:
                padded += path + [path[-1]] * (length - len(path))
        for place, slot in enumerate(padded):
            places.setdefault(slot, place)
        self.all_slots = range(max(slots, len(places)))
        self.in_order = padded == list(self.all_slots)  # If so, there is nothing to move.
        self.padded = on_device(padded, device)
        self.places = on_device([places.get(slot, 0) for slot in self.all_slots], device)

    def lay_out(self, x: Tensor) -> list[Tensor]:
        """[tokens, heads, head_dim] -> [rows, heads, length, head_dim] for each block."""
        return self.split(x if self.in_order else x.index_select(0, self.padded))

    def split(self, x: Tensor) -> list[Tensor]:  # [places, heads, head_dim]
        sizes = [rows * length for rows, length in self.shapes]
        pieces = [x] if len(sizes) == 1 else x.split(sizes)
        blocks = []
        for piece, shape in zip(pieces, self.shapes, strict=True):
            blocks.append(piece.unflatten(0, shape).transpose(1, 2))
        return blocks

    def put_back(self, blocks: list[Tensor]) -> Tensor:
        """[rows, heads, length, head_dim] for each block -> [tokens, heads, head_dim]."""
        pieces = [block.transpose(1, 2).flatten(0, 1) for block in blocks]  # [places, heads, ...]
        x = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        # A shared slot gets the same output in every row, so we take the first.
        return x if self.in_order else x.index_select(0, self.places)
