"""With no flags, the rate, the epochs, the length and the metric suit the job."""

import json
import re
import tomllib

import chats
import pytest
import tiny
import torch

import minilora
from minilora.core.device import card
from minilora.run import loaded

TINY_RATE = 5e-4 * (2000 / 48) ** 0.781
UNSET = dict.fromkeys(("lr", "steps", "alpha", "batch_size", "eval_fraction"))


def settings_of(run):
    return tomllib.loads((run / "run.toml").read_text())


def rows_of(tmp_path, lengths):
    rows = [{"prompt": f"{n}:", "completion": "x" * length} for n, length in enumerate(lengths)]
    return tiny.write_rows(tmp_path / "long.jsonl", rows)


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({}, TINY_RATE),
        ({"data": None, "max_rows": 4}, TINY_RATE),
        ({"alpha": 8}, TINY_RATE),
        ({"alpha": 128}, TINY_RATE / 4),
        ({"optimizer": "lion"}, TINY_RATE / 5),
        ({"targets": "none", "unfreeze": "all", "alpha": 128}, TINY_RATE / 10),
        ({"objective": "dpo"}, 2e-4),
        ({"objective": "dpo", "optimizer": "lion8bit", "alpha": 64}, 2e-5),
        ({"lr": 0.003, "alpha": 128}, 0.003),
    ],
    ids=str,
)
def test_the_rate(train, tmp_path, flags, rate):
    if "objective" in flags:
        flags = flags | {"data": tiny.write_rows(tmp_path / "p.jsonl", tiny.some_pairs(4))}
    run = train(**{"lr": None, "alpha": None, "steps": 1} | flags)
    assert tiny.losses(run, "lr") == [pytest.approx(rate)] == [settings_of(run)["lr"]]
    assert bool(re.search(r"^lr +\S+ \(", train.last.err, re.MULTILINE)) == ("lr" not in flags)


def test_a_wide_model_gets_the_floor(cli, data, tmp_path):
    tiny.write_tokenizer(tmp_path / "m")
    (tmp_path / "m/config.json").write_text(json.dumps(tiny.LLAMA_7B))
    assert (
        "lr            0.0004 ("
        in cli("train", model="m", data=data, dry_run=True, device="h100").err
    )


@pytest.mark.parametrize(
    ("rows", "flags", "steps"),
    [
        (5, {}, 9),
        (58, {}, 87),
        (60, {}, 60),
        (118, {}, 118),
        (120, {}, 60),
        (60, {"epochs": 1}, 30),
        (60, {"objective": "dpo"}, 30),
        (0, {"data": None, "max_rows": 10}, 5),
    ],
    ids=str,
)
def test_the_epochs(train, tmp_path, rows, flags, steps):
    make = tiny.some_pairs if "objective" in flags else tiny.some_rows
    data = tiny.write_rows(tmp_path / "a.jsonl", make(rows))
    train(**{"data": data, "steps": None, "batch_size": 2, "dry_run": True, "json": True} | flags)
    assert train.last.json[0]["steps"] == steps


