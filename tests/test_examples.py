"""Each example runs on the real trainer, and is held to an answer that does not come from us."""

import ast
import runpy
import shlex
import sys

import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file

import minilora
from examples import plain_trainer

PLUGIN_EXAMPLES = ["dora", "pissa", "lora_plus", "distill", "dpo", "gemma3"]
PLAIN = {"steps": 6, "batch_size": 4, "no_shuffle": True, "warmup": 0, "clip": 0, "lr": 0.003}
PLAIN |= {"eval_fraction": 0, "device": "cpu", "dtype": "fp32", "output": "run"}


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs examples/NAME.py as `python` would, in this process. Returns what it printed."""

    def run(name, *words, status=0, **flags):
        path = str(tiny.ROOT / f"examples/{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *tiny.arguments(words, flags)])
        with pytest.raises(SystemExit) as end:
            runpy.run_path(path, run_name="__main__")
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return printed

    return run


def reference_losses(model, examples, loss=tiny.their_loss, optimizer=None, size=4):
    """A plain loop with the settings of PLAIN."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(params, PLAIN["lr"], weight_decay=0)
    schedule = tiny.transformers.get_cosine_schedule_with_warmup(optimizer, 0, PLAIN["steps"])
    losses = []
    for step in range(PLAIN["steps"]):
        value = loss(model, examples[step * size :][:size])
        value.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize("name", PLUGIN_EXAMPLES)
def test_an_example_is_short_and_uses_only_public_names(name):
    source = (tiny.ROOT / f"examples/{name}.py").read_text()
    lines = source.splitlines()
    assert len(lines) <= (80 if name == "gemma3" else 60) and "minilora.main(" in lines[-1]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minilora"):
            assert node.module in ("minilora.models.llama", "minilora.models.local")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr.endswith("__")


def test_the_plain_trainer_has_the_real_ones_losses(model, train, tmp_path):
    rows = [{"prompt": row["prompt"], "response": row["completion"]} for row in tiny.some_rows(40)]
    flags = {"rank": 16, "alpha": 32, "targets": ["q_proj", "v_proj"], "lr": 1e-3, "warmup": 0}
    data = tiny.write_rows(tmp_path / "40.jsonl", rows)
    run = train(model=model(), data=data, steps=10, no_shuffle=True, **flags)
    assert plain_trainer.train(model(), rows, 10) == pytest.approx(tiny.losses(run), abs=1e-4)


def test_dora_trains_as_pefts_and_peft_loads_it(script, model, preview, data, tmp_path):
    base = model("llama-tied-bias")
    script("dora", "train", model=base, data=data, rank=4, alpha=12, **PLAIN | {"lr": 0})
    started = (tmp_path / "run").rename("started")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", use_dora=True)
    reference = peft.get_peft_model(tiny.theirs(base), config)
    only_a = load_file(started / "adapter_model.safetensors")  # PEFT starts m and B by itself.
    for name, param in reference.named_parameters():
        if "lora_A" in name:
            param.data.copy_(only_a[name.replace(".default", "")])

    script("dora", "train", model=base, data=data, rank=4, alpha=12, **PLAIN)
    assert tiny.losses(tmp_path / "run") == reference_losses(reference, preview(data))
    tiny.assert_same_logits(tiny.theirs(base, "run"), reference, tolerance=2e-3)
    tiny.assert_same_logits(tiny.ours(adapter="run"), tiny.theirs(base, "run"))
    script("dora", "merge", adapter="run", output="merged", device="cpu")
    tiny.assert_same_logits(tiny.theirs("merged"), tiny.theirs(base, "run"))


