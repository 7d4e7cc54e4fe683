"""Stores what this checkout writes, for every later release to be held to.

    PYTHONPATH=.:tests python tests/stored/make.py tests/stored/v1

`v1` was made at commit 1e5d54e, on random models and model-written rows. Never make it again: a
new format gets a folder of its own.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file

import minilora
from minilora.cli import main
from minilora.training import loop

HOME = Path("/stored")  # runs record absolute paths, and the tests replace this one
USUAL = "--data rows.jsonl --device cpu --dtype fp32 --batch-size 4 --lr 0.01 --eval-fraction 0.2"
LORA = f"{USUAL} --steps 8 --eval-every 2 --rank 4 --alpha 12"
# 8-bit state needs 4,096 elements in a tensor, which is rank 128 times a width of 32.
NF4 = f"{USUAL} --steps 8 --eval-every 2 --rank 128 --alpha 48 --targets 1.self_attn.q_proj"
NF4 += " --quant nf4 --optimizer adamw8bit --add-tokens Item <new>"
FULL = f"{USUAL} --steps 4 --targets none --unfreeze norm --dtype bf16 --master-dtype bf16"


def command(line, status=0):
    assert main(line.split()) == status


def write_base(family):
    """Narrower than the other tests' models, and stored in bf16, to keep the repository small."""
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 128}
    if family == "opt":
        sizes["word_embed_proj_dim"] = 32
    weights = tiny.write_model(Path("models", family), family, **sizes) / "model.safetensors"
    halved = {name: tensor.bfloat16() for name, tensor in load_file(weights).items()}
    save_file(halved, weights, metadata={"format": "pt"})


def stop_after(last_step, line):
    real = loop.train_step

    def step(state, *rest):
        if state.step + 1 == last_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(state, *rest)

    loop.train_step = step
    command(line, status=1)
    loop.train_step = real


def curves(line):
    command(f"{line} --output scratch")
    found = {key: tiny.losses(Path("scratch"), key) for key in ("loss", "eval_loss")}
    shutil.rmtree("scratch")
    return found


def make():
    tiny.write_rows(Path("rows.jsonl"), tiny.some_rows(24))
    golden = {}
    for family in ("opt", "llama", "mistral", "falcon"):
        write_base(family)
        golden[family] = curves(f"train --model models/{family} {LORA}")
    golden["nf4"] = curves(f"train --model models/llama {NF4}")
    Path("golden.json").write_text(json.dumps(golden, indent=2) + "\n")

    command(f"train --model models/llama {LORA} --output finished")
    stop_after(5, f"train --model models/llama {NF4} --output stopped")
    command(f"train --model models/llama {FULL} --output full")
    command("merge --adapter finished --output merged --dtype bf16")
    minilora.load(adapter="finished", dtype="fp32", device="cpu").save("saved")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    torch.set_num_threads(1)
    HOME.mkdir()
    os.chdir(HOME)
    make()
    shutil.move(HOME, target)
