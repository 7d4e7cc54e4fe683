"""Frozen linears in 8 or 4 bits, as in QLoRA (Dettmers et al., 2023).

Each weight is stored as a small code, and a group of weights shares one scale: their largest
magnitude, or absmax. kernels.FrozenMatmul rebuilds the matrix in forward, and again in backward.
Only w8a8 needs no rebuilding, since it rounds the other side of the product to int8 too.

A quantised layer has no .weight, so that nothing can mistake its packed bytes for a matrix.
"""

import functools
import json
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels
from .device import activation_bits

BLOCK = 64  # how many 4-bit weights share a scale
# By bits. Each leaves room for a step and a quotient that bf16 has rounded.
LARGEST_CODE = {8: 126, 7: 63}
SPREAD = 64  # how many channels an outlier is spread over, in a narrow layer

# On import, bitsandbytes warns that it lacks an inference kernel which we do not use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class QuantLinear(nn.Module):
    """What all kinds share. Each adds dense(), which rebuilds W."""

    def __init__(self, kind: str, shape: torch.Size, packed: Tensor) -> None:
        super().__init__()
        self.kind = kind
        self.out_features, self.in_features = shape
        self.packed = nn.Parameter(packed, requires_grad=False)  # FSDP shards only parameters.
        self.bias: nn.Parameter | None = None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.add_bias(kernels.frozen_product(x, self), self.bias)  # x @ W.T + bias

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
        # This is (codes * step).to(dtype) in one kernel, with no fp32 copy of W.
        return torch.mul(self.packed, step, out=torch.empty_like(self.packed, dtype=dtype))


class FourBitLinear(QuantLinear):
    """W = levels[code] * absmax, with one absmax for each block of weights.

    NF4's 16 levels lie in [-1, 1] at quantiles of a normal distribution, so they are closest where
    most weights are. The absmax values are stored in 8 bits too, which is "double quantisation".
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
        if "nested_offset" in state:
            self.store("nested_offset", torch.tensor(state["nested_offset"], device=packed.device))

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize_4bit(self, self.packed, dtype)


def dequantize_4bit(layer: FourBitLinear, packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Set-up may swap in an equal form that takes one kernel."""
    absmax = layer.stored("absmax")  # [blocks]
    if "nested_offset" in layer.state:  # They are rebuilt as the weights are, around their mean.
        levels = layer.stored("nested_quant_map")
        block = layer.state["nested_blocksize"]
        absmax = look_up(levels, absmax, layer.stored("nested_absmax"), block)
        absmax += layer.state["nested_offset"]
    codes = torch.cat([packed >> 4, packed & 0b1111], dim=1).flatten()  # Each byte holds two.
    codes = codes[: layer.out_features * layer.in_features]  # [weights]
    weights = look_up(layer.stored("quant_map"), codes, absmax, layer.state["blocksize"])
    return weights.view(layer.out_features, layer.in_features).to(dtype)


def look_up(levels: Tensor, codes: Tensor, absmax: Tensor, block: int) -> Tensor:
    """Each code's level, times the absmax of its block."""
    return levels[codes.long()] * absmax.repeat_interleave(block)[: len(codes)]


class W8A8Linear(QuantLinear):
    """8-bit weights and 8-bit activations: x Wᵀ = (x H) (W H)ᵀ, with both sides rounded to int8.

    A few channels of x are far larger than the rest, and would leave the others hardly any levels.
    The rotation H spreads them out and leaves the product alone (QuaRot, Ashkboos et al., 2024).
    """

    def __init__(self, codes: Tensor, step: Tensor) -> None:
        super().__init__("w8a8", codes.shape, codes)  # W H = codes * step
        self.store("step", step)  # [out_features]

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, self.in_features)
        # Steps can underflow in fp16, and the sums of codes would overflow.
        tokens = tokens.float() if x.dtype == torch.float16 else tokens
        y = RotatedMatmul.apply(tokens, self).to(x.dtype)  # [tokens, out_features]
        if x.ndim != 2:  # Adding to a view in place would make autograd copy it.
            y = y.view(*x.shape[:-1], -1)
        return kernels.add_bias(y, self.bias)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rotated = self.packed.float().mul_(self.stored("step")[:, None])
        return times_hadamard(rotated).to(dtype)


class RotatedMatmul(torch.autograd.Function):
    """Rounding has no useful gradient, so backward is that of x Wᵀ, with its own rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: W8A8Linear) -> Tensor:  # [tokens, in_features]
        ctx.layer = layer
        step = layer.stored("step").to(x.dtype)
        return times_codes(times_hadamard(x), layer.packed.T).mul_(step)  # [tokens, out_features]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # This product sums over W's rows, so their steps must go in before it.
        scaled = grad * ctx.layer.stored("step").to(grad.dtype)
        return times_hadamard(times_codes(scaled, ctx.layer.packed)), None


def times_codes(x: Tensor, codes: Tensor) -> Tensor:
    """x @ codes, with each row of x rounded to int8 wherever that makes the product faster."""
    bits = activation_bits(x.device)
    suits_cublas = len(x) > 16 and not any(size % 8 for size in codes.shape)
    if bits and (x.is_cpu or suits_cublas):
        x_codes, step = round_rows(x, bits)
        return kernels.integer_product(x_codes, codes).to(x.dtype).mul_(step)
    return kernels.matmul(x, codes.T)


def round_rows(x: Tensor, bits: int = 8) -> tuple[Tensor, Tensor]:
    """codes [rows, width] and step [rows, 1], such that x is about codes * step."""
    step = x.abs().amax(dim=1, keepdim=True).div_(LARGEST_CODE[bits]).clamp_(min=1e-30)
    codes = (x / step).round_().to(torch.int8, memory_format=torch.contiguous_format)
    return codes, step


def times_hadamard(x: Tensor) -> Tensor:
    """x H, for a block-diagonal Hadamard matrix H. Since H H = I, it is also the way back."""
    width = x.shape[-1]
    size = math.gcd(width, SPREAD)
    blocks = x.reshape(-1, size) @ hadamard(size, x.dtype, x.device)  # [rows * width / size, size]
    # A wide model has larger outliers. Mixing up to 32 blocks too makes one large H of two small.
    if width >= 2048:
        count = math.gcd(width // size, 32)
        blocks = hadamard(count, x.dtype, x.device) @ blocks.view(-1, count, size)
    return blocks.reshape(x.shape)


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every entry is ±1 / √size, so each output takes an equal share of each input."""
    with torch.inference_mode(False):  # This tensor is kept, and may be used in training later.
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
        return (matrix / size**0.5).to(device, dtype)


def quantize(weight: Tensor, kind: str) -> QuantLinear:
    """Divide each weight by its group's absmax, and keep the code of the nearest level."""
    weight = weight.float().contiguous()  # The codes must not depend on the compute dtype.
    if kind == "int8":
        absmax = weight.abs().amax(dim=1)  # [out_features]
        stretch = 127 / absmax.clamp(min=1e-30)
        codes = (weight * stretch[:, None]).round_().to(torch.int8)
        return Int8Linear(codes, absmax)
    if kind == "w8a8":
        weight = times_hadamard(weight)
        # A step that bf16 holds exactly is the same in every compute dtype.
        step = round_rows(weight)[1].bfloat16().float()  # [out_features, 1]
        return W8A8Linear(weight.div_(step).round_().to(torch.int8), step[:, 0])

    from bitsandbytes import functional as bnb

    packed, state = bnb.quantize_4bit(
        weight, blocksize=BLOCK, quant_type=kind, compress_statistics=True
    )
    return FourBitLinear(packed, state.as_dict(packed=True))