def test_pissa_trains_as_pefts_and_its_adapter_fits_the_original_base(
    script, model, preview, data, cli, tmp_path
):
    script("pissa", "train", model=model(), data=data, rank=4, alpha=12, **PLAIN)
    settings = {"target_modules": "all-linear", "init_lora_weights": "pissa"}
    reference = peft.get_peft_model(
        tiny.theirs(model()), peft.LoraConfig(r=4, lora_alpha=12, **settings)
    )
    assert tiny.losses(tmp_path / "run") == reference_losses(reference, preview(data))
    cli("merge", adapter="run", output="merged")
    for saved in (tiny.theirs(model(), "run"), tiny.ours(adapter="run"), tiny.theirs("merged")):
        tiny.assert_same_logits(saved, reference, tolerance=2e-3)
    said = script("pissa", "train", model=model(), data=data, rank=17, device="cpu", status=2)
    assert "at most 16" in said.err


def test_lora_plus_follows_pefts_optimiser(script, model, preview, data, tmp_path):
    reference = tiny.peft_adapter(tmp_path / "start", model())
    optimizer = create_loraplus_optimizer(
        reference, torch.optim.AdamW, lr=3e-4, loraplus_lr_ratio=16, loraplus_weight_decay=0
    )
    script("lora_plus", "train", adapter="start", data=data, **PLAIN | {"lr": 3e-4})
    expected = reference_losses(reference, preview(data), optimizer=optimizer)
    assert tiny.losses(tmp_path / "run") == expected


def test_distillation_is_the_divergence_of_full_logits(script, model, preview, data, tmp_path):
    larger = {"hidden_size": 96, "num_hidden_layers": 3, "vocab_size": 300}
    teacher_folder = tiny.write_model(tmp_path / "teacher", "mistral", **larger)
    teacher = tiny.theirs(teacher_folder)
    student = tiny.peft_adapter(tmp_path / "start", model())
    size = minilora.load(model(), device="cpu").tokenizer.size

    def divergence(student, examples):
        total = 0
        for ids, trained in examples:
            log_p = tiny.logits(teacher, ids)[:-1, :size].log_softmax(-1)
            log_q = student(torch.tensor([ids])).logits[0, :-1, :size].log_softmax(-1)
            losses = F.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)
            total += losses[torch.tensor(trained[1:])].sum()
        return total / sum(sum(trained) for _, trained in examples)

    flags = {"teacher": teacher_folder, "adapter": "start", "data": data, "micro_tokens": 50}
    said = script("distill", "train", **flags | PLAIN)
    assert tiny.losses(tmp_path / "run") == reference_losses(student, preview(data), divergence)
    assert len(tiny.losses(tmp_path / "run", "cross_entropy")) == PLAIN["steps"]
    _, _, *try_it = shlex.split(said.out.splitlines()[-1])
    assert try_it[:3] == ["generate", "--teacher", str(teacher_folder)]
    assert script("distill", *try_it, max_new_tokens=2).out
    said = script("distill", "train", teacher=model(), output="run", resume=True, status=2)
    assert "'Distill from teacher'" in said.err
    other_tokens = flags | PLAIN | {"teacher": model("llama", "bytes"), "output": "other"}
    assert "other tokens" in script("distill", "train", status=2, **other_tokens).err


def test_dpo_is_its_equation_even_in_the_smallest_passes(script, model, preview, tmp_path):
    pairs = tiny.some_pairs(24)
    sides = ("chosen", "rejected")
    examples = preview(
        [{"prompt": p["prompt"], "response": p[side]} for p in pairs for side in sides]
    )
    base = tiny.theirs(model())

    def dpo_loss(policy, examples):
        gains = []
        for example in examples:
            mean_gain = tiny.their_loss(base, [example]).item() - tiny.their_loss(policy, [example])
            gains.append(mean_gain * sum(example.trained))
        margins = torch.stack(gains[::2]) - torch.stack(gains[1::2])
        return F.softplus(-0.1 * margins).mean()

    policy = tiny.peft_adapter(tmp_path / "start", model())
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    script("dpo", "train", adapter="start", data=data, micro_tokens=1, **PLAIN)
    assert tiny.losses(tmp_path / "run") == reference_losses(policy, examples, dpo_loss, size=8)
    assert tiny.losses(tmp_path / "run", "reward_accuracy")[-1] == 1
