"""Products of int8 matrices. They take half the time of fp32's on AVX2, and of bf16's with VNNI."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from minilora.core.device import activation_bits
from minilora.core.quant import round_rows
from minilora.fast.heap import scratch


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """`a` has the device's activation_bits(), and `b` has 8. The sums are exact, in int32."""
    # torch misreads the strides of a single transposed row.
    return int_mm(a, b) if len(b) > 1 and multiplies_int8(a.device) else a.float() @ b.float()


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """int8 [rows, width] @ int8 [width, columns] -> [rows, columns]."""
    if not a.is_cpu:  # cuBLAS promises this product only if b is stored a column at a time.
        return torch._int_mm(a, b.T.contiguous().T)
    if activation_bits(a.device) == 7:  # Here torch._int_mm is a plain loop, 100 times slower.
        if b.is_contiguous():
            return onednn_product(a, 64, b.to_mkldnn())
        # This b is Wᵀ. It is cheaper to transpose the two small matrices: a Wᵀ = (W aᵀ)ᵀ.
        a_transposed = torch.ops.onednn.qlinear_prepack(a.contiguous(), None)
        # Copied in strips, which stay in the cache, this is four times as fast as .contiguous().
        return torch.cat(onednn_product(b.T, 128, a_transposed).T.split(128, dim=1), dim=1)
    if len(a) > 128 or torch.__version__ < "2.13":  # An older one may take no unsigned bytes.
        return torch._int_mm(a, b)
    # VNNI multiplies unsigned by signed bytes. torch makes up for a signed `a` by reading all of
    # `b` once more, which for a few rows is slower than this: a b = (a + 128) b - (0 + 128) b.
    with_zeros = F.pad(a, (0, 0, 0, 1))  # [rows + 1, width]
    sums = torch._int_mm(with_zeros.view(torch.uint8) ^ 128, b)
    return sums[:-1] - sums[-1]


def onednn_product(left: Tensor, zero: int, right: Tensor) -> Tensor:
    """left @ right in fp32. `right` must be a tensor of oneDNN's own: any other crashes torch.

    AVX2 multiplies unsigned by signed bytes, so `left` is shifted up by `zero`. With 7 bits on
    either side, two products always fit in 16 bits: 2 × 255 × 64 and 2 × 128 × 127 are under 2¹⁵.
    """
    unsigned = torch.add(left.view(torch.uint8), zero, out=scratch(left.shape, torch.uint8))
    # The operator can also scale, shift and activate, and we ask for none of that.
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, zero, right, torch.ones(1), torch.zeros(1), None, 1.0, 0, torch.float32,
        "none", [], "",
    )  # fmt: skip


@functools.cache
def multiplies_int8(device: torch.device) -> bool:
    """What the kernel supports varies with the card and the build, so we try both layouts."""
    b = (torch.arange(64 * 64, device=device) % 253 - 126).view(64, 64).to(torch.int8)
    # A pass has any number of tokens, and seldom a round one.
    a, _ = round_rows(b[:37].float(), activation_bits(device))
    try:
        return all(torch.equal(int_mm(a, one).float(), a.float() @ one.float()) for one in (b, b.T))
    except (RuntimeError, AttributeError):
        return False
