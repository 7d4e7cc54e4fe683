import pytest
import torch

from minilora.core import attention, kernels
from minilora.core.attention import AttentionPattern, Rows
from minilora.core.cache import Cache

LENGTH = 23
PATTERNS = [
    AttentionPattern(8, window=3),
    AttentionPattern(8, window=7),
    AttentionPattern(8, slopes=(0.5, 0.25, 0.125, 1.0)),
    AttentionPattern(8),
    AttentionPattern(8, kernel="math"),
    AttentionPattern(8, window=3, kernel="math"),
]


def random_qkv():
    torch.manual_seed(0)
    return [torch.randn(LENGTH, heads, 8) for heads in (4, 2, 2)]


def by_definition(pattern, q, k, v):
    """One query and one head at a time."""
    out = torch.zeros_like(q)
    for i in range(LENGTH):
        seen = torch.arange(max(0, i + 1 - (pattern.window or LENGTH)), i + 1)
        for head in range(4):
            scores = k[seen, head // 2] @ q[i, head]
            if pattern.slopes:
                scores += pattern.slopes[head] * (seen - i)
            out[i, head] = (scores / 8**0.5).softmax(0) @ v[seen, head // 2]
    return out.flatten(1)


def test_layers_with_different_patterns_get_their_own_masks(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 10)
    qkv = random_qkv()
    rows = Rows([list(range(LENGTH))], "cpu")
    for layer, pattern in enumerate(PATTERNS):
        torch.testing.assert_close(rows.attend(pattern, layer, *qkv), by_definition(pattern, *qkv))


def test_and_so_they_do_in_generation():
    qkv = random_qkv()
    cache = Cache(Rows([list(range(LENGTH - 1))], "cpu"), LENGTH)
    for layer, pattern in enumerate(PATTERNS):
        cache.attend(pattern, layer, *(x[:-1] for x in qkv))
    cache.advance([0])
    for layer, pattern in enumerate(PATTERNS):
        found = cache.attend(pattern, layer, *(x[-1:] for x in qkv))
        torch.testing.assert_close(found, by_definition(pattern, *qkv)[-1:])


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ({"dtype": "bf16"}, "tiled"),
        ({"dtype": "bf16", "attention": "flash"}, "flash"),
        ({"dtype": "bf16", "attention": "math"}, "math"),
        ({"dtype": "fp32"}, "flash"),
    ],
)
def test_the_kernel_that_is_announced_is_the_one_that_runs(train, monkeypatch, flags, kernel):
    ran = set()

    def watch(owner, function, label):
        real = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *a, **k: ran.add(label) or real(*a, **k))

    watch(kernels, "tile_weights", "tiled")
    watch(attention.F, "scaled_dot_product_attention", "flash")
    watch(attention, "plain_attention", "math")
    train(steps=1, **flags)
    assert ran == {kernel} and f"attention     {kernel} (" in train.last.err
