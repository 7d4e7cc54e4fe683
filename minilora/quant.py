"""Frozen linears in 4 or 8 bits.

A quantised layer has no `.weight`, so nothing can mistake its packed bytes for a matrix. It is
dequantised to the dtype of whatever it multiplies, in forward and again in backward.
"""

import json
import logging

import torch
from torch import Tensor, nn

from minilora.kernels import FrozenMatmul

# On import it warns that it lacks an inference kernel, which is not used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

BITS = {"nf4": 4.127, "fp4": 4.127, "int8": 8.0}  # for a weight, with its share of the scales


class QuantLinear(nn.Module):
    def __init__(self, shape: torch.Size, packed: Tensor, **scales: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.packed = nn.Parameter(packed, requires_grad=False)  # FSDP shards only parameters
        self.bias: nn.Parameter | None = None
        for name, value in scales.items():
            # fp32 is held as its bits: .to(device) then moves it, and .half() cannot round it.
            exact = value.float().view(torch.int32) if value.is_floating_point() else value
            self.register_buffer(name, exact)

    def scale(self, name: str) -> Tensor:
        value = self._buffers[name]
        assert value is not None
        return value.view(torch.float32) if value.dtype == torch.int32 else value

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        raise NotImplementedError("a subclass knows how its weights are packed")

    def forward(self, x: Tensor) -> Tensor:
        y = FrozenMatmul.apply(x, self.dense)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class Int8Linear(QuantLinear):
    """W = code * (the row's largest magnitude) / 127. Activations are never quantised."""

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.packed.float().mul_(self.scale("absmax")[:, None] / 127).to(dtype)


class FourBitLinear(QuantLinear):
    """W = table[code] * (the block's largest magnitude), which is itself stored in 8 bits."""

    def __init__(self, packed: Tensor, stats: dict[str, Tensor]) -> None:
        """`stats` is what bitsandbytes saves beside the packed bytes."""
        (about,) = (value for key, value in stats.items() if key.startswith("quant_state"))
        state = json.loads(bytes(about.tolist()))
        scales = {key: value for key, value in stats.items() if key.endswith(("absmax", "_map"))}
        super().__init__(torch.Size(state["shape"]), packed.view(torch.uint8), **scales)
        self.state = state

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        from bitsandbytes import functional as bnb  # slow to import, so only when it is needed

        state, absmax = self.state, self.scale("absmax")
        if "nested_offset" in state:
            outer, table = self.scale("nested_absmax"), self.scale("nested_quant_map")
            absmax = bnb.dequantize_blockwise(
                absmax, absmax=outer, code=table, blocksize=state["nested_blocksize"]
            ).add_(state["nested_offset"])
        # One block to a row: the AVX-512 kernel misreads blocks that straddle rows.
        count, block = self.out_features * self.in_features, state["blocksize"]
        shape = torch.Size((1, count + count % 2) if count % block else (count // block, block))
        layout = bnb.QuantState(absmax, shape, None, block, state["quant_type"], dtype)
        flat = bnb.dequantize_4bit(self.packed, layout).view(-1)
        return flat[:count].view(self.out_features, self.in_features)


def quantize(weight: Tensor, kind: str) -> QuantLinear:
    """Always from fp32, so that the codes do not depend on the compute dtype."""
    weight = weight.float().contiguous()
    if kind == "int8":
        absmax = weight.abs().amax(dim=1)
        codes = (weight * (127 / absmax.clamp(min=1e-30))[:, None]).round_().to(torch.int8)
        return Int8Linear(weight.shape, codes, absmax=absmax)
    from bitsandbytes import functional as bnb

    packed, state = bnb.quantize_4bit(
        weight, blocksize=64, quant_type=kind, compress_statistics=True
    )
    return FourBitLinear(packed, state.as_dict(packed=True))


def from_saved(parts: dict[str, Tensor]) -> QuantLinear:
    """A layer that bitsandbytes saved. Keys are relative to it: `weight`, `SCB`, `weight.*`."""
    packed = parts["weight"]
    if "SCB" in parts:
        return Int8Linear(packed.shape, packed, absmax=parts["SCB"])
    stats = {key.removeprefix("weight."): value for key, value in parts.items() if "." in key}
    return FourBitLinear(packed, stats)
