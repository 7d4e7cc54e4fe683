"""Stores runs of format version 2, on the Llama of `v1` and on model-written rows.

    git worktree add ../v2 317a47d
    PYTHONPATH=../v2:tests:tests/stored python tests/stored/make_v2.py tests/stored/v2

Never make them again. No run names a rate, its epochs, a length or a held-out share, so they have
that version's defaults.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import tiny
import torch
from chats import assistant, chat, system, user
from make import HOME, command, curves, stop_after

USUAL = "train --model models/llama --device cpu --dtype fp32 --batch-size 8 --eval-every 2"
USUAL += " --rank 2 --targets q_proj"
ROWS = tiny.some_rows(60)
FILES = {
    # Some rows are cut, and one column is not used.
    "rows": [
        row | {"completion": "ok " * (70 if n % 7 == 0 else 2), "mood": "calm"}
        for n, row in enumerate(ROWS)
    ],
    "chats": [
        chat(system("S"), user("Hi"), assistant("Yes?"), user(row["prompt"]), assistant("ok"))
        for row in ROWS
    ],
    "pairs": tiny.some_pairs(60),
    # These two get other tokens today.
    "thoughts": [row | {"reasoning": "So."} for row in ROWS],
    "labels": [{"text": row["prompt"], "label": "ab"[n % 2]} for n, row in enumerate(ROWS)],
}


def make():
    shutil.copytree(tiny.STORED / "models/llama", "models/llama")
    golden = {}
    for name, rows in FILES.items():
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
        line = f"{USUAL} --data {name}.jsonl" + " --objective dpo --lr auto" * (name == "pairs")
        golden[name] = curves(line)
        stop_after(3, f"{line} --output {name}")
    command(f"{USUAL} --data rows.jsonl --output finished")
    Path("golden.json").write_text(json.dumps(golden, indent=2) + "\n")
    shutil.rmtree("models")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    torch.set_num_threads(1)
    HOME.mkdir()
    os.chdir(HOME)
    make()
    shutil.move(HOME, target)
