import threading

import pytest
import torch

from minilora.fast.heap import SMALL, empty, scratch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_empty_tensor_is_aligned_and_its_own_as_torchs_are(dtype):
    like = torch.zeros((), dtype=dtype)
    shapes = [(3, SMALL // 3 + extra) for extra in range(12)]
    tensors = [empty(like, shape).fill_(n) for n, shape in enumerate(shapes)]
    for n, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        assert tensor.data_ptr() % 64 == 0 and tensor.is_contiguous() and not tensor._is_view()
        assert torch.equal(tensor, torch.full(shape, n, dtype=dtype))


def test_each_thread_has_its_own_scratch_which_outlasts_inference_mode():
    mine = scratch((4, 5), torch.float32).fill_(1)
    seen = []

    def other():
        with torch.inference_mode():
            scratch((4, 5), torch.float32).fill_(2)
        seen.append(scratch((400, 50), torch.bfloat16).fill_(3).float().mean().item())

    thread = threading.Thread(target=other)
    thread.start()
    thread.join()
    assert seen == [3] and mine.eq(1).all()
