import pytest
import tiny

from minilora.core.batch import Example
from minilora.data.examples import Examples
from minilora.data.held_out import hold_out


@pytest.mark.parametrize(
    ("count", "prompts", "fraction", "held"),
    [
        (19, 19, None, 0),
        (100, 100, None, 5),
        (9000, 9000, None, 200),
        (1000, 1000, 0.3, 300),
        (100, 50, None, 4),
        (100, 5, None, 20),
        (100, 1, 0.5, 0),
        (100, 100, 0, 0),
    ],
)
def test_the_split_is_seeded_and_keeps_a_prompt_on_one_side(count, prompts, fraction, held):
    examples = Examples()
    for n in range(count):
        examples.append(Example([n % prompts, n], [False, True]), prompt_length=1)
    train, rest = hold_out(examples, fraction, seed=0)
    assert (len(train), len(rest)) == (count - held, held)
    assert not {ids[0] for ids, _ in train} & {ids[0] for ids, _ in rest}
    assert list(rest) == list(hold_out(examples, fraction, seed=0)[1])


def test_preview_marks_counts_and_draws(cli, model, tmp_path):
    rows = [{"prompt": "Say ", "completion": text} for text in ("yes", "yes", "a much longer one")]
    data, held = (tiny.write_rows(tmp_path / f"{n}.jsonl", rows[:n]) for n in (3, 1))
    result = cli("preview", model=model(), data=data, eval_data=held)
    assert "<s> Say [[yes</s>]]" in result.out and " 2 " + "#" * 40 in result.out
    assert "1 duplicates" in result.err and "1 also in training" in result.err
