"""A resumed run is the same run: its files may move but not change, and it removes no result."""

import random
import re
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import STORED, assert_same_run

from minilora.models.stream import checksum

WEIGHTS = "adapter_model.safetensors"
USUAL = {"steps": 8, "dropout": 0.2, "eval_fraction": 0.2, "eval_every": 2}


@pytest.fixture
def stopped(train, at_step):
    def run(step=4, by=tiny.stop, **flags):
        at_step(step, by)
        return train(status=1, **USUAL | flags)

    return run


def test_a_folder_of_the_users_own_is_refused_and_stays_whole(refused, train, model, tmp_path):
    (recipe := tmp_path / "recipe").mkdir()
    (recipe / "run.toml").write_text(f"model = '{model()}'\noverwrite = true  # my settings")
    (copied := tmp_path / "copied").mkdir()
    shutil.copy(train() / "run.toml", copied)
    tiny.peft_adapter(peft := tmp_path / "peft", model())
    torch.save(load_file(peft / WEIGHTS), peft / "adapter_model.bin")
    (peft / WEIGHTS).unlink()
    for folder, name in ((recipe, "run.toml"), (copied, "run.toml"), (peft, "adapter_config.json")):
        tiny.write_files(folder, "best/notes.txt")
        before = tiny.contents(folder)
        message = refused("train", model=model(), output=folder, resume=True)
        assert f"{folder / name} is not one of minilora's files" in message
        assert tiny.contents(folder) == before


@pytest.mark.parametrize("listed", tiny.first_quick([True, False]))
def test_before_the_first_checkpoint_best_stays_until_it_is_matched(train, stopped, listed):
    whole, run = train(**USUAL), stopped(7, tiny.crash)
    assert tiny.losses(run, "eval_loss") == sorted(tiny.losses(run, "eval_loss"), reverse=True)
    if not listed:  # which is how format version 1 left it
        for hidden in run.glob(".minilora-*"):
            hidden.unlink()
    best = tiny.contents(run / "best")
    train(output=run, resume=True, status=2, **USUAL | {"lr": 0.5})
    assert "--lr 0.01 -> 0.5" in train.last.err
    for step, by in ((1, tiny.crash), (3, tiny.crash), (3, tiny.stop), (5, tiny.crash)):
        stopped(step, by, output=run, resume=True)
        assert tiny.contents(run / "best") == best
    assert_same_run(whole, train(output=run, resume=True, **USUAL))


def test_a_best_with_no_checkpoint_holds_the_run_to_its_data(train, stopped, data):
    run = stopped(7, tiny.crash)
    tiny.write_rows(data, tiny.some_rows(24, seed=1))
    train(output=run, resume=True, status=2, **USUAL)
    assert "its training, held-out data changed" in train.last.err


def test_a_run_that_has_trained_nothing_may_resume_with_other_settings(train, stopped):
    run = stopped(1, tiny.crash, add_tokens="<new>")
    (run / "run.toml").unlink()
    train(output=run, resume=True, batch_size=2, **USUAL)
    whole = train(batch_size=2, **USUAL)
    assert_same_run(whole, run)
    assert tiny.contents(run).keys() == tiny.contents(whole).keys()


def test_changed_weights_are_refused_unless_the_user_names_them(train, stopped, cli, copy, data):
    base = copy()
    run = stopped(model=base)
    assert "Warning" not in cli("evaluate", adapter=run, data=data).err
    tiny.nudge_one_weight(base)
    before = tiny.contents(run)
    message = cli("train", output=run, resume=True, status=2).err
    assert "its base model changed, in the weights" in message and tiny.contents(run) == before
    for command, flags in (("evaluate", {"data": data}), ("merge", {"output": "merged"})):
        assert "other weights" in cli(command, adapter=run / "best", status=2, **flags).err
        assert "Warning" in cli(command, adapter=run / "best", model=base, **flags).err
    train(adapter=run, model=None, status=2)
    assert "trained on other weights" in train.last.err


@pytest.mark.parametrize("variant", tiny.first_quick(["opt", "falcon"]))
def test_the_same_weights_never_warn_however_they_are_used(train, cli, model, data, variant):
    rows = train(model=model(variant), quant="nf4", add_tokens="<new>")
    head = train(model=model(variant), unfreeze="lm_head")
    for run in (rows, head):
        said = cli("evaluate", adapter=run, data=data, quant="int8", dtype="bf16").err
        said += cli("merge", adapter=run, output="merged", overwrite=True).err
        assert "Warning" not in said


def test_a_changed_config_is_refused(stopped, refused, copy):
    run = stopped(model=(base := copy()))
    tiny.edit_json(base / "config.json", rms_norm_eps=0.1)
    assert "changed, in rms_norm_eps" in refused("train", output=run, resume=True)


