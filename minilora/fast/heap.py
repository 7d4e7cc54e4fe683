"""Memory for a CPU's large tensors that leaves no holes in the heap.

torch asks malloc for aligned blocks. To be sure of finding one, glibc looks for a gap that is a
little larger than the block. So the gap that a tensor leaves is too small for the next of its size,
and each short-lived one would take new memory: over twice what QLoRA needs.
"""

import math
import threading
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

SMALL = 2**16  # The gap of a tensor with fewer values than this soon finds another use.
ALIGNMENT = 64  # It is torch's, and a product may round differently on any other.


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """like.new_empty(shape). numpy asks for plain blocks, and a gap suits the next of its size."""
    count = math.prod(shape)
    if not like.is_cpu or count < SMALL:
        return like.new_empty(shape)
    # With this much to spare, the gap also suits one of torch's own.
    memory = numpy.empty(count * like.itemsize + 3 * ALIGNMENT, numpy.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.frombuffer(memory, dtype=like.dtype, count=count, offset=start).resize_(shape)


THREAD = threading.local()


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The same memory at every call, so each call spoils what the last one returned."""
    storage = vars(THREAD).setdefault("storage", torch.UntypedStorage())  # It grows as needed.
    return torch.empty(0, dtype=dtype).set_(storage).resize_(shape)
