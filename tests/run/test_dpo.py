import csv
import json
import math
import shlex
import shutil
import tomllib

import chats
import pytest
import tiny
import torch

import minilora
from examples import dora

WEIGHTS = "adapter_model.safetensors"
DPO = {"objective": "dpo", "beta": 0.3}


def turn(role, text):
    return {"role": role, "content": text}


ASK, GOOD, BAD = turn("user", "Sky?"), turn("assistant", "It is blue"), turn("assistant", "No")
SIDES = {"chosen": "It is blue", "rejected": "No"}
PAST = [turn("system", "Be brief"), turn("user", "Hi"), turn("assistant", "Hello"), ASK]


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", tiny.some_pairs(16))


@pytest.fixture
def chatml(tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATES["chatml"])
    return tmp_path / "chat.jinja"


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"prompt": "Sky?", **SIDES}, {"prompt": "Sky?"}),
        ({"Question": "Sky?", "system": "Be", **SIDES}, {"prompt": "Sky?", "system": "Be"}),
        ({"input": "Sky?", **SIDES}, {"prompt": "Sky?"}),
        ({"instruction": "A", "input": "B", "output": "C", **SIDES}, {"prompt": "A\n\nB"}),
        ({"prompt": PAST, "chosen": [GOOD], "rejected": [BAD]}, {"prompt": PAST}),
        ({"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]}, {"prompt": "Sky?"}),
        ({"chosen": [*PAST, GOOD], "rejected": [*PAST, BAD]}, {"prompt": PAST}),
        ({"conversations": PAST, "chosen": GOOD, "rejected": BAD}, {"prompt": PAST}),
        ({"prompt": PAST[:3], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, {"prompt": PAST}),
        (
            {
                "prompt": "Sky?",
                "chosen": [ASK, GOOD],
                "rejected": [ASK, BAD],
                "messages": [ASK, GOOD],
            },
            {"prompt": "Sky?"},
        ),
        ({"text": "Sky?", **SIDES}, {"prompt": "Sky?"}),
        (
            {
                name: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant: {text}"
                for name, text in SIDES.items()
            },
            {"prompt": PAST[1:]},
        ),
        ({"prompt": "\n\nHuman: Sky?\n\nAssistant:", **SIDES}, {"prompt": "Sky?"}),
        (
            {"chosen": {"messages": [ASK, GOOD]}, "rejected": {"messages": [ASK, BAD]}},
            {"prompt": "Sky?"},
        ),
        (
            {
                "input": {"messages": PAST},
                "preferred_output": [GOOD],
                "non_preferred_output": [BAD],
            },
            {"prompt": PAST},
        ),
        ({"chosen_messages": [*PAST, GOOD], "rejected_messages": [*PAST, BAD]}, {"prompt": PAST}),
        (
            {"question": "Sky?", "score_chosen": 9, "score_rejected": 2, "chosen_model": "a"}
            | {"response_rejected": "No", "response_chosen": "It is blue"},
            {"prompt": "Sky?"},
        ),
        (
            {"context": "Day.", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "prompt": "Sky?"},
            {"prompt": "Sky?\n\nDay."},
        ),
    ],
    ids=lambda value: "-".join(value),
)
def test_each_side_is_the_same_prompt_and_response_row(preview, chatml, tmp_path, row, same):
    expected = preview([same | {"response": side} for side in SIDES.values()], chat_template=chatml)
    assert preview([row], objective="dpo", chat_template=chatml) == expected
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    assert preview(tmp_path / "pairs.csv", objective="dpo", chat_template=chatml) == expected


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Sky?", "weather": "A dry day.", **SIDES}, "Sky?"),
        ({"prompt": "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n", **SIDES}, "Sky?"),
    ],
    ids=["unused", "rendered"],
)
def test_following_the_flags_of_a_refusal_gives_the_pair(copy, cli, preview, tmp_path, row, prompt):
    folder = copy("llama", "bytes")
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATES["chatml"])
    flags = {"model": folder, "data": tiny.write_rows(tmp_path / "a.jsonl", [row]), "json": True}
    advice = cli("preview", objective="dpo", status=2, **flags).err.split("add:\n")[1]
    found = cli("preview", *shlex.split(advice.splitlines()[0]), objective="dpo", **flags).json
    asked = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    assert [chats.shown(folder, example.values()).rstrip() for example in found] == [
        f"{asked}[[{answer}<|im_end|>]]" for answer in SIDES.values()
    ]


