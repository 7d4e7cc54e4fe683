"""On any tree of rows, each row gets what a plain loop over its own tokens gives."""

import random

import pytest
import torch

from minilora.core import device, recurrence
from minilora.core.batch import flatten
from minilora.core.recurrence import NextTokens
from minilora.models.qwen3_5 import delta_rule, delta_rule_by_chunk

ZEROS = torch.zeros(3, 5, 4, dtype=torch.float64)  # [heads, key_dim, value_dim]


def random_rows(rng):
    """They part anywhere. Some are repeats, some prefixes of others, and some a single token."""
    rows = [[0]]
    for _ in range(rng.randint(1, 8)):
        earlier = rng.choice(rows)
        start = earlier[: rng.randint(0, len(earlier))]
        rows.append(start + rng.choices(range(3), k=rng.choice([0, 1, 3, 4, 9, 70])) or [1])
    return rows


def random_inputs(tokens):
    q, k, v, decay, beta = (torch.randn(tokens, 3, width).double() for width in (5, 5, 4, 1, 1))
    log_decay = -decay.abs() * torch.tensor([0.01, 1, 900]).view(3, 1)
    inputs = q, k / k.norm(dim=2, keepdim=True), v, log_decay, beta.sigmoid()
    return [tensor.requires_grad_() for tensor in inputs]


def as_in_the_paper(inputs, path):
    """S = α (I - β k kᵀ) S + β k vᵀ, and the output is Sᵀ q."""
    state = ZEROS
    outputs = []
    for slot in path:
        q, k, v, log_decay, beta = (tensor[slot, :, :, None] for tensor in inputs)
        state = log_decay.exp() * (torch.eye(5) - beta * k @ k.mT) @ state + beta * k @ v.mT
        outputs.append((state.mT @ q)[:, :, 0])
    return torch.stack(outputs)


def scan(past, inputs):
    return past.scan(delta_rule, delta_rule_by_chunk, ZEROS, *inputs)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_each_rows_own(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(recurrence, "CHUNK", [1, 4, 64][seed % 3])
    if seed % 2:  # As on a Mac, the batch has spare slots, and chunks are padded further.
        monkeypatch.setattr(device, "COMPILES_EACH_SHAPE", ("cpu",))
    ids, rows = flatten(random_rows(random.Random(seed)), "cpu")
    inputs = random_inputs(len(ids))
    out = scan(rows.past(), inputs)
    found = torch.cat([out[path] for path in rows.paths])
    expected = torch.cat([as_in_the_paper(inputs, path) for path in rows.paths])
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, weights) for y in (found, expected))
    )

    numbers = 1 + torch.arange(len(ids)).unsqueeze(1)
    previous = rows.past().previous(numbers)[:, 0]
    for path in rows.paths:
        assert previous[path].tolist() == [0, *(1 + slot for slot in path[:-1])]


@pytest.mark.parametrize("seed", range(4))
def test_token_by_token_goes_on_from_where_each_row_ended(seed):
    torch.manual_seed(seed)
    ids, rows = flatten(random_rows(random.Random(seed)), "cpu")
    inputs = random_inputs(len(ids) + len(rows.paths))
    kept = []
    scan(rows.past([], kept), [tensor[: len(ids)] for tensor in inputs])
    found = scan(NextTokens(kept), [tensor[len(ids) :] for tensor in inputs])
    for row, path in enumerate(rows.paths):
        torch.testing.assert_close(found[row], as_in_the_paper(inputs, [*path, len(ids) + row])[-1])


def test_a_shared_prefix_is_computed_once_and_rows_advance_together():
    _, rows = flatten([[7] * 100 + [row] * 70 for row in range(5)], "cpu")
    assert rows.past().shapes == [(1, 64), (1, 36), (5, 64), (5, 6)]
