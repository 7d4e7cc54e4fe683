"""core/, models/, training/ and errors.py, copied out, with nothing else of minilora in reach."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

SCRIPT = tiny.ROOT / "examples/small_trainer.py"
SAME_LOOP = {"chat_template": "none", "no_shuffle": True, "schedule": "constant", "warmup": 0}
ROWS = [
    {"prompt": "Is it so?", "completion": " yes"},
    {"prompt": "A smile:", "completion": ") fuses with the colon"},
    {"prompt": "Two lines\n", "completion": "\nand a café ☕\n"},
    {"prompt": "What is <s> in HTML?", "completion": " <s>struck</s> text"},
    *tiny.some_rows(6),
]


def copy_trainer(package):
    for folder in ("core", "models", "training"):
        shutil.copytree(tiny.ROOT / "minilora" / folder, package / folder)
    shutil.copy(tiny.ROOT / "minilora/errors.py", package)
    (package / "__init__.py").touch()


def run_python(*words):
    """What a child prints. The script's own folder comes first on its path, and it has no GPU."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def with_opts_tokenizer_files(folder):
    """facebook/opt-125m has vocab.json and merges.txt, and starts each text with its EOS."""
    bpe = tiny.tokenizer_spec("bytes")["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    merges = "".join(f"{a} {b}\n" for a, b in bpe["merges"])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
    end = {"__type": "AddedToken", "content": "</s>"}
    settings = {"add_bos_token": True, "bos_token": end, "eos_token": end, "unk_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tiny.edit_json(folder / "config.json", bos_token_id=tiny.EOS)


CASES = [
    ("opt", "vocab.json", "int8", "fp16"),
    ("llama", "pieces", "none", "fp32"),
    ("llama", "pieces", "nf4", "fp32"),
    ("llama", "legacy", "int8", "fp32"),
    ("opt", "bytes", "none", "fp32"),
    ("mistral", "pieces", "fp4", "fp32"),
    ("falcon", "bytes", "w8a8", "fp32"),
    ("falcon-rw", "bytes", "none", "fp16"),
    ("qwen2-window", "bytes", "nf4", "bf16"),
    ("qwen3", "bytes", "none", "fp32"),
]


@pytest.mark.parametrize("case", tiny.first_quick(CASES), ids="-".join)
def test_the_small_trainer_has_the_real_ones_losses_and_peft_loads_its_adapter(
    copy, train, tmp_path, case
):
    variant, tokenizer, quant, dtype = case
    base = copy(variant, tokenizer.replace("vocab.json", "bytes"))
    if tokenizer == "vocab.json":
        with_opts_tokenizer_files(base)
    copy_trainer(tmp_path / "alone/minilora")
    script = shutil.copy(SCRIPT, tmp_path / "alone")
    flags = {"model": base, "data": tiny.write_rows(tmp_path / "ten.jsonl", ROWS), "steps": 5}
    flags |= {"batch_size": 4, "lr": 0.003, "quant": quant, "dtype": dtype}

    printed = run_python(*tiny.arguments([script], flags | {"output": "small"}))
    run = train(rank=None, alpha=None, **flags | SAME_LOOP)
    rounding = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 0.01}["bf16" if quant == "w8a8" else dtype]
    expected = [pytest.approx(loss, rel=rounding) for loss in tiny.losses(run)]
    records = [json.loads(line) for line in printed.splitlines()]
    assert records == [{"step": step, "loss": loss} for step, loss in enumerate(expected, 1)]
    assert bool(tiny.losses(run, "loss_scale")) == (dtype == "fp16")

    in_peft = tiny.theirs(base, "small")
    tiny.assert_same_logits(tiny.ours(adapter="small"), in_peft)
    ids = tiny.random_ids(40)
    small, real, before = (
        tiny.logits(one, ids) for one in (in_peft, tiny.theirs(base, run), tiny.theirs(base))
    )
    assert (small - real).norm() < 0.2 * (real - before).norm()


GENERATE = """
import json, sys
from pathlib import Path
from theirs.models.generate import Sampling, new_tokens
from theirs.models.load import skeleton
from theirs.models.stream import load_weights
from theirs.training import dpo, loop, optimizer, plot

folder = Path(sys.argv[1])
model = skeleton(json.loads((folder / "config.json").read_text()))
load_weights(model, folder, "cpu")
prompts = json.loads(sys.argv[2])
answers = [[] for _ in prompts]
for row, token in new_tokens(model, prompts, Sampling(12), stops=[], vocab=model.vocab):
    answers[row].append(token)
print(json.dumps(answers))
assert not {"minilora", "tokenizers", "huggingface_hub", "jinja2"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mistral", "opt", "falcon-rw", "qwen3", "qwen3.5"])
def test_under_another_name_the_copy_generates_as_transformers_does(model, tmp_path, variant):
    copy_trainer(tmp_path / "theirs")
    prompts = [[9, 8, 7, *tiny.random_ids(length, seed=length)] for length in (11, 2, 5)]
    answers = json.loads(run_python("-c", GENERATE, model(variant), json.dumps(prompts)))
    reference = tiny.theirs(model(variant))
    for prompt, answer in zip(prompts, answers, strict=True):
        likeliest = tiny.logits(reference, prompt + answer).argmax(dim=-1)
        assert len(answer) == 12
        assert torch.equal(likeliest[len(prompt) - 1 : -1], torch.tensor(answer))


def test_the_small_trainer_is_short():
    lines = SCRIPT.read_text(encoding="utf-8").splitlines()
    assert len(lines) <= 120 and not any(";" in line or len(line) > 100 for line in lines)