def test_a_template_that_splits_a_side_is_named(train, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATES["unstable"])
    row = {"prompt": "Sky?", "chosen": [GOOD, ASK, GOOD], "rejected": [BAD, ASK, BAD]}
    flags = DPO | {"data": tiny.write_rows(tmp_path / "a.jsonl", [row]), "system": "S"}
    train(status=2, chat_template="t.jinja", **flags)
    assert "template rewrites earlier turns" in train.last.err
    train(chat_template="t.jinja", train_on="last", **flags)


def test_the_system_text_and_tools_of_an_adapter_are_kept(train, cli, preview, pairs, tmp_path):
    shared = {"system": "Be a clerk.", "tools": chats.TOOLS}
    rows = tiny.write_rows(tmp_path / "a.jsonl", [row | shared for row in tiny.some_rows(8)])
    start = train(data=rows, chat_template="tools")
    spelt_out = [row | shared for row in tiny.some_pairs(16)]
    expected = preview(spelt_out, objective="dpo", chat_template="tools")
    assert preview(pairs, objective="dpo", adapter=start) == expected
    run = train(adapter=start, data=pairs, eval_fraction=0.25, **DPO)
    saved = json.loads((run / "minilora.json").read_text())["shared"]
    assert saved == shared | {"thinking": False}
    (result,) = cli("evaluate", adapter=run, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(run, "eval_loss")[-1], rel=1e-3)


@pytest.mark.parametrize(
    "change", tiny.first_quick([{"targets": "q_proj"}, {"rank": 2}, {"system": "New", "alpha": 5}])
)
def test_a_replaced_starting_adapter_is_named(train, cli, refused, pairs, at_step, change):
    start = train()
    at_step(2, tiny.stop)
    run = train(adapter=start, data=pairs, eval_fraction=0.25, status=1, **DPO)
    train(output=start, overwrite=True, **change)
    for said in (refused("evaluate", adapter=run), refused("train", output=run, resume=True)):
        assert "that it started from has changed" in said and "Drop" not in said


def test_the_reference_of_a_whole_model_is_quantised_as_its_run_was(train, cli, pairs):
    flags = {"quant": "nf4", "targets": "none", "unfreeze": "norm", "eval_fraction": 0.25}
    run = train(data=pairs, **DPO | flags)
    (result,) = cli("evaluate", model=run, json=True).json
    for name in ("loss", "reward_accuracy", "reward_margin"):
        assert result[name] == pytest.approx(tiny.losses(run, f"eval_{name}")[-1], rel=1e-3)


def test_a_table_with_a_title_and_semicolons_is_the_same_pairs(preview, tmp_path):
    (tmp_path / "a.csv").write_text("My pairs\n\nPrompt;Chosen;Rejected\nSky?;It is blue;No\n")
    expected = preview([{"prompt": "Sky?", **SIDES}], objective="dpo")
    assert preview(tmp_path / "a.csv", objective="dpo") == expected


def test_evaluate_scores_other_pairs_as_pairs_and_other_rows_as_rows(train, cli, pairs, data):
    start = train()
    held = tiny.write_rows(pairs.with_name("held.jsonl"), tiny.some_pairs(24)[16:])
    run = train(adapter=start, data=pairs, eval_data=held, eval_fraction=None, lr=0.001, **DPO)
    (result,) = cli("evaluate", adapter=run, data=held, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(run, "eval_loss")[-1], rel=1e-3)
    assert "perplexity" in cli("evaluate", adapter=run, data=data).out
    shutil.rmtree(start)
    assert "reference" in cli("evaluate", adapter=run, status=2).err.splitlines()[-1]


def test_templates_of_an_earlier_stage_keep_their_format(preview):
    flags = {"prompt_template": "Q: {text}\\n", "response_template": "A: {label}"}
    expected = preview([{"text": "Sky?", "label": side} for side in SIDES.values()], **flags)
    assert preview([{"text": "Sky?", **SIDES}], objective="dpo", **flags) == expected


