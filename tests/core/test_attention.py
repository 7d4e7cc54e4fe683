import random

import pytest
import torch

from minilora.core import attention
from minilora.core.attention import AttentionPattern, Rows
from minilora.core.batch import share_prefixes
from minilora.core.cache import Cache
from minilora.fast import attention as tiles
from minilora.fast.attention import TiledPattern, TiledRows
from minilora.fast.decode import CacheAfterPrefix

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
    for i in range(len(q)):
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


def random_tree(rng):
    """Rows in no order, which branch off one another anywhere. Some repeat, or end early."""
    rows = [rng.choices(range(3), k=rng.randint(1, 14))]
    for _ in range(rng.randint(0, 7)):
        stem = rng.choice(rows)
        rows.append(stem[: rng.randint(1, len(stem))] + rng.choices(range(3), k=rng.randint(0, 6)))
    rows.append([9] * rng.randint(1, 9))
    rng.shuffle(rows)
    return share_prefixes(rows)


@pytest.mark.parametrize("seed", range(18))
def test_tiles_give_each_row_what_it_gets_alone_and_each_slot_asks_once(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(tiles, "MASKED_TILE", rng.choice([2, 5, 40]))
    pattern = PATTERNS[seed % len(PATTERNS)]
    ids, paths = random_tree(rng)
    torch.manual_seed(seed)
    qkv = [torch.randn(len(ids), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    rows = TiledRows(paths, "cpu")
    found = rows.attend_in_tiles(pattern, *qkv)
    for path in paths:
        torch.testing.assert_close(
            found[path], by_definition(pattern, *(x[path].detach() for x in qkv))
        )
    upstream = torch.randn_like(found)
    expected = torch.autograd.grad(Rows(paths, "cpu").attend(pattern, 0, *qkv), qkv, upstream)
    torch.testing.assert_close(torch.autograd.grad(found, qkv, upstream), expected)
    for own_kernel in (True, False):
        cut = tiles.cut_tiles(paths, own_kernel)
        assert [slot for tile in cut for slot in range(tile.start, tile.end)] == list(
            range(len(ids))
        )


@pytest.mark.parametrize(
    ("pattern", "dtype"),
    [(AttentionPattern(512), torch.float32), (TiledPattern(512), torch.bfloat16)],
)
def test_a_long_prefix_is_not_kept_for_every_row(pattern, dtype):
    ids, paths = share_prefixes([[0] * 300 + [row] * 5 for row in range(1, 41)])
    qkv = [torch.randn(len(ids), 2, 512, dtype=dtype, requires_grad=True) for _ in range(3)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        TiledRows(paths, "cpu").attend(pattern, 0, *qkv)
    assert sum(tensor.nbytes for tensor in saved) < 7 * qkv[0].nbytes  # Whole rows would take 98.


@pytest.mark.parametrize(
    ("dtype", "length", "own_kernel"),
    [(torch.float32, 1024, True), (torch.float32, 1025, False), (torch.bfloat16, 1025, True)],
)
def test_long_rows_in_fp32_go_to_torchs_kernel(dtype, length, own_kernel):
    qkv = [torch.randn(length, 1, 8, dtype=dtype) for _ in range(3)]
    rows = TiledRows([list(range(length))], "cpu")
    rows.attend(TiledPattern(8), 0, *qkv)
    assert bool(rows.calls) == own_kernel


@pytest.mark.parametrize("pattern", [*PATTERNS, TiledPattern(8)])
@pytest.mark.parametrize("start", [0, 9])
def test_a_cache_attends_by_definition_and_stores_a_prefix_once(either_form, pattern, start):
    prompts = [[0] * 9 + own for own in ([1, 1], [2], [1, 2, 3, 3])]
    ids, paths = share_prefixes(prompts)
    torch.manual_seed(0)
    qkv = [torch.randn(len(ids) + 2, heads, 8) for heads in (4, 2, 2)]
    cache = Cache(prompts, 14, "cpu")
    if start:
        prefix = Cache([[0] * 9], 9, "cpu")
        prefix.attend(pattern, 0, *(x[:9] for x in qkv))
        cache = CacheAfterPrefix(prefix, prompts, 14, "cpu")
    assert cache.ids.tolist() == ids[start:]
    read = cache.attend(pattern, 0, *(x[start:-2] for x in qkv))
    cache.advance({1: 7, 2: 8})
    assert cache.ids.tolist() == [7, 8] and cache.positions.tolist() == [10, 13]
    found = torch.cat([read, cache.attend(pattern, 0, *(x[-2:] for x in qkv))])
    for path in (paths[0], [*paths[1], len(ids)], [*paths[2], len(ids) + 1]):
        expected = by_definition(pattern, *(x[path] for x in qkv))
        torch.testing.assert_close(found[[slot - start for slot in path[start:]]], expected[start:])
    assert cache.layers[0].shape[3] == 14 - start


def test_each_pattern_gets_its_own_mask_in_generation():
    qkv = random_qkv()
    cache = Cache([[0] * (LENGTH - 1)], LENGTH, "cpu")
    for layer, pattern in enumerate(PATTERNS):
        cache.attend(pattern, layer, *(x[:-1] for x in qkv))
    cache.advance({0: 0})
    for layer, pattern in enumerate(PATTERNS):
        found = cache.attend(pattern, layer, *(x[-1:] for x in qkv))
        torch.testing.assert_close(found, by_definition(pattern, *qkv)[-1:])


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ({"dtype": "bf16"}, "tiled"),
        ({"dtype": "bf16", "attention": "math"}, "math"),
        ({"dtype": "fp32"}, "tiled"),
        ({"dtype": "fp32", "attention": "flash"}, "flash"),
    ],
)
def test_the_kernel_that_is_announced_is_the_one_that_runs(train, monkeypatch, flags, kernel):
    ran = set()

    def watch(owner, function, label):
        real = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *a, **k: ran.add(label) or real(*a, **k))

    watch(tiles, "tile_weights", "tiled")
    watch(attention.F, "scaled_dot_product_attention", "flash")
    watch(attention, "plain_attention", "math")
    train(steps=1, **flags)
    assert ran == {kernel} and f"attention     {kernel} (" in train.last.err


def test_large_scores_keep_their_differences_in_bf16_in_training_and_generation():
    q, k, v = (x.bfloat16() for x in random_qkv())
    q[..., 3], k[..., 3] = 69, 175  # as Qwen 2's biases are
    pattern = TiledPattern(8)
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = by_definition(pattern, *exact)
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    found = TiledRows([list(range(LENGTH))], "cpu").attend(pattern, 0, *inputs)
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=0)
    upstream = torch.randn_like(found)
    (of_v,) = torch.autograd.grad(found, inputs[2], upstream)
    (expected_of_v,) = torch.autograd.grad(expected, exact[2], upstream.double())
    torch.testing.assert_close(of_v.double(), expected_of_v, atol=0.06, rtol=0)

    start = Cache([[0] * 9], 9, "cpu")
    start.attend(pattern, 0, q[:9], k[:9], v[:9])
    cache = CacheAfterPrefix(start, [[0] * (LENGTH - 1)], LENGTH, "cpu")
    cache.attend(pattern, 0, q[9:-1], k[9:-1], v[9:-1])
    cache.advance({0: 0})
    last = cache.attend(pattern, 0, q[-1:], k[-1:], v[-1:])
    torch.testing.assert_close(last.double(), expected[-1:], atol=0.03, rtol=0)
