"""Metrics during a run."""

import json
import re
import tomllib
from xml.etree import ElementTree

import pytest
import tiny

import minilora

WEIGHTS = "adapter_model.safetensors"
HELD = {"eval_fraction": 0.25, "eval_every": 2, "max_new_tokens": 3}


def scripted(*scores):
    """A metric that gives these scores in turn."""
    left = list(scores)

    def judge(responses, references):
        return left.pop(0)

    return judge


def letters(responses, references):
    return sum(map(ord, "".join(responses))) % 101


def test_scores_are_those_of_transformers_answers_and_are_shown_everywhere(train, model, labelled):
    flags = {"data": labelled.training, "eval_data": labelled.held_out, "eval_fraction": None}
    run = train(metric=["exact", "number", "bleu"], steps=40, max_new_tokens=12, **flags)
    first, last = tiny.metrics(run, "eval_loss")
    expected = labelled.scores(tiny.their_answers(model(), run, labelled.prompts, 12))
    assert 0 < expected["exact"] < expected["number"] < 1 and first["eval_exact"] == 0
    assert {name: last[f"eval_{name}"] for name in expected} == pytest.approx(expected)

    share = f"{expected['exact']:.1%}"
    assert f"0.0% before, {share} after" in train.last.out
    assert f"exact {share}" in train.last.err
    assert f"exact {share}" in (run / "best/README.md").read_text()
    picture = ElementTree.parse(run / "loss.svg")
    assert len(picture.findall(".//{*}polyline[@points!='']")) == 5
    assert set(expected) < {text.text for text in picture.findall(".//{*}text")}


def test_generating_changes_nothing_that_is_trained(train):
    flags = {"dropout": 0.3, "eval_fraction": 0.25, "eval_every": 1}
    plain, scored = train(**flags), train(metric="exact", max_new_tokens=3, **flags)
    assert (plain / WEIGHTS).read_bytes() == (scored / WEIGHTS).read_bytes()
    assert tiny.losses(plain, "eval_loss") == tiny.losses(scored, "eval_loss")


def test_the_first_metric_picks_best_and_counts_patience(train, cli):
    plugins = {"metric": [scripted(0.1, 0.7, 0.3, float("nan"), 0.9), "exact"]}
    run = train(plugins=plugins, steps=20, patience=4, **HELD)
    assert tiny.losses(run, "eval_judge") == [0.1, 0.7, 0.3, None]
    losses = tiny.losses(run, "eval_loss")
    assert "Stopped at step 6, as best/ had not improved" in train.last.err
    assert losses[1] > losses[-1] and "step 2 had held-out loss" in train.last.out
    (result,) = cli("evaluate", adapter=run / "best", json=True).json
    assert result["loss"] == pytest.approx(losses[1], rel=1e-5)


def test_among_equal_scores_the_lower_loss_is_best(train):
    run = train(plugins={"metric": scripted(0, 0, 0)}, **HELD)
    assert (run / "best" / WEIGHTS).read_bytes() == (run / WEIGHTS).read_bytes()


@pytest.mark.parametrize("ending", tiny.first_quick([tiny.stop, tiny.crash]))
def test_a_scored_run_resumes_exactly_and_needs_its_function(train, cli, at_step, ending):
    plugins = {"metric": letters}
    flags = HELD | {"steps": 8, "save_every": 3, "dropout": 0.2, "metric": "exact"}
    whole = train(plugins=plugins, **flags)
    at_step(5, ending)
    broken = train(plugins=plugins, status=1, **flags)
    assert "the metric 'letters'" in cli("train", output=broken, resume=True, status=2).err
    said = cli("train", output=broken, resume=True, metric="number", plugins=plugins, status=2).err
    assert "--metric" in said
    cli("train", output=broken, resume=True, plugins=plugins)
    tiny.assert_same_run(whole, broken)
    assert len(set(tiny.losses(whole, "eval_letters"))) > 2


def test_without_a_metric_the_length_of_answers_is_no_part_of_a_run(train, cli):
    assert "Resuming" in cli("train", output=train(), resume=True, max_new_tokens=80).err


def test_a_function_with_no_value_for_one_row_gets_null_there(train, cli, tmp_path):
    def spread(responses, references):
        return 1 / (len(references) - 1)

    flags = {"adapter": train(**HELD), "predictions": "rows.out", "json": True}
    (result,) = cli("evaluate", plugins={"metric": spread}, **flags).json
    lines = (tmp_path / "rows.out").read_text().splitlines()
    assert result["spread"] == 1 / (len(lines) - 1)
    assert {json.loads(line)["spread"] for line in lines} == {None}


