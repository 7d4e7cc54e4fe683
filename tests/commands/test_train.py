import json
import math
import re
import shlex
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny
import torch
from safetensors.torch import load_file

from minilora.options.config import OPTIONS
from minilora.training import objective

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize("variant", tiny.first_quick(["llama", "opt", "mistral", "falcon"]))
def test_twenty_steps_follow_a_plain_peft_loop(model, train, preview, data, tmp_path, variant):
    reference = tiny.peft_adapter(tmp_path / "start", model(variant)).train()
    flags = {"steps": 20, "warmup": 0, "weight_decay": 0.1, "clip": 0.5, "no_shuffle": True}
    run = train(model=None, adapter=tmp_path / "start", micro_tokens=80, lr=0.003, **flags)
    params = [param for param in reference.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, 0.003, weight_decay=0.1)
    schedule = tiny.transformers.get_cosine_schedule_with_warmup(optimizer, 0, 20)
    examples = preview(data, model=model(variant))
    for n, record in enumerate(tiny.metrics(run)):
        batch = examples[n % 6 * 4 :][:4]
        (loss := tiny.their_loss(reference, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(params, 0.5)
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-3)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-2)
        assert record["lr"] == pytest.approx(schedule.get_last_lr()[0])
        assert record["tokens"] == sum(len(example.ids) for example in batch)
        assert record["trained_tokens"] == sum(sum(example.trained) for example in batch)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert record["step"] == 20
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs(model(variant), run))


def test_the_default_run_explains_itself_and_its_closing_command_works(cli, model):
    result = cli("train", model=model(), steps=12, dtype=None)
    (run,) = Path("runs").iterdir()
    for word in ("device", "compute", "masters", "attention", "grad scaler", "parameters"):
        assert any(line.startswith(word) and "(" in line for line in result.err.splitlines())
    assert "model-written" in result.err and "step 12/12: loss" in result.err
    assert all(word in result.out for word in ("Held-out loss", "Answer before", "Answer after"))
    expected = {"run.toml", "metrics.jsonl", "loss.svg", "checkpoint", "best", "minilora.json"}
    expected |= {"adapter_config.json", WEIGHTS, "format.jinja", "chat_template.jinja"}
    expected |= {".minilora-files.json", ".minilora-best.json"}
    assert {path.name for path in run.iterdir()} == expected
    assert [record["step"] for record in tiny.metrics(run, "eval_loss")] == [0, 12]
    assert len(ElementTree.parse(run / "loss.svg").findall(".//{*}polyline[@points!='']")) == 3
    assert re.search(r"Held-out exact +\S+% before, \S+% after", result.out)
    assert cli(*shlex.split(result.out.splitlines()[-1])[1:], max_new_tokens=5).out.strip()


def test_run_toml_holds_every_setting_and_repeats_the_run(cli, train, tmp_path, monkeypatch):
    template = 'Q "é😀": {prompt}\\n'
    run = train(data="rows.jsonl", dropout=0.3, seed=5, prompt_template=template, eval_fraction=0.2)
    text = (run / "run.toml").read_text()
    assert tomllib.loads(text)["format_version"] == 3
    settings = {name for name, entry in OPTIONS.items() if "train" in entry.metadata["commands"]}
    assert {name for name in settings if name not in text} == {
        "output",
        "resume",
        "overwrite",
        "dry_run",
    }
    monkeypatch.chdir(run)
    cli("train", run / "run.toml", output=tmp_path / "again")
    assert (run / WEIGHTS).read_bytes() == (tmp_path / "again" / WEIGHTS).read_bytes()
    assert tiny.losses(run) != tiny.losses(train(run / "run.toml", seed=6))


