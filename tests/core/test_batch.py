import random

import pytest
import tiny

from minilora.core.batch import make_batch, share_prefixes


def test_the_example_in_the_docstring():
    ids, paths = share_prefixes([[7, 8, 1, 2], [7, 8, 3, 4]])
    assert ids == [7, 8, 1, 2, 3, 4] and paths == [[0, 1, 2, 3], [0, 1, 4, 5]]


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_has_one_slot_for_each_distinct_prefix_and_every_target(seed):
    rng = random.Random(seed)
    examples = tiny.random_examples(rng, rng.randint(1, 9))
    batch = make_batch(examples)
    prefixes = {tuple(ids[:n]) for ids, _ in examples for n in range(1, len(ids))}
    assert len(batch.ids) == len(prefixes)
    pairs = [ids[n - 1 : n + 1] for ids, trained in examples for n in range(len(ids)) if trained[n]]
    assert batch.ids[batch.slots].tolist() == [before for before, _ in pairs]
    assert batch.targets.tolist() == [target for _, target in pairs]