def test_a_best_that_is_ahead_of_the_checkpoint_keeps_its_score(train, cli, at_step):
    at_step(5, tiny.crash)
    run = train(plugins={"metric": scripted(0, 0.1, 0.9)}, steps=6, save_every=3, status=1, **HELD)
    kept = (run / "best" / WEIGHTS).read_bytes()
    cli("train", output=run, resume=True, plugins={"metric": scripted(0.2, 0.5)})
    assert (run / "best" / WEIGHTS).read_bytes() == kept


def test_python_takes_names_and_functions(model, labelled):
    seen = []

    def mine(responses, references):
        seen.append(references)
        return len(responses)

    options = {"data": labelled.training, "eval_data": labelled.held_out, "steps": 1}
    options |= {"max_new_tokens": 2, "device": "cpu"}
    last = minilora.train(model(), metric=["exact", mine], **options).history[-1]
    assert list(last) == ["step", "eval_loss", "eval_exact", "eval_mine"]
    assert seen == [labelled.references] * 2 and last["eval_mine"] == len(labelled.references)
    result = minilora.train(model(), metric="number", objective="sft", **options)
    settings = tomllib.loads((result.folder / "run.toml").read_text())
    assert settings["metric"] == ["number"] and "plugins" not in settings
    with pytest.raises(minilora.InputError, match="metric is .3."):
        minilora.train(model(), metric=[3], **options)


def test_what_cannot_be_scored_is_refused_or_reported(train, tmp_path):
    train(metric="exact", status=2)
    assert "this run has none" in train.last.err
    text = tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"{n} is {n}"} for n in range(8)])
    train(metric="exact", data=text, status=2, **HELD)
    assert "a.jsonl, row" in train.last.err and "--answer-after" in train.last.err
    train(metric="number", dry_run=True, **HELD)
    assert "8 references have no number" in train.last.err
    assert "Raise --max-new-tokens" in train.last.err
    (tmp_path / "recipe.toml").write_text('metric = ["exact"]')
    train("recipe.toml", dry_run=True)
    assert "The metric in recipe.toml is not used" in train.last.err


@pytest.mark.parametrize(
    ("length", "metric", "limit"),
    [(9, "exact", 28), (9, "bleu", 256), (299, "bleu", 608), (5000, "exact", 1024)],
)
def test_the_length_of_answers_follows_the_references(train, tmp_path, length, metric, limit):
    rows = [{"prompt": f"{n}:", "completion": "x" * length} for n in range(4)]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    train(data=data, metric=metric, eval_fraction=0.25, max_length=1024, dry_run=True)
    assert f"up to {limit} tokens" in train.last.err
    assert ("will be cut" in train.last.err) == (length > limit)


def test_the_kv_cache_is_in_the_plan(cli, data, tmp_path):
    tiny.write_tokenizer(tmp_path / "m")
    (tmp_path / "m/config.json").write_text(json.dumps(tiny.LLAMA_7B))
    flags = {"model": "m", "data": data, "eval_fraction": 0.5, "dry_run": True, "json": True}
    flags |= {"device": "a100-80gb", "dtype": "bf16", "batch_size": 1}
    (plain,) = cli("train", **flags).json
    flags |= {"metric": "exact", "max_new_tokens": 4000}
    (scored,) = cli("train", **flags).json
    rows = int(re.search(r"held out +(\d+)", cli("train", **flags).err)[1])
    cache = rows * 4000 * 32 * 2 * 4096 * 2 / 2**30  # rows, tokens, layers, k and v, width, bytes
    assert scored["peak_gib"] - plain["peak_gib"] == pytest.approx(cache, rel=0.05)
    tight = cli("train", max_memory=24, **flags)
    assert "3 rows at once" in tight.err and tight.json[0]["fits"]
    said = cli("train", max_memory=5, quant="nf4", status=2, **flags).err
    assert "or --max-new-tokens" in said


def test_the_sample_is_scored_unless_its_run_began_without(cli, model, tmp_path):
    flags = {"model": model(), "dry_run": True}
    assert "metric        exact" in cli("train", **flags).err
    assert "metric" not in cli("train", eval_fraction=0, **flags).err
    own = type("Own", (minilora.Objective,), {})()
    assert "metric" not in cli("train", plugins={"objective": own}, **flags).err
    (tmp_path / "old.toml").write_text("format_version = 2\ndata = []")
    assert "metric" not in cli("train", "old.toml", **flags).err