@pytest.mark.parametrize("lr", tiny.first_quick([0.01, 0]))  # at 0, best/ is never saved again
def test_the_base_may_move_and_be_filed_anew(
    train, stopped, cli, refused, copy, data, tmp_path, lr
):
    base = copy("llama-tied-bias")
    flags = {"model": base, "tokenizer": base, "lr": lr}
    whole, run = train(**USUAL | flags), stopped(7, **flags)
    moved = base.rename(tmp_path / "moved")
    tiny.edit_json(run / "adapter_config.json", base_model_name_or_path="moved")  # as users do
    assert str(base) in refused("train", output=run, resume=True)
    resaved = tiny.theirs(moved)
    (moved / "model.safetensors").unlink()
    resaved.save_pretrained(moved, max_shard_size="50KB")
    assert "Warning" not in cli("train", output=run, resume=True, model=moved).err
    assert_same_run(whole, run)
    for adapter in (run, run / "best"):
        assert "Warning" not in cli("evaluate", adapter=adapter, data=data).err
    cli("train", output=run, resume=True)  # run.toml now has the new place


@pytest.mark.parametrize("words", tiny.first_quick([[], ["run2/run.toml"]]), ids=str)
def test_the_starting_adapter_may_move(train, stopped, cli, refused, tmp_path, words):
    start = train(add_tokens="<new>", system="Hi.")
    whole, run = train(adapter=start, **USUAL), stopped(adapter=start)
    moved = start.rename(tmp_path / "moved")
    resume = ["train", *words, "--output", run, "--resume"]
    assert str(start) in refused(*resume)
    other = shutil.copytree(moved, tmp_path / "other")
    tiny.nudge_one_weight(other, WEIGHTS)
    assert "that it started from has changed" in refused(*resume, adapter=other)
    cli(*resume, adapter=moved)
    assert_same_run(whole, run)


def test_the_starting_adapter_may_train_on_but_not_change_its_scale(train, stopped, cli, refused):
    start = train()
    whole, run = train(adapter=start, **USUAL), stopped(adapter=start)
    tiny.edit_json(start / "adapter_config.json", use_rslora=True)
    assert "that it started from has changed" in refused("train", output=run, resume=True)
    tiny.edit_json(start / "adapter_config.json", use_rslora=...)
    train(output=start, overwrite=True, seed=1)
    cli("train", output=run, resume=True)
    assert_same_run(whole, run)


@pytest.mark.parametrize("output", tiny.first_quick(["runs/train-1", "."]))
def test_a_run_inside_its_data_folder_resumes(train, stopped, cli, tmp_path, monkeypatch, output):
    whole = train(**USUAL)
    (project := tmp_path / "project").mkdir()
    shutil.copy("rows.jsonl", project)
    monkeypatch.chdir(project)
    stopped(data=".", output=output)
    shutil.copytree(STORED / "stopped", "older")
    cli("merge", adapter=whole, output="merged")
    tiny.write_files(project / output, "wandb/run-1/files/wandb-summary.json")
    assert re.search(r"\(not .*metrics\.jsonl", cli("train", output=output, resume=True).err)
    assert_same_run(whole, project / output)


def test_a_lone_checkpoint_resumes_with_its_flags(train, stopped, tmp_path):
    (tmp_path / "new").mkdir()
    (stopped() / "checkpoint").rename("new/checkpoint")
    assert_same_run(train(**USUAL), train(output=tmp_path / "new", resume=True, **USUAL))


def test_format_1_resumes_with_a_warning_and_is_checked_from_then_on(cli, refused, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    resume = ["train", "--output", "finished", "--resume", "--data", "rows.jsonl", "--model"]
    assert "do not fit this model" in refused(*resume, "models/mistral")
    assert "has format version 1, with no fingerprint" in cli(*resume, "models/llama").err
    assert "Warning" not in cli(*resume, "models/llama").err
    assert "its base model changed, in the weights" in refused(*resume, "merged")


def test_fingerprints_stay_what_stored_runs_expect(train):
    run = train(model=STORED / "models/llama", adapter=STORED / "saved", steps=1)
    state = torch.load(run / "checkpoint/state.pt")
    assert state["base"]["fingerprint"].startswith("c18cdd1ba220ac20")
    assert state["adapter"]["whole"].startswith("6d9d0b2547b6deae")
    assert state["adapter"]["fixed"].startswith("a5b74d1135129cbc")


@pytest.mark.parametrize("seed", range(20))
def test_a_checksum_sees_any_changed_bit_or_swapped_rows_and_no_memory_layout(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.randint(2, 200), rng.choice([3, 64, 1024, 2048])
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int8])
    tensor = (30 * torch.randn(shape, generator=generator)).to(dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8).view(-1)[rng.randrange(tensor.nbytes)] ^= 1 << rng.randrange(8)
    swapped = tensor[[1, 0, *range(2, len(tensor))]]
    assert len({checksum(t) for t in (tensor, flipped, swapped, tensor.flatten())}) == 4
    assert checksum(tensor.T.contiguous().T) == checksum(tensor)