def test_equal_sides_and_unused_columns_are_reported(preview):
    rows = [{"prompt": "Sky?", "output": "Blue", **SIDES} for _ in range(4)]
    rows[0]["rejected"] = rows[0]["chosen"]
    rows[2] |= {"chosen": "ok " * 40 + "yes", "rejected": "ok " * 40 + "no"}  # equal once cut
    assert len(preview(rows, objective="dpo", max_length=64)) == 4
    assert "2 skipped: its two sides are equal, token for token (rows 1, 3)" in preview.last.err
    assert "not used: output" in preview.last.err
    preview(rows)
    assert "not used: chosen, rejected" in preview.last.err
    implied = [{"chosen": [ASK, GOOD], "rejected": [ASK, side]} for side in (GOOD, BAD)]
    assert len(preview(implied, objective="dpo")) == 2


@pytest.mark.parametrize(
    ("row", "flags", "named"),
    [
        ({"prompt": "Sky?", "chosen": "Blue"}, DPO, "row 1: the objective needs the column 'rej"),
        ({"id": 1, "chosen": "It is blue", "rejected": "It is red"}, DPO, "the pair has no prompt"),
        ({"text": "Sky?", "query": "Sea?", **SIDES}, DPO, "'query'"),
        ({"prompt": "Sky?", "chosen": ["Blue"], "rejected": ["No"]}, DPO, "one answer"),
        ({"chosen": [ASK, GOOD], "rejected": [turn("user", "Sea?"), BAD]}, DPO, "the same in both"),
        ({"prompt": "Sky?", "chosen": [ASK, GOOD], "rejected": "No"}, DPO, "the same in both"),
        ({"prompt": "Sea?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, DPO, "not the prompt"),
        ({"messages": [ASK, GOOD], **SIDES}, DPO, "'messages' ends in an answer"),
        ({"prompt": "Sky?", "chosen": "No", "rejected": "No"}, DPO, "sides are equal"),
        ({"prompt": "Sky?", **SIDES}, DPO | {"text_template": "{prompt}"}, "--text-template"),
        ({"prompt": "Sky?", **SIDES}, DPO | {"beta": 0}, "--beta"),
        ({"prompt": "Sky?", **SIDES}, DPO | {"data": None}, "--data"),
        (
            {"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]},
            DPO | {"response_template": "{chosen}"},
            "--response-template takes only text",
        ),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, {}, "add --objective dpo"),
    ],
)
def test_what_is_no_pair_is_refused(train, tmp_path, row, flags, named):
    train(status=2, **{"data": tiny.write_rows(tmp_path / "a.jsonl", [row])} | flags)
    assert named in train.last.err.rpartition("minilora: ")[2]


def trl_logs(model, wrapped, pairs, steps):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(model)
    # With this, TRL makes the tokens itself, and also ends an answer at the end token.
    tokenizer.chat_template = tiny.TEMPLATES["mistral"]
    rows = [
        {"prompt": [turn("user", row["prompt"])]}
        | {side: [turn("assistant", row[side])] for side in SIDES}
        for row in map(json.loads, pairs.read_text().splitlines())
    ]
    settings = {"per_device_train_batch_size": 4, "max_steps": steps, "learning_rate": 0.003}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    settings |= {"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no"}
    config = DPOConfig("trl", beta=0.3, report_to="none", **settings)
    data = Dataset.from_list(rows)
    trainer = DPOTrainer(wrapped, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:steps]


def test_the_losses_follow_trl_from_an_adapter(train, model, pairs, tmp_path):
    base = model("llama", "bytes")
    wrapped = tiny.peft_adapter(tmp_path / "start", base)
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATES["mistral"])
    flags = {"steps": 8, "lr": 0.003, "warmup": 0, "schedule": "constant", "no_shuffle": True}
    flags |= {"chat_template": "chat.jinja", "micro_tokens": 150}
    run = train(model=None, adapter=tmp_path / "start", data=pairs, **DPO, **flags)
    names = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}
    for ours, theirs in zip(tiny.metrics(run), trl_logs(base, wrapped, pairs, 8), strict=True):
        for name, their_name in names.items():
            assert ours[name] == pytest.approx(float(theirs[their_name]), rel=2e-3, abs=1e-4)
        assert ours["reward_accuracy"] == float(theirs["rewards/accuracies"])
    assert tiny.losses(run)[0] == pytest.approx(math.log(2)) and tiny.losses(run)[-1] < 0.3


