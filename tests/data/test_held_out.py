"""Held-out rows are unseen, also after the file has grown."""

import json
import random
import re

import pytest
import tiny


def numbered(count, prompts=None):
    return [{"prompt": f"Q{n % (prompts or count)}", "completion": f"A{n}"} for n in range(count)]


@pytest.fixture
def held(train, cli, tmp_path):
    """The answers of the rows that a run holds out, as `evaluate` lists them."""

    def run(rows, **flags):
        data = tiny.write_rows(tmp_path / "a.jsonl", rows)
        run.folder = train(**{"data": data, "steps": 1, "eval_fraction": None} | flags)
        if not tiny.metrics(run.folder, "eval_loss"):
            return set()
        cli("evaluate", adapter=run.folder, predictions="p.jsonl")
        lines = (tmp_path / "p.jsonl").read_text().splitlines()
        return {json.loads(line)["reference"] for line in lines}

    return run


@pytest.mark.parametrize(
    ("count", "prompts", "fraction", "least", "most"),
    [
        (19, 19, None, 0, 0),
        (600, 600, None, 15, 45),
        (4600, 4600, None, 200, 200),
        (1000, 1000, 0.3, 255, 345),
        (100, 5, None, 20, 40),
        (100, 1, 0.5, 0, 0),
        (3, 3, 0.01, 1, 1),
        (100, 100, 0, 0, 0),
    ],
)
def test_how_many_are_held_out(preview, count, prompts, fraction, least, most):
    preview(numbered(count, prompts), eval_fraction=fraction)
    assert least <= int(re.search(r"held out +(\d+)", preview.last.err)[1]) <= most


def test_twenty_rows_hold_out_one_or_more_under_any_seed(preview):
    for seed in range(20):
        preview(numbered(20), seed=seed)
        assert "held out      0" not in preview.last.err


@pytest.mark.parametrize("seed", tiny.first_quick(range(7)))
def test_no_trained_row_is_held_out_once_the_file_has_grown(held, seed):
    counts = (20, 21, 60, 400, 401, 4200, 4500) if seed else (20, 21, 400)
    rows = numbered(4500)
    trained = set()
    for count in counts:
        found = held(random.Random(count).sample(rows[:count], count), seed=seed)
        assert found and not found & trained
        trained |= {row["completion"] for row in rows[:count]} - found


def test_a_prompt_stays_on_one_side_whatever_its_spaces_or_the_format(held, model):
    rows = numbered(200, 50)
    found = held(rows, eval_fraction=0.2)
    assert found and all(f"A{(int(answer[1:]) + 50) % 200}" in found for answer in found)
    padded = [row | {"prompt": row["prompt"] + " " * (n % 3)} for n, row in enumerate(rows)]
    assert held(padded, eval_fraction=0.2, model=model("opt", "bytes"), system="S") == found
    assert held(rows, eval_fraction=0.2, split_seed=1) != found


def test_going_on_from_a_run_keeps_its_split(held):
    before = held(numbered(100), seed=7, eval_fraction=0.1)
    assert held(numbered(101), adapter=held.folder, seed=8) - {"A100"} == before


def test_rows_of_eval_data_are_not_trained_on(train, refused, model, tmp_path):
    rows = numbered(12)
    again = [rows[0], rows[1] | {"prompt": " Q1"}, rows[2] | {"completion": "other"}]
    flags = {"eval_data": tiny.write_rows(tmp_path / "held.jsonl", again), "eval_fraction": None}
    run = train(data=tiny.write_rows(tmp_path / "all.jsonl", rows), **flags)
    assert "3 like them in --data are not trained on" in train.last.err
    tiny.assert_same_run(run, train(data=tiny.write_rows(tmp_path / "a.jsonl", rows[3:]), **flags))
    assert "none is left" in refused("train", model=model(), data="held.jsonl", **flags)


def test_preview_marks_and_counts(cli, model, tmp_path):
    rows = [{"prompt": "Say ", "completion": text} for text in ("yes", "yes", "a much longer one")]
    data, held = (tiny.write_rows(tmp_path / f"{n}.jsonl", rows[:n]) for n in (3, 1))
    result = cli("preview", model=model(), data=data, eval_data=held)
    assert "<s> Say [[yes</s>]]" in result.out and "The longest has 24" in result.out
    assert "1 duplicates" in result.err and "2 like them in --data" in result.err
