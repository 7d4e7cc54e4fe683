"""Products of int8 matrices, which many CPUs and GPUs do twice as fast as those of bf16.

The sums are exact, in int32. All of the error comes from rounding the two sides to int8.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_CODE = 126  # This leaves room for a step and a quotient that bf16 has rounded.
SPREAD = 64  # how many channels an outlier is spread over


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """codes [rows, width] and step [rows, 1], such that x is about codes * step."""
    step = x.abs().amax(dim=1, keepdim=True).div_(LARGEST_CODE).clamp_(min=1e-30)
    codes = (x / step).round_().to(torch.int8, memory_format=torch.contiguous_format)
    return codes, step


def rotate(x: Tensor) -> Tensor:
    """x H, for a block-diagonal Hadamard matrix H. Since H H = I, it is also the way back."""
    size = math.gcd(x.shape[-1], SPREAD)
    blocks = x.reshape(-1, size)  # [rows * width / size, size]
    return (blocks @ hadamard(size, x.dtype, x.device)).view(x.shape)


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every entry is ±1 / √size, so each output takes an equal share of each input."""
    with torch.inference_mode(False):  # This tensor is kept, and may be used in training later.
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
        return (matrix / size**0.5).to(device, dtype)


def plain_int8_matmul(x: Tensor, codes: Tensor) -> Tensor:
    """x @ codes, after each row of x has been rounded to int8."""
    x_codes, step = round_rows(x)
    return (x_codes.float() @ codes.float() * step).to(x.dtype)


def int8_matmul(x: Tensor, codes: Tensor) -> Tensor:
    """The same as plain_int8_matmul(), with the product taken in integers."""
    x_codes, step = round_rows(x)
    return integer_product(x_codes, codes).to(x.dtype).mul_(step)


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """int8 [rows, width] @ int8 [width, columns] -> int32 [rows, columns]."""
    if not a.is_cpu:  # cuBLAS promises this product only if b is stored a column at a time.
        return torch._int_mm(a, b.T.contiguous().T)
    if len(a) > 128 or not takes_unsigned():
        return torch._int_mm(a, b)
    # VNNI multiplies unsigned by signed bytes. torch makes up for a signed `a` by reading all of
    # `b` once more, which for a few rows is slower than this: a b = (a + 128) b - (0 + 128) b.
    with_zeros = F.pad(a, (0, 0, 0, 1))  # [rows + 1, width]
    sums = torch._int_mm(with_zeros.view(torch.uint8) ^ 128, b)
    return sums[:-1] - sums[-1]


@functools.cache
def takes_unsigned() -> bool:
    """An older torch does not."""
    ones = torch.ones(1, 1, dtype=torch.int8, device="cpu")
    try:
        return torch._int_mm(ones.byte() * 200, ones).item() == 200
    except RuntimeError:
        return False


def takes_int8(x: Tensor, codes: Tensor) -> bool:
    """Whether torch has a fast kernel for x @ codes."""
    if len(codes) == 1:  # torch misreads the strides of a single transposed row.
        return False
    if x.is_cuda and (len(x) <= 16 or any(size % 8 for size in codes.shape)):
        return False
    return multiplies_int8(x.device)


def cpu_has_int8() -> bool:
    """Without AVX-512 VNNI, torch takes the product in a slow loop."""
    has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)()
    return has_vnni and torch.backends.mkldnn.is_available()


@functools.cache
def multiplies_int8(device: torch.device) -> bool:
    """What the kernel supports varies with the card and the build, so we try both layouts."""
    if device.type == "cpu":
        usable = cpu_has_int8()
    else:
        usable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if not usable:
        return False
    a = (torch.arange(64 * 64, device=device) % 253 - 126).view(64, 64).to(torch.int8)
    try:
        rows = a[:37]  # A pass has any number of tokens, and seldom a round one.
        products = [(integer_product(rows, b), rows.double() @ b.double()) for b in (a, a.T)]
    except (RuntimeError, AttributeError):
        return False
    return all(torch.equal(found.double(), exact) for found, exact in products)