def test_a_pair_is_one_pass_with_its_prompt_once(train, pairs, monkeypatch):
    from minilora.training import dpo

    real, batches = dpo.token_losses, []
    monkeypatch.setattr(dpo, "token_losses", lambda m, b: batches.append(b) or real(m, b))
    split = train(data=pairs, micro_tokens=1, steps=2, batch_size=3, **DPO)
    assert len(batches) == 2 * 2 * 3  # the reference and the policy, for each pair
    for batch in batches:
        assert len(batch.ids) <= len(batch.rows.paths[0]) + batch.counts[1]
    whole = train(data=pairs, steps=2, batch_size=3, **DPO)
    assert tiny.losses(split) == pytest.approx(tiny.losses(whole), rel=1e-4)


STARTS = {
    "new": {},
    "nf4": {"quant": "nf4", "dropout": 0.2, "checkpointing": "on"},
    "more": {"unfreeze": "norm", "add_tokens": "no"},
    "whole": {"targets": "none", "unfreeze": "all"},
}


@pytest.mark.parametrize("start", tiny.first_quick(list(STARTS), 2))
def test_it_learns_and_evaluate_has_the_same_reference(train, cli, pairs, start):
    run = train(data=pairs, eval_fraction=0.25, lr=0.002, **DPO, **STARTS[start])
    first, last = tiny.metrics(run, "eval_loss")
    assert first["eval_loss"] == pytest.approx(math.log(2)) and first["eval_reward_margin"] == 0
    assert last["eval_reward_accuracy"] == 1 and "100.0% after" in train.last.out
    assert "plugins" not in tomllib.loads((run / "run.toml").read_text())
    weights = {"model" if start == "whole" else "adapter": run}
    (result,) = cli("evaluate", json=True, **weights).json
    for name in ("loss", "reward_accuracy", "reward_margin"):
        assert result[name] == pytest.approx(last[f"eval_{name}"], rel=1e-3)


def test_the_reference_survives_a_resume_though_its_adapter_trains_on(train, cli, pairs, at_step):
    start = train(data=pairs, prompt_template="{prompt}", response_template="{chosen}")
    flags = {"adapter": start, "data": pairs, "eval_fraction": 0.25, "lr": 0.001, **DPO}
    whole = train(**flags)
    at_step(2, tiny.stop)
    broken = train(status=1, **flags)
    shutil.copy(whole / WEIGHTS, start / WEIGHTS)
    cli("train", output=broken, resume=True)
    tiny.assert_same_run(whole, broken)
    (result,) = cli("evaluate", adapter=broken, json=True).json
    assert result["loss"] == pytest.approx(tiny.losses(whole, "eval_loss")[-1], rel=1e-3)


def test_the_reference_copies_only_what_trains(model):

    from minilora.training.dpo import DPO

    loaded = minilora.load(model(), device="cpu", dtype="fp32")
    minilora.add_lora(loaded.model, rank=2)
    (objective := DPO(0.1)).start(loaded)
    trained = [param for param in loaded.model.parameters() if param.requires_grad]
    assert sum(map(torch.numel, objective.at_start.values())) == sum(map(torch.numel, trained))


def test_python_a_custom_layer_and_a_metric_on_the_chosen_side(model, pairs):
    seen = []

    def mine(responses, references):
        seen.extend(references)
        return 0

    options = {"data": pairs, "steps": 2, "eval_fraction": 0.25, "max_new_tokens": 2}
    result = minilora.train(model(), objective="dpo", layer=dora.DoRALinear, metric=mine, **options)
    assert result.history[1]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert len(seen) == 16 and all(text.startswith("ok") for text in seen)
