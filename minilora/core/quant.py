"""Frozen linears in 8 or 4 bits, as in QLoRA (Dettmers et al., 2023).

Each weight is stored as a small code, and a group of weights shares one scale: their largest
magnitude, or absmax. The matrix is rebuilt for each product, in forward and again in backward.
Only w8a8 needs no rebuilding, since it rounds the other side of the product to int8 too.
A quantised layer has no .weight, so that nothing can mistake its packed bytes for a matrix.
"""

import json
import logging
from typing import Any

import torch
from torch import Tensor, nn

from . import few_rows
from .int8 import int8_matmul, rotate, round_rows, takes_int8
from .kernels import add_bias, frozen_linear, matmul

BLOCK = 64  # how many 4-bit weights share a scale
# The bits of one weight, with its share of the scales.
BITS = {"nf4": 4.127, "fp4": 4.127, "int8": 8.0, "w8a8": 8.0}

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

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float16:  # A product with the bare codes would overflow.
            return super().forward(x)
        # A row's step can wait until after the product, which saves most of the rebuilding.
        step = self.stored("absmax") / 127  # [out_features]
        if few_rows.are_few(x):
            y = few_rows.int8_product(x, self.packed, step)
        else:
            y = frozen_linear(x, self.packed.to, None) * step.to(x.dtype)
        return add_bias(y, self.bias)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        step = self.stored("absmax")[:, None] / 127  # [out_features, 1]
        if self.packed.is_cpu:
            return self.packed.float().mul_(step).to(dtype)
        # On a GPU, this does those three steps in one kernel. A CPU would take longer over it.
        return torch.mul(self.packed, step, out=torch.empty_like(self.packed, dtype=dtype))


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
        y = RotatedMatmul.apply(tokens, self).to(x.dtype)
        if x.ndim != 2:
            y = y.view(*x.shape[:-1], self.out_features)
        return add_bias(y, self.bias)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rotated = self.packed.float().mul_(self.stored("step")[:, None])
        return rotate(rotated).to(dtype)


class RotatedMatmul(torch.autograd.Function):
    """Rounding has no useful gradient, so backward is that of x Wᵀ, with its own rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: W8A8Linear) -> Tensor:  # [tokens, in_features]
        ctx.layer = layer
        step = layer.stored("step").to(x.dtype)
        return times_codes(rotate(x), layer.packed.T).mul_(step)  # [tokens, out_features]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        step = ctx.layer.stored("step").to(grad.dtype)
        # This product sums over W's rows, so their steps must go in before it.
        return rotate(times_codes(grad * step, ctx.layer.packed)), None


def times_codes(x: Tensor, codes: Tensor) -> Tensor:
    if takes_int8(x, codes):
        return int8_matmul(x, codes)
    # From here on x is not rounded, since that would gain nothing.
    if few_rows.are_few(x):
        return few_rows.product_in_blocks(x, codes.T)
    return matmul(x, codes.to(x.dtype).T)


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
        self.woven_absmax: Tensor | None = None  # It is set only while the codes are woven.

    def forward(self, x: Tensor) -> Tensor:
        if few_rows.suits_fused_product(x, self.state):
            return add_bias(few_rows.fused_product(x, self), self.bias)
        if self.woven_absmax is None or not few_rows.is_inference(x) or len(x) > few_rows.MOST_ROWS:
            return super().forward(x)
        y = few_rows.four_bit_product(x, self.packed, self.woven_absmax, self.stored("quant_map"))
        return add_bias(y, self.bias)

    def plain_dense(self) -> Tensor:
        count = self.out_features * self.in_features
        first_halves = self.codes() >> 4  # Each byte holds two codes.
        second_halves = self.codes() & 0b1111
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
        weights = bnb.dequantize_4bit(self.codes(), layout).view(-1)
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

    def codes(self) -> Tensor:
        if self.woven_absmax is None:
            return self.packed
        return few_rows.unweave(self.packed, self.in_features)

    def weave(self) -> None:
        """Reorder the codes in place for few_rows.four_bit_product(), if it can take them."""
        whole = type(self.packed) is nn.Parameter  # A sharded one has a type of its own.
        fits = self.in_features % BLOCK == 0 and self.out_features % few_rows.WEAVE == 0
        suits = whole and fits and self.packed.is_cpu and self.state["blocksize"] == BLOCK
        if suits and self.woven_absmax is None and few_rows.has_four_bit_product():
            absmax = self.block_absmax().view(self.out_features, -1).T.bfloat16().contiguous()
            self.reorder(few_rows.weave(self.packed, self.in_features), absmax)

    def unweave(self) -> None:
        if self.woven_absmax is not None:
            self.reorder(self.codes(), None)

    def reorder(self, codes: Tensor, woven_absmax: Tensor | None) -> None:
        try:
            self.packed.copy_(codes)
        finally:  # A Ctrl-C during the copy must not leave the new order unrecorded.
            self.woven_absmax = woven_absmax


def quantize(weight: Tensor, kind: str) -> QuantLinear:
    """Divide each weight by its group's absmax, and keep the code of the nearest level."""
    weight = weight.float().contiguous()  # The codes must not depend on the compute dtype.
    if kind == "int8":
        absmax = weight.abs().amax(dim=1)  # [out_features]
        stretch = 127 / absmax.clamp(min=1e-30)
        codes = (weight * stretch[:, None]).round_().to(torch.int8)
        return Int8Linear(codes, absmax)
    if kind == "w8a8":
        weight = rotate(weight)
        # A step that bf16 holds exactly is the same in every compute dtype.
        step = round_rows(weight)[1].bfloat16().float()  # [out_features, 1]
        return W8A8Linear((weight / step).round_().to(torch.int8), step[:, 0])

    from bitsandbytes import functional as bnb

    packed, state = bnb.quantize_4bit(
        weight, blocksize=BLOCK, quant_type=kind, compress_statistics=True
    )
    return FourBitLinear(packed, state.as_dict(packed=True))
