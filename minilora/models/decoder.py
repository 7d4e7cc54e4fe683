"""The shape that every family has: embed, a stack of layers, finish, and a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minilora.attention import Cache, Pattern, Rows
from minilora.models.rope import angles


@dataclass(frozen=True)
class Sizes:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    positions: int  # the longest row


def bare(module: Any) -> Any:
    """The layer inside a wrapper such as LoRALinear."""
    return getattr(module, "base", module)


class Decoder(nn.Module):
    """A family builds its modules under the checkpoint's names, and says where they are."""

    EMBEDDING: str
    LAYERS: str
    FINAL_NORM: str
    lm_head: nn.Module
    stored_tied: bool  # these two describe the checkpoint; an adapter may change the model's
    stored_vocab: int
    stored_fingerprint: str  # of the checkpoint's weights, once all are read

    def __init__(self, sizes: Sizes, pattern: Pattern, frequencies: tuple[float, ...] = ()) -> None:
        super().__init__()
        self.sizes, self.pattern, self.frequencies = sizes, pattern, frequencies
        self.dtype = torch.float32  # what it computes in
        self.checkpointing = False
        self.replaced: set[str] = set()  # frozen weights that came from an adapter

    @property
    def embedding(self) -> nn.Module:
        return self.get_submodule(self.EMBEDDING)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.get_submodule(self.LAYERS).children())

    @property
    def vocab(self) -> int:
        return len(bare(self.embedding).weight)

    @property
    def device(self) -> torch.device:
        return bare(self.embedding).weight.device

    @property
    def tied(self) -> bool:
        return bare(self.lm_head).weight is bare(self.embedding).weight

    def tie(self) -> None:
        bare(self.lm_head).weight = bare(self.embedding).weight

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(ids).to(self.dtype)

    def finish(self, x: Tensor) -> Tensor:
        return self.get_submodule(self.FINAL_NORM)(x)

    def forward(self, ids: Tensor, rows: Rows | Cache) -> Tensor:
        """ids [tokens] -> the head's input [tokens, width]. The caller applies the head."""
        x = self.embed(ids, rows.positions)
        rope = angles(self.frequencies, rows.positions, x.dtype) if self.frequencies else None
        for index, layer in enumerate(self.layers):
            attend = partial(rows.attend, self.pattern, index)
            if self.checkpointing and torch.is_grad_enabled():
                # The re-entrant kind would give no gradients behind a frozen embedding.
                x = checkpoint(layer, x, rope, attend, use_reentrant=False)
            else:
                x = layer(x, rope, attend)
        return self.finish(x)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Inside this block there is no dropout."""
    training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(training)
