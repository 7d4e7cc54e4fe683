"""Products by the fastest library, and backward passes that keep less than autograd's.

Under torch.compile the plain equations run, since the compiler fuses them itself.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minilora.core.device import has_int8
from minilora.core.quant import FourBitLinear

WORTH_PADDING = 4e8  # In a product with fewer multiplications, the copy costs what it saves.
HAS_FUSED_NORM = ("cuda",)
CACHED_WEIGHTS = 2**19  # how many weights stay in the cache between their cast and their product


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T outside autograd, by the fastest library for this CPU."""
    if weight.dtype == torch.int8:
        return product_in_blocks(x, weight) if are_few(x) else matmul(x, weight.to(x.dtype))
    if x.is_cpu and x.dtype == torch.float32:
        if prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
        # For a few rows, as in generation, MKL is up to twice as fast with the weight first.
        few_rows = x.ndim == 2 and 4 <= len(x) <= 48
        if few_rows and torch.backends.mkl.is_available():
            return (weight @ x.T).T.contiguous()
    if x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 2:
        # oneDNN takes up to a third longer over 511 rows than over 512, so a large x is padded.
        missing = -len(x) % 16
        if missing and len(x) > 256 and len(x) * weight.numel() > WORTH_PADDING:
            padded = torch.cat([x, x.new_zeros(missing, x.shape[1])])
            # Unlike a slice, the resized tensor is no view, so the caller may change it in place.
            return F.linear(padded, weight).resize_(len(x), len(weight))
    return x @ weight.T


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In place. Two more tensors of y's size would leave holes in the heap: 7% of a step's peak."""
    return y.addmm_(x, weight.T) if y.ndim == 2 else y + F.linear(x, weight)


@functools.cache
def prefers_onednn() -> bool:
    """torch's fp32 matmul is MKL's, which runs at half speed on AMD's AVX-512 cores."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch cannot tell.
    amd = bool(features.get("sse4a"))  # Only AMD has these instructions.
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return amd and avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def are_few(x: Tensor, most: int = 64) -> bool:
    return x.is_cpu and x.ndim == 2 and 0 < len(x) <= most and not torch.is_grad_enabled()


def product_in_blocks(x: Tensor, codes: Tensor) -> Tensor:
    """x @ codes.T. Casting a block at a time saves writing all of W to memory and reading it."""
    blocks = codes.split(max(1, CACHED_WEIGHTS // x.shape[1]))
    # One buffer serves all blocks, since the system may have to page each new one in.
    buffer = torch.empty_like(blocks[0], dtype=x.dtype)
    products = [product_by_threads(x, buffer[: len(block)].copy_(block)) for block in blocks]
    return torch.cat(products, dim=1)


def product_by_threads(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, where each thread takes the rows of W that it has just cast.

    Reading them from another core's cache can make the whole product three times slower.
    """
    threads = torch.get_num_threads()
    suits = len(x) < 4 and x.dtype == torch.float32 and weight.is_contiguous()
    if not suits or len(weight) % threads:
        return matmul(x, weight)
    shares = weight.unflatten(0, (threads, -1))  # [threads, share, in_features]
    y = torch.bmm(x.expand(threads, -1, -1), shares.mT)  # [threads, rows, share]
    return y.transpose(0, 1).flatten(1)  # [rows, out_features]


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Many CPUs and GPUs multiply int8 twice as fast as bf16. The sums are exact, in int32."""
    return int_mm(a, b) if multiplies_int8(a.device) else a.float() @ b.float()


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """int8 [rows, width] @ int8 [width, columns] -> int32 [rows, columns]."""
    if not a.is_cpu:  # cuBLAS promises this product only if b is stored a column at a time.
        return torch._int_mm(a, b.T.contiguous().T)
    if len(a) > 128 or torch.__version__ < "2.13":  # An older one may take no unsigned bytes.
        return torch._int_mm(a, b)
    # VNNI multiplies unsigned by signed bytes. torch makes up for a signed `a` by reading all of
    # `b` once more, which for a few rows is slower than this: a b = (a + 128) b - (0 + 128) b.
    with_zeros = F.pad(a, (0, 0, 0, 1))  # [rows + 1, width]
    sums = torch._int_mm(with_zeros.view(torch.uint8) ^ 128, b)
    return sums[:-1] - sums[-1]


@functools.cache
def multiplies_int8(device: torch.device) -> bool:
    """What the kernel supports varies with the card and the build, so we try both layouts."""
    if not has_int8(device):
        return False
    a = (torch.arange(64 * 64, device=device) % 253 - 126).view(64, 64).to(torch.int8)
    rows = a[:37]  # A pass has any number of tokens, and seldom a round one.
    try:
        return all(torch.equal(int_mm(rows, b).float(), rows.float() @ b.float()) for b in (a, a.T))
    except RuntimeError:
        return False


def dequantize_4bit(layer: FourBitLinear, packed: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional as bnb  # It is slow to import, so we wait until now.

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


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type in HAS_FUSED_NORM or torch.compiler.is_compiling():
        return F.rms_norm(x, weight.shape, weight, eps)
    return Normalise.apply(x, eps) * weight


class Normalise(torch.autograd.Function):
    """For backward, it keeps only its output. Autograd would keep an fp32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        h = x.to(torch.float32, copy=True)
        mean_square = h.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()  # [tokens, 1]
        y = h.mul_(scale).to(x.dtype)
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        h = y.float()
        g = grad.float()
        # The length of x does not matter, so the part of the gradient along x is taken off.
        along = (g * h).mean(dim=-1, keepdim=True)
        across = torch.addcmul(g, h, along, value=-1)  # g - h * along
        return across.mul_(scale).to(y.dtype), None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up if torch.compiler.is_compiling() else SwiGLU.apply(gate, up)


class SwiGLU(torch.autograd.Function):
    """Computing silu(gate) again in backward saves a quarter of what an MLP keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        grad_up = F.silu(gate).mul_(grad)
        return grad_gate, grad_up
