import re
import shutil
from xml.etree import ElementTree

import pytest
import tiny

HELD = {"eval_fraction": 0.25, "eval_every": 2}


def test_the_table_and_the_picture(cli, train, tmp_path):
    slow = train(lr=0.001, output=tmp_path / "a <b>", **HELD)
    fast = train(rank=2, **HELD)
    before = tiny.contents(tmp_path)
    result = cli("compare", slow.name, "--output", "both.svg", fast.name)
    header, *rows = [re.split("  +", line) for line in result.out.splitlines()]
    assert header == ["run", "rank", "lr", "steps", "best_step", "eval_loss", "seconds", "peak_gib"]
    for row, run, settings in zip(rows, (slow, fast), (["4", "0.001"], ["2", "0.01"]), strict=True):
        best = min(tiny.losses(run, "eval_loss"))
        assert row[:6] == [run.name, *settings, "4", "4", f"{best:.5g}"] and float(row[7]) > 0.1
    assert "on the same held-out rows" in result.err and "Warning" not in result.err
    picture = ElementTree.parse("both.svg")
    points = [len(line.get("points").split()) for line in picture.findall(".//{*}polyline")]
    assert points == [3, 3, 4, 4]  # held out, and then in training
    assert slow.name in [text.text for text in picture.findall("{*}text")]
    assert tiny.contents(tmp_path).items() > before.items()

    line, _ = cli("compare", slow / "best", fast, json=True, output="both.svg").json
    assert line["settings"] == {"rank": 4, "lr": 0.001}
    assert line["seconds"] == pytest.approx(sum(tiny.losses(slow, "seconds")))


def test_split_seed_keeps_the_rows_and_other_rows_are_not_ranked(cli, train):
    first, other, fixed = train(**HELD), train(seed=1, **HELD), train(seed=1, split_seed=0, **HELD)
    assert tiny.losses(first, "eval_loss")[0] == tiny.losses(fixed, "eval_loss")[0]
    assert tiny.losses(first) != tiny.losses(fixed)
    assert "Warning" not in cli("compare", first, fixed).err
    result = cli("compare", first, fixed, other)
    assert "their losses cannot be compared" in result.err


def test_other_tokens_of_the_same_rows_are_ranked_only_by_a_metric(cli, train, model):
    result = cli("compare", train(**HELD), train(model=model("opt", "bytes"), **HELD))
    assert "A --metric can" in result.err and "losses cannot be compared" in result.err


def test_runs_that_are_old_unfinished_or_unscored(cli, train, at_step, tmp_path):
    shutil.copytree(tiny.STORED, "old")
    at_step(3, tiny.crash)
    crashed = train(status=1, **HELD)
    with open(crashed / "metrics.jsonl", "a") as file:
        file.write('{"step": 3, "lo')
    runs = ("old/finished", "old/stopped", crashed, train())
    result = cli("compare", *runs, json=True, output="all.svg")
    assert [line["steps"] for line in result.json] == [8, 5, 2, 4]
    assert result.json[0]["eval_loss"] == min(tiny.losses(tmp_path / "old/finished", "eval_loss"))
    assert "cannot be compared" in result.err and len(cli("compare", *runs).out.splitlines()) == 5


def test_bad_input_is_refused(train, refused, tmp_path):
    run = train(**HELD)
    before = tiny.contents(tmp_path) | tiny.write_files(tmp_path, "logo.svg")
    assert "needs the folders" in refused("compare")
    assert "run00 is no run" in refused("compare", "run00")
    assert "compare runs/*" in refused("compare", ".")
    assert "is no run" in refused("compare", "rows.jsonl")
    assert ".svg" in refused("compare", run, output="a.png")
    assert "--overwrite" in refused("compare", run, output="logo.svg")
    assert "belongs to a run" in refused("compare", run, output=run / "loss.svg")
    assert tiny.contents(tmp_path) == before
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"step": 5, "loss": "low"}\n')
    assert "metrics.jsonl is truncated or damaged" in refused("compare", run)
