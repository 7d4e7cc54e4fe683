"""The shape that every family has: an embedding, a stack of layers, a last norm, and a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core.attention import AttentionPattern, Rows
from ..core.cache import Cache
from .config import checked
from .rope import Frequencies, angles


@dataclass(frozen=True)
class Sizes:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    positions: int  # the longest row that the model takes

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        checked("head_dim", self.head_dim, int)


class Decoder(nn.Module):
    """A family builds its modules under the checkpoint's own names, and says where they are."""

    EMBEDDING: str
    LAYERS: str
    FINAL_NORM: str
    FITS_FP16 = True  # A family whose activations pass 65,504 says no, and never gets fp16 unasked.
    PARTIAL_ROPE = False  # whether it can turn only a part of each head
    LOADS_ALONE = False  # whether transformers can load it without its checkpoint's vision half
    peft_root = "model."  # how the paths inside it start in an adapter's files
    lm_head: nn.Module
    dtype_marker: Tensor
    # What its checkpoint must hold. The model itself may be resized, untied or adapted later.
    stored_shapes: dict[str, torch.Size]
    stored_tied: bool

    def __init__(
        self, sizes: Sizes, pattern: AttentionPattern, frequencies: Frequencies | None = None
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.pattern = pattern
        self.frequencies = frequencies  # of RoPE, if the family uses it
        # A local layer sees only a window of tokens, and may have a RoPE of its own.
        self.local_windows: dict[int, int] = {}  # by the layer's number
        self.local_frequencies: dict[int, Frequencies] = {}
        # A recurrent layer has no attention. It carries a state of this shape along each row.
        self.state_shapes: dict[int, torch.Size] = {}
        self.checkpointing: float = False  # the share of the layers to recompute; True is all
        self.dtype = torch.float32
        # MKL picks its cos, exp and sqrt at the first call, without a lock. A second thread that
        # arrives meanwhile can get a coarse one (pytorch issue 188792), so we make that call now.
        torch.zeros(1, device="cpu").cos()

    def forward(self, ids: Tensor, rows: Rows | Cache) -> Tensor:
        """ids [tokens] -> the head's input [tokens, width]. The caller applies the head."""
        x = self.embed(ids, rows.positions)  # [tokens, hidden]
        # Layers with the same frequencies share their angles. A family without RoPE has none.
        kinds = {self.frequencies, *self.local_frequencies.values()}
        ropes: Any = {kind: angles(kind, rows.positions, x.dtype) for kind in kinds if kind}
        patterns = self.layer_patterns()
        past = rows.past() if self.state_shapes else None
        # The first layers are the ones to recompute: backward reaches them when the rest is freed.
        recomputed = round(self.checkpointing * len(self.layers))
        for index, layer in enumerate(self.layers):
            rope = ropes.get(self.local_frequencies.get(index, self.frequencies))
            attend = (
                past if index in self.state_shapes else partial(rows.attend, patterns[index], index)
            )
            if index < recomputed and torch.is_grad_enabled():
                # Checkpointing keeps only the layer's input, and runs it again in backward.
                # The re-entrant kind would give no gradients behind a frozen embedding.
                x = checkpoint(layer, x, rope, attend, use_reentrant=False)
            else:
                x = layer(x, rope, attend)
        return self.finish(x)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        # Every later layer computes in the dtype of its input, so this cast decides for them all.
        return self.embedding(ids).to(self.dtype)

    def finish(self, x: Tensor) -> Tensor:
        return self.get_submodule(self.FINAL_NORM)(x)

    def layer_patterns(self) -> list[AttentionPattern]:
        patterns = [self.pattern] * len(self.layers)
        for index, window in self.local_windows.items():
            patterns[index] = replace(self.pattern, window=window)
        return patterns

    def needs_mask(self, length: int) -> bool:
        return any(pattern.needs_mask(length) for pattern in self.layer_patterns())

    @property
    def dtype(self) -> torch.dtype:
        return self.dtype_marker.dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        # The compute dtype is that of an empty buffer, so that model.float() changes it too.
        marker = torch.empty(0, dtype=dtype, device="cpu")
        self.register_buffer("dtype_marker", marker, persistent=False)

    @property
    def embedding(self) -> nn.Module:
        return self.get_submodule(self.EMBEDDING)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.get_submodule(self.LAYERS).children())

    @property
    def vocab(self) -> int:
        return len(unwrapped(self.embedding).weight)

    @property
    def device(self) -> torch.device:
        return unwrapped(self.embedding).weight.device

    @property
    def tied(self) -> bool:
        """Whether the head and the embedding are one matrix."""
        return unwrapped(self.lm_head).weight is unwrapped(self.embedding).weight

    def tie(self) -> None:
        unwrapped(self.lm_head).weight = unwrapped(self.embedding).weight

    def untie(self) -> None:
        unwrapped(self.lm_head).weight = deepcopy(unwrapped(self.embedding).weight)


def unwrapped(module: Any) -> Any:
    """The module inside a wrapper such as LoRALinear, or else the module itself."""
    return getattr(module, "base", module)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Inside this block there is no dropout."""
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)
