import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch

HELD = {"eval_fraction": 0.25}


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_losses_and_token_accuracy_match_transformers(cli, train, model, preview, data):
    run = train(steps=6)
    examples = preview(data)
    theirs = tiny.theirs(model(), run)
    loss = tiny.their_loss(theirs, examples).item()
    count = sum(sum(example.trained) for example in examples)
    hits = 0
    for ids, trained in examples:
        is_likeliest = tiny.logits(theirs, ids)[:-1].argmax(dim=-1) == torch.tensor(ids[1:])
        hits += is_likeliest[torch.tensor(trained[1:])].sum().item()
    assert 0 < hits < count
    wanted = {"loss": loss, "perplexity": math.exp(loss), "token_accuracy": hits / count}
    wanted |= {"trained_tokens": count, "skipped_rows": 0, "cut_rows": 0}
    by_row = [tiny.their_loss(theirs, [example]).item() for example in examples]
    for size in (1, "auto"):
        flags = {"micro_tokens": size, "json": True, "predictions": "out/p.jsonl"}
        result = cli("evaluate", adapter=run, data=data, **flags)
        assert result.json == [pytest.approx(wanted, rel=1e-5)]
        rows = zip(lines_of(data), by_row, strict=True)
        assert lines_of("out/p.jsonl") == [
            {
                "prompt": r["prompt"],
                "reference": r["completion"],
                "loss": pytest.approx(x, rel=1e-4),
            }
            for r, x in rows
        ]
    worst = [line for line in result.err.splitlines() if "rows.jsonl, row" in line]
    assert len(worst) == 5 and worst[0].endswith(f"row {by_row.index(max(by_row)) + 1}")


def test_scores_and_responses_match_transformers_and_wrong_rows_come_first(
    cli, train, model, labelled
):
    run = train(data=labelled.training, steps=40)
    flags = {"metric": ["exact", "number", "bleu"], "max_new_tokens": 12, "batch_size": 3}
    flags |= {"adapter": run, "data": labelled.held_out, "predictions": "p.jsonl"}
    (result,) = cli("evaluate", json=True, **flags).json
    answers = tiny.their_answers(model(), run, labelled.prompts, 12)
    expected = labelled.scores(answers)
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    lines = lines_of("p.jsonl")
    assert [line["response"] for line in lines] == answers
    wrong = [n for n, line in enumerate(lines, 1) if line["response"] != line["reference"]]
    assert wrong == [n for n, line in enumerate(lines, 1) if not line["exact"]]
    out = cli("evaluate", **flags).out
    shown = [int(line.split()[-1]) for line in out.splitlines() if ", row " in line]
    assert 0 < len(wrong) < 5 and sorted(shown[: len(wrong)]) == wrong
    assert out.count("  exact      0\n") == len(wrong)


@pytest.mark.parametrize("template", ["chatml", "unstable"])
@pytest.mark.parametrize("train_on", ["response", "all"])
def test_a_chat_is_asked_its_last_question_as_generate_asks_it(
    cli, model, tmp_path, template, train_on
):
    said = [("system", "Be"), ("user", "One"), ("assistant", "1"), ("user", "Two <s>")]
    turns = [{"role": role, "content": text} for role, text in [*said, ("assistant", "2 </s>.")]]
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATES[template])
    flags = {"model": model(), "chat_template": "t.jinja", "max_new_tokens": 4}
    flags["data"] = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": turns}])
    cli("evaluate", metric="exact", predictions="p.jsonl", train_on=train_on, **flags)
    (generated,) = cli("generate", json=True, **flags).json
    *earlier, last = lines_of("p.jsonl")
    assert last.items() >= generated.items() and last["reference"] == "2 </s>."
    assert [line["reference"] for line in earlier] == ["1"] * (template == "unstable")


def test_references_are_whole_and_have_no_end_token(cli, model, tmp_path):
    rows = [{"prompt": "a", "completion": "b" * 900}, {"prompt": "a", "completion": " c</s>"}]
    flags = {"model": model(), "predictions": "p.jsonl", "max_length": 16}
    cli("evaluate", data=tiny.write_rows(tmp_path / "a.jsonl", rows), **flags)
    assert [line["reference"] for line in lines_of("p.jsonl")] == ["b" * 900, " c"]
    text = tiny.write_rows(tmp_path / "b.jsonl", [{"text": "Q\x1b[2J A: yes"}])
    assert "\x1b" not in cli("evaluate", data=text, answer_after="A:", **flags).out
    assert lines_of("p.jsonl")[0].items() >= {"prompt": "Q\x1b[2J A:", "reference": " yes"}.items()
    cli("evaluate", data=text, **flags)
    assert lines_of("p.jsonl")[0]["reference"].strip() == "Q\x1b[2J A: yes"


