"""4-bit weights, rebuilt by bitsandbytes' kernels. It is slow to import, so each waits for use."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from minilora.core.device import DTYPE_NAMES
from minilora.core.quant import BLOCK, FourBitLinear, quantize
from minilora.fast.heap import scratch


def dequantize_4bit(layer: FourBitLinear, packed: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional as bnb

    count = layer.out_features * layer.in_features
    block = layer.state["blocksize"]
    # The AVX-512 kernel misreads a block that straddles two rows, so we give it none.
    shape = torch.Size([1, count + count % 2] if count % block else [count // block, block])
    layout = bnb.QuantState(block_absmax(layer), shape, None, block, layer.kind, dtype)
    weights = bnb.dequantize_4bit(packed, layout).view(-1)
    return weights[:count].view(layer.out_features, layer.in_features)


def block_absmax(layer: FourBitLinear) -> Tensor:  # [blocks]
    from bitsandbytes import functional as bnb

    if "nested_offset" not in layer.state:
        return layer.stored("absmax")
    centred = bnb.dequantize_blockwise(layer.stored("absmax"), layout_of_absmax(layer))
    return centred.add_(layer.state["nested_offset"])


def layout_of_absmax(layer: FourBitLinear) -> Any:
    from bitsandbytes import functional as bnb

    return bnb.QuantState(
        absmax=layer.stored("nested_absmax"),
        code=layer.stored("nested_quant_map"),
        blocksize=layer.state["nested_blocksize"],
        dtype=torch.float32,
    )


def rebuilt(layer: Any, dtype: torch.dtype) -> Tensor:
    """Any linear's dense(dtype), for one product only."""
    is_usual = type(layer) is FourBitLinear and layer.state["blocksize"] == BLOCK
    if is_usual and layer.in_features % BLOCK == 0 and layer.packed.is_cpu and writes_in_place():
        return in_scratch(layer, dtype)
    return layer.dense(dtype)


def in_scratch(layer: FourBitLinear, dtype: torch.dtype) -> Tensor:
    """bitsandbytes' Python functions always allocate. The C one under them writes where we say."""
    from bitsandbytes import functional as bnb

    weight = scratch((layer.out_features, layer.in_features), dtype)
    blocks = weight.numel() // BLOCK
    # These views check the sizes, which the kernel cannot.
    tensors = (layer.packed.view(blocks, BLOCK // 2), block_absmax(layer).view(blocks), weight)
    kernel = getattr(bnb.lib, f"cdequantize_blockwise_cpu_{layer.kind}_{DTYPE_NAMES[dtype]}")
    kernel(*map(bnb.get_ptr, tensors), *map(ctypes.c_int64, (BLOCK, blocks, BLOCK)))
    return weight


@functools.cache
def writes_in_place() -> bool:
    """bitsandbytes does not promise that function, so we try it."""
    layer: Any = quantize(torch.arange(1024.0, device="cpu").sin().view(-1, 128), "nf4")
    try:
        return torch.equal(in_scratch(layer, torch.float32), layer.dense())
    except (AttributeError, RuntimeError):
        return False