@pytest.mark.parametrize(("rows", "steps"), [(10, 2), (3, 1)])
def test_each_row_is_used_once_an_epoch(train, preview, data, rows, steps):
    records = tiny.metrics(
        train(max_rows=rows, batch_size=8, steps=None, epochs=2, eval_fraction=None)
    )
    total = sum(len(example.ids) for example in preview(data)[:rows])
    assert len(records) == 2 * steps
    assert [sum(r["tokens"] for r in half) for half in (records[:steps], records[steps:])] == [
        total
    ] * 2


def test_the_split_changes_neither_rates_nor_losses(train):
    flags = {"steps": 8, "warmup": 3, "eval_fraction": 0.3}
    whole, split = train(**flags), train(micro_tokens=1, checkpointing="on", **flags)
    assert tiny.losses(whole, "lr") == tiny.losses(split, "lr")
    for key in ("loss", "eval_loss"):
        assert tiny.losses(whole, key) == pytest.approx(tiny.losses(split, key), rel=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_one_step_moves_every_b_and_all_is_saved_in_fp32(train, dtype):
    run = train(steps=1 if dtype != "fp16" else 6, dtype=dtype, checkpointing="on", dropout=0.1)
    saved = load_file(run / WEIGHTS)
    assert len(saved) == 2 * 7 * 2
    assert all(t.dtype == torch.float32 and t.any() and t.isfinite().all() for t in saved.values())
    assert ("grad scaler   on" in train.last.err) == (dtype == "fp16")


def test_evaluation_has_no_dropout_and_training_gets_it_back(train, cli, unseen):
    flags = {"dropout": 0.5, "eval_fraction": None, "eval_data": unseen}
    often, seldom = train(eval_every=1, **flags), train(**flags)
    assert tiny.losses(often) == tiny.losses(seldom) != tiny.losses(train())
    (result,) = cli("evaluate", adapter=often, data=unseen, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(often, "eval_loss")[-1], rel=1e-5)


def test_fp16_logs_its_scale_and_counts_the_skipped_steps(train):
    class Steep(objective.Objective):
        def loss(self, model, batch):
            return 100 * super().loss(model, batch)

    records = tiny.metrics(train(dtype="fp16", steps=10, plugins={"objective": Steep()}))
    scale = 2**16
    for record in records:
        assert record["loss_scale"] == scale
        scale /= 2 if "skipped" in record else 1
    skipped = sum("skipped" in record for record in records)
    assert 0 < skipped < 10 and f"{skipped} of 10 steps overflowed" in train.last.out
    assert "loss_scale" not in tiny.metrics(train())[0] and "overflowed" not in train.last.out


def test_lr_auto_follows_the_width_and_resumes(train, cli, at_step):

    at_step(2, tiny.stop)
    run = train(lr="auto", schedule="constant", warmup=0, status=1)
    assert "lr            0.0092 (" in train.last.err
    cli("train", output=run, resume=True, lr="auto")
    rate = 5e-4 * (2000 / 48) ** 0.781
    assert tiny.losses(run, "lr") == [pytest.approx(rate)] * 4
    assert tomllib.loads((run / "run.toml").read_text())["lr"] == pytest.approx(rate)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint(train, monkeypatch, dtype):
    real, calls = objective.token_losses, []

    def poisoned(model, batch):
        calls.append(1)
        return real(model, batch) * (math.nan if len(calls) > 6 else 1)

    monkeypatch.setattr(objective, "token_losses", poisoned)
    run = train(steps=60, save_every=1, dtype=dtype, status=1)
    assert "diverged" in train.last.err and not (run / WEIGHTS).exists()
    records = tiny.metrics(run)
    assert len(records) < 30 and "NaN" not in (run / "metrics.jsonl").read_text()
    assert all(r["skipped"] and r["loss"] is r["grad_norm"] is None for r in records[6:])
    state = torch.load(run / "checkpoint/state.pt", weights_only=True)
    assert state["history"][-1]["step"] == 6
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())