@pytest.mark.parametrize(
    "flags",
    [
        {"seed": 3, "max_rows": 20, "max_length": 30, "train_on": "all", "system": "Be"},
        {"split_seed": 5, "prompt_template": "Q {prompt}", "add_tokens": "Item", "quant": "nf4"},
        {"eval_data": "unseen.jsonl", "eval_fraction": None},
        {"text_template": "{prompt}{completion}", "max_length": 12},
        {"targets": "none", "unfreeze": "all", "prompt_template": "Q {prompt}", "system": "Be"},
        {"data": None, "eval_fraction": 0.02, "max_new_tokens": 2},
    ],
    ids="-".join,
)
def test_with_no_data_the_printed_command_scores_the_runs_held_out_rows(
    cli, train, unseen, monkeypatch, tmp_path, flags
):
    run = train(**{"data": "rows.jsonl"} | HELD | flags)
    last = tiny.metrics(run, "eval_loss")[-1]
    (command,) = [line for line in train.last.out.splitlines() if " evaluate " in line]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    result = cli(*shlex.split(command)[1:], json=True)
    assert result.json[0]["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert result.json[0].get("exact") == last.get("eval_exact")
    assert "that the run held out" in result.err


def test_a_whole_model_finds_held_out_rows_of_another_shape_than_it_trained_on(cli, train, unseen):
    chats = [{"question": f"Item {n}?", "answer": "ok"} for n in range(8)]
    flags = {"targets": "none", "unfreeze": "all", "eval_data": unseen, "eval_fraction": None}
    run = train(data=tiny.write_rows(Path("chats.jsonl"), chats), **flags)
    (result,) = cli("evaluate", model=run, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(run, "eval_loss")[-1], rel=1e-5)


def test_max_rows_takes_the_first_of_the_held_out_rows(cli, train):
    run = train(**HELD)
    cli("evaluate", adapter=run, predictions="all.jsonl")
    cli("evaluate", adapter=run / "best", predictions="two.jsonl", max_rows=2)
    prompts = [[line["prompt"] for line in lines_of(f"{n}.jsonl")] for n in ("all", "two")]
    assert len(prompts[0]) == 8 and prompts[1] == prompts[0][:2]


def test_other_rows_are_never_called_held_out(cli, train, refused, data, tmp_path):
    assert "held no rows out" in refused("evaluate", adapter=train())
    run = train(**HELD)
    assert "not the rows" in refused("evaluate", adapter=run, system="Other")
    shutil.copytree(run / "best", "shared")
    assert "the bundled, model-written sample" in cli("evaluate", adapter="shared", max_rows=2).err
    tiny.write_rows(data, tiny.some_rows(24, seed=1))
    assert "not the rows" in refused("evaluate", adapter=run)
    assert "unknown number" in cli("evaluate", adapter=run, data=data).out
    data.unlink()
    assert "correct it in the run's run.toml" in refused("evaluate", adapter=run)


def test_with_data_it_counts_the_rows_that_were_trained_on(cli, train, data, tmp_path):
    run = train(**HELD)
    result = cli("evaluate", adapter=run, data=data)
    assert "24 rows, of which 16 are in the run's own training data" in result.out
    assert "held-out data" not in result.err
    assert "of which 16 " in cli("evaluate", adapter=run, data=data, system="Be").out
    new = tiny.write_rows(tmp_path / "new.jsonl", tiny.some_rows(30)[24:])
    assert "of which 0 " in cli("evaluate", adapter=run / "best", data=new).out
    (run / "metrics.jsonl").unlink()
    assert "of which 16 " in cli("evaluate", adapter=run, data=data).out
    moved = data.rename(tmp_path / "moved.jsonl")
    assert "unknown number" in cli("evaluate", adapter=run, data=moved).out


def test_predictions_replace_only_earlier_predictions(cli, train, refused, data, tmp_path):
    run = train(**HELD)
    before = tiny.contents(tmp_path) | tiny.write_files(tmp_path, "notes.jsonl")
    for name, cause in ((data, "is the data"), (run / "metrics.jsonl", "belongs to a run")):
        assert cause in refused("evaluate", adapter=run, predictions=name, overwrite=True)
    for name, cause in (
        ("notes.jsonl", "--overwrite"),
        (".", "not a file"),
        (data / "a", "Cannot"),
    ):
        assert cause in refused("evaluate", adapter=run, predictions=name)
    assert tiny.contents(tmp_path) == before
    cli("evaluate", adapter=run, predictions="notes.jsonl", overwrite=True)
    cli("evaluate", adapter=run, predictions="notes.jsonl", max_rows=1)
    assert len(lines_of("notes.jsonl")) == 1


def test_a_function_scores_all_rows_and_each(cli, model, data):
    def length(responses, references):
        return sum(map(len, references))

    flags = {"model": model(), "data": data, "max_new_tokens": 1, "predictions": "p.jsonl"}
    (result,) = cli("evaluate", plugins={"metric": length}, json=True, **flags).json
    lengths = [len(row["completion"]) for row in lines_of(data)]
    assert result["length"] == sum(lengths)
    assert [line["length"] for line in lines_of("p.jsonl")] == lengths
