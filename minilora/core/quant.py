"""Frozen linears in 8 or 4 bits, as in QLoRA (Dettmers et al., 2023).

Each weight is stored as a small code, and a group of weights shares one scale: their largest
magnitude, or absmax. The matrix is rebuilt for each product, in forward and again in backward.
A quantised layer has no .weight, so that nothing can mistake its packed bytes for a matrix.
"""

import json
import logging

import torch
from torch import Tensor, nn

from .kernels import frozen_linear

BLOCK = 64  # how many 4-bit weights share a scale
BITS = {"nf4": 4.127, "fp4": 4.127, "int8": 8.0}  # for one weight, with its share of the scales

# On import, bitsandbytes warns that it lacks an inference kernel which we do not use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class QuantLinear(nn.Module):
    """What both kinds share. Each adds dense(), which rebuilds W."""

    def __init__(self, kind: str, shape: torch.Size, packed: Tensor) -> None:
        super().__init__()
        self.kind = kind
        self.out_features, self.in_features = shape
        self.packed = nn.Parameter(packed, requires_grad=False)  # FSDP shards only parameters.
        self.bias: nn.Parameter | None = None

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self.dense, self.bias)  # x @ W.T + bias

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        raise NotImplementedError("Only a subclass knows how its weights are packed.")

    def store(self, name: str, value: Tensor) -> None:
        # Floats are held as their bits, so that .to(device) moves them but .half() leaves them be.
        if value.is_floating_point():
            value = value.float().view(torch.int32)
        self.register_buffer(name, value)

    def stored(self, name: str) -> Tensor:
        value = self.get_buffer(name)
        if value.dtype == torch.int32:
            return value.view(torch.float32)
        return value


class Int8Linear(QuantLinear):
    """W = code * absmax / 127, with one absmax for each row. Activations are never quantised."""

    def __init__(self, codes: Tensor, absmax: Tensor) -> None:
        super().__init__("int8", codes.shape, codes)
        self.store("absmax", absmax)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        step = self.stored("absmax")[:, None] / 127  # [out_features, 1]
        return self.packed.float().mul_(step).to(dtype)


class FourBitLinear(QuantLinear):
    """W = levels[code] * absmax, with one absmax for each block of weights.

    NF4's 16 levels lie in [-1, 1] at quantiles of a normal distribution, so each is used about as
    often. The absmax values are themselves stored in 8 bits, which is "double quantisation".
    """

    def __init__(self, packed: Tensor, stats: dict[str, Tensor]) -> None:
        """`stats` is what bitsandbytes saves beside the codes. One entry is JSON, as bytes."""
        (json_key,) = [key for key in stats if key.startswith("quant_state")]
        state = json.loads(bytes(stats[json_key].tolist()))
        super().__init__(state["quant_type"], torch.Size(state["shape"]), packed.view(torch.uint8))
        self.state = state
        for key, value in stats.items():
            if key.endswith(("absmax", "quant_map")):
                self.store(key, value)

    def plain_dense(self) -> Tensor:
        count = self.out_features * self.in_features
        first_halves = self.packed >> 4  # Each byte holds two codes.
        second_halves = self.packed & 0b1111
        codes = torch.cat([first_halves, second_halves], dim=1).flatten()  # [weights]
        levels = self.stored("quant_map")[codes.long()]  # [weights]
        absmax = self.block_absmax().repeat_interleave(self.state["blocksize"])  # [weights]
        weights = levels[:count] * absmax[:count]
        return weights.view(self.out_features, self.in_features)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same as plain_dense(), in one kernel."""
        from bitsandbytes import functional as bnb  # It is slow to import, so we wait until now.

        count = self.out_features * self.in_features
        block = self.state["blocksize"]
        # The AVX-512 kernel misreads a block that straddles two rows, so we give it none.
        shape = torch.Size([count // block, block])
        if count % block:
            shape = torch.Size([1, count + count % 2])
        layout = bnb.QuantState(self.block_absmax(), shape, None, block, self.kind, dtype)
        weights = bnb.dequantize_4bit(self.packed, layout).view(-1)
        return weights[:count].view(self.out_features, self.in_features)

    def block_absmax(self) -> Tensor:  # [blocks]
        """The scales are rebuilt as the weights are: a level times an absmax, plus their mean."""
        from bitsandbytes import functional as bnb

        if "nested_offset" not in self.state:  # Some checkpoints keep them in fp32.
            return self.stored("absmax")
        centred = bnb.dequantize_blockwise(
            self.stored("absmax"),
            code=self.stored("nested_quant_map"),
            absmax=self.stored("nested_absmax"),
            blocksize=self.state["nested_blocksize"],
        )
        return centred.add_(self.state["nested_offset"])


def quantize(weight: Tensor, kind: str) -> QuantLinear:
    """Divide each weight by its group's absmax, and keep the code of the nearest level."""
    weight = weight.float().contiguous()  # The codes must not depend on the compute dtype.
    if kind == "int8":
        absmax = weight.abs().amax(dim=1)  # [out_features]
        stretch = 127 / absmax.clamp(min=1e-30)
        codes = (weight * stretch[:, None]).round_().to(torch.int8)
        return Int8Linear(codes, absmax)

    from bitsandbytes import functional as bnb

    packed, state = bnb.quantize_4bit(
        weight, blocksize=BLOCK, quant_type=kind, compress_statistics=True
    )
    return FourBitLinear(packed, state.as_dict(packed=True))