def test_best_patience_and_the_model_card(train, cli, tmp_path):
    other = tiny.write_rows(
        tmp_path / "other.jsonl", [{"prompt": "Item 1:", "completion": "ok zq"}]
    )
    run = train(eval_data=other, eval_fraction=None, eval_every=2, patience=6, steps=200, lr=0.03)
    best = min(tiny.metrics(run, "eval_loss"), key=lambda record: record["eval_loss"])
    assert 0 < best["step"] == tiny.metrics(run)[-1]["step"] - 6
    assert f"--adapter {run / 'best'}" in train.last.out
    (result,) = cli("evaluate", adapter=run / "best", data=other, json=True).json
    assert result["loss"] == pytest.approx(best["eval_loss"], rel=1e-5)
    card = (run / "best/README.md").read_text()
    assert "rows.jsonl" in card and f"{best['eval_loss']:.4f}" in card
    assert str(tmp_path.parent) not in card
    assert "| rank | 4 |\n| alpha | 12 |" in (train() / "README.md").read_text()  # nothing held out


@pytest.mark.parametrize(
    "name", tiny.first_quick(["adamw8bit", "paged-adamw8bit", "lion", "lion8bit"])
)
def test_other_optimisers_lower_the_loss_and_have_their_own_state(train, name):
    run = train(optimizer=name, rank=96, alpha=48, steps=10, lr=0.003)  # big enough for 8 bits
    assert tiny.losses(run)[-1] < 0.9 * tiny.losses(run)[0]
    stored = str(torch.load(run / "checkpoint/state.pt")["optimizer"]["state"][0])
    assert ("uint8" in stored, "state2" in stored) == ("8bit" in name, "adam" in name)


def test_bf16_masters_need_no_scaler_and_refuse_fp16(train):
    run = train(dtype="bf16", master_dtype="bf16", steps=8)
    assert {tensor.dtype for tensor in load_file(run / WEIGHTS).values()} == {torch.bfloat16}
    assert "grad scaler   off" in train.last.err and tiny.losses(run)[-1] < tiny.losses(run)[0]
    train(dtype="fp16", master_dtype="bf16", status=2)
    assert "fp32 masters" in train.last.err


def test_tensorboard_gets_the_metrics(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(report_to="tensorboard", eval_fraction=0.2)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "eval_loss"):
        assert [e.value for e in events.Scalars(key)] == pytest.approx(tiny.losses(run, key))


def test_wandb_gets_the_metrics(train, monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    run = train(report_to="wandb")
    wandb.teardown()
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode() in log.read_bytes() for loss in tiny.losses(run))


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_learns_the_bundled_sample(cli, smollm2, tmp_path):
    result = cli("train", model=smollm2, output="run", dtype=None)
    before, after = tiny.losses(tmp_path / "run", "eval_loss")
    assert after < before / 2 and re.search('Answer after +.{"action": ', result.out)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "opt", "qwen3.5"])
def test_compiling_keeps_the_losses_and_keys_and_new_shapes_cost_nothing(train, model, variant):
    from torch._dynamo.utils import counters

    def graphs(**flags):
        torch.compiler.reset()
        counters.clear()
        run = train(model=model(variant), compile=True, eval_fraction=0.2, **flags)
        return run, counters["stats"]["unique_graphs"]

    (_, few), (fast, many) = graphs(steps=1), graphs(steps=12)
    plain = train(model=model(variant), steps=12, eval_fraction=0.2)
    assert 1 < few == many
    assert tiny.losses(fast) == pytest.approx(tiny.losses(plain), rel=1e-4)
    assert load_file(fast / WEIGHTS).keys() == load_file(plain / WEIGHTS).keys()


def test_a_run_that_ends_worse_than_it_began_says_so(train):
    start = train(steps=9, eval_fraction=0.25)
    assert "best before training" not in train.last.err
    train(adapter=start, steps=9, lr=3, eval_fraction=0.25, warmup=0)
    assert "the model was best before training. Try a lower --lr" in train.last.err