def test_what_was_chosen_is_stored_and_resumes_under_the_same_command(train, at_step, tmp_path):
    rows = [{"text": f"Ticket {n}", "intent": "ab"[n % 2]} for n in range(40)]
    flags = UNSET | {"data": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    whole = train(**flags)
    assert settings_of(whole).items() >= {"epochs": 3, "metric": ["exact"]}.items()
    at_step(2, tiny.stop)
    run = train(status=1, **flags)
    tiny.assert_same_run(whole, train(output=run, resume=True, **flags))


@pytest.mark.parametrize("name", ["label", "Category", "class", "intent", "sentiment"])
def test_a_text_and_its_label_are_a_prompt_and_its_answer(preview, tmp_path, name):
    (tmp_path / "a.csv").write_text(f"id,{name},text\n7,0,Soup was cold\n8,false,Fine\n")
    same = [{"question": "Soup was cold", "answer": "0"}, {"question": "Fine", "answer": "false"}]
    assert preview(tmp_path / "a.csv") == preview(same)


def test_a_classifier_is_scored_and_answers_bare_texts(train, cli, tmp_path):
    rows = [{"text": f"{n} {'ab'[n % 2]}", "label": ("cat", "dog")[n % 2]} for n in range(60)]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run = train(data=data, steps=80, eval_fraction=None)
    assert tiny.losses(run, "eval_exact")[-1] == 1
    assert cli("evaluate", adapter=run, data=data, json=True).json[0]["exact"] > 0.9
    bare = tiny.write_rows(tmp_path / "new.jsonl", [{"text": "7 b"}, {"text": "8 a"}])
    answers = cli("generate", adapter=run, data=bare, json=True).json
    assert [line["response"] for line in answers] == ["dog", "cat"]
    train(data=data, max_rows=5, eval_fraction=None)  # With nothing held out, nothing is scored.


def test_answers_stay_whole_up_to_the_models_limit_and_plain_text_is_divided(preview, tmp_path):
    found = preview(rows_of(tmp_path, [1500, 2000, 2100]))
    assert [example.ids[-1] for example in found] == [tiny.EOS] * 2 and len(found[1].ids) > 2000
    assert "1 skipped: longer than 2,048 tokens (row 3)" in preview.last.err
    late = chats.chat(
        chats.user("a"), chats.assistant("b"), chats.user("c" * 30000), chats.assistant("d")
    )
    assert len(preview([late, chats.chat(chats.user("a"), chats.assistant("b"))])) == 1
    assert [len(example.ids) for example in preview([{"text": "x" * 1500}])][0] == 1024


@pytest.mark.parametrize(("long", "short", "status"), [(1, 2, 0), (2, 38, 0), (2, 37, 2)])
def test_many_rows_past_the_limit_are_refused(train, tmp_path, long, short, status):
    data = rows_of(tmp_path, [2100] * long + [3] * short)
    train(data=data, dry_run=True, status=status)
    if status:
        assert "2 of 39 rows" in train.last.err and "--max-length 2048" in train.last.err
        train(data=data, dry_run=True, max_length=2048)
        assert "2 cut" in train.last.err


def test_a_row_that_does_not_fit_in_memory_is_skipped_for_good(
    train, cli, at_step, tmp_path, monkeypatch
):
    monkeypatch.setattr("minilora.run.memory.resident", lambda: 0)
    flags = {"attention": "math", "max_memory": 0.3, "eval_fraction": 0.2, "steps": 9}
    whole = train(data=rows_of(tmp_path, [3] * 39), **flags)
    data = rows_of(tmp_path, [3] * 39 + [2000])
    at_step(2, tiny.stop)
    run = train(data=data, status=1, **flags)
    assert re.search(r"1 skipped: longer than \d+ tokens \(row 40\)", train.last.err)
    cli("train", output=run, resume=True, max_memory=9)
    cli("train", run / "run.toml", output="again", max_memory=9)
    for other in (run, tmp_path / "again"):
        assert tiny.losses(other) == pytest.approx(tiny.losses(whole), rel=1e-4)
    (result,) = cli("evaluate", adapter=run, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(whole, "eval_loss")[-1], rel=1e-4)
    train(data=rows_of(tmp_path, [3] * 30 + [2000] * 9), status=2, **flags)
    assert "--max-length" in train.last.err.rpartition("minilora: ")[2]


def test_evaluate_takes_long_rows_whole_and_counts_what_it_does_not(train, cli, tmp_path):
    run = train(max_length=2048)
    flags = {"adapter": run, "data": rows_of(tmp_path, [1200, 1500, 9, 2100]), "json": True}
    keys = ("trained_tokens", "skipped_rows", "cut_rows")
    assert list(map(cli("evaluate", **flags).json[0].get, keys)) == [2712, 1, 0]
    assert list(map(cli("evaluate", max_length=99, **flags).json[0].get, keys[1:])) == [0, 3]


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.float32), ("fp16", torch.float16)])
def test_load_gives_fp16_only_if_asked(model, cli, monkeypatch, dtype, expected):
    t4 = card((7, 5))
    monkeypatch.setattr(loaded, "choose_device", lambda name: t4)
    monkeypatch.setattr(loaded.Loaded, "read_weights", lambda *arguments: [])
    assert minilora.load(model(), dtype=dtype).model.dtype == expected


def test_a_default_run_whose_every_step_overflowed_has_failed(train, monkeypatch):
    choice = (torch.float16, "as on a T4")
    monkeypatch.setattr("minilora.run.describe.choose_dtype", lambda *arguments: choice)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: torch.tensor(torch.inf))
    train(dtype="auto", status=1)
    assert "Nothing was learnt" in train.last.err
