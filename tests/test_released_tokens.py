"""A run of format version 1 keeps its tokens and its split, also where today's are otherwise.

`stored/v1_tokens.json` has what commit 1e5d54e wrote into each case's checkpoint: the fingerprints
that a resume compares. It was made by running this file with that commit on the path:

    git worktree add ../v1 1e5d54e
    PYTHONPATH=../v1:tests python tests/test_released_tokens.py
"""

import json
import os
import tempfile
from pathlib import Path

import chats
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
from chats import assistant, call, chat, result, user

from minilora.cli import main

STORED = tiny.ROOT / "tests/stored/v1_tokens.json"
THINKER = (
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|><think>' if add_generation_prompt else '' }}"
)
CALLER = "{{ tools | tojson }}" + tiny.TEMPLATES["chatml"].replace(
    "{{ m.content }}",
    "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls else '' }}",
)


def numbered(make):
    return [make(f"n{n}") for n in range(10)]


def lines(make):
    return "".join(json.dumps(row) + "\n" for row in numbered(make)).encode()


def parquet(make):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(numbered(make)), stream)
    return stream.getvalue().to_pybytes()


def calling(n):
    turns = [user(n), assistant(None, tool_calls=[call({"a": n})]), result("b"), assistant("c")]
    return chat(*turns, tools=[{"type": "function"}])


PAIRS = lines(lambda n: {"question": n, "answer": "<|YES|>"})
# The file's name and content, the chat template, and further flags.
CASES = {
    "first token": ("a.jsonl", PAIRS, None, {}),
    "arguments": ("a.jsonl", lines(calling), CALLER, {}),
    "think": (
        "a.jsonl",
        lines(lambda n: chat(user(n), assistant("<think>a</think>b"))),
        THINKER,
        {},
    ),
    "marks": (
        "a.jsonl",
        lines(
            lambda n: chat(
                user(n),
                assistant("a", train=False),
                user("b"),
                assistant("c", weight=0),
                label=False,
            )
        ),
        "chatml",
        {"train_on": "all"},
    ),
    "new columns": (
        "a.jsonl",
        lines(lambda n: {"system_prompt": "s", "question": n, "reasoning": "r", "response": "a"}),
        "chatml",
        {},
    ),
    "beside text": ("a.jsonl", lines(lambda n: {"text": n, "dialog": [user("a")]}), "chatml", {}),
    "greeting": (
        "a.jsonl",
        lines(lambda n: chat(assistant("Hi"), user(n), assistant("a"))),
        "chatml",
        {},
    ),
    "by turn": (
        "a.jsonl",
        lines(lambda n: chat(user(n), assistant("a"), user("b"), assistant("c" * 900))),
        "unstable",
        {"system": "S", "max_length": 40},
    ),
    "numbers": (
        "a.jsonl",
        lines(lambda n: {"question": n, "answer": {"a": 1.5}}).replace(b"1.5", b"1.50"),
        None,
        {"response_template": "{answer} {answer[a]}"},
    ),
    "code page": ("a.csv", "question,answer\nКакой день?,Среда.\n".encode("cp1251"), "chatml", {}),
    "header": ("a.csv", b"kind,type\na,image\nb,text\nc,audio\n", "chatml", {}),
    "turns in a cell": ("a.csv", f'prompt,answer\n"{[user("a")]}",b\n'.encode(), "chatml", {}),
    "binary": ("a.parquet", parquet(lambda n: {"question": n, "answer": b"a"}), "chatml", {}),
    "new special token": ("a.jsonl", PAIRS, "chatml", {"tokenizer": "extended"}),
}


def fingerprints(name, header):
    """Trains one step in the current folder, from a TOML file that starts with `header`."""
    file, content, template, flags = CASES[name]
    Path(file).write_bytes(content)
    tiny.write_tokenizer(Path("extended"))
    chats.add_tokens(Path("extended"), ["<|YES|>"])
    Path("t.jinja").write_text(tiny.TEMPLATES.get(template, template) or "")
    Path("a.toml").write_text(f'{header}\ndata = "{file}"')
    flags = flags | {"model": tiny.STORED / "models/llama", "steps": 1, "eval_fraction": 0.3}
    flags |= {"chat_template": template and "t.jinja", "output": "run", "overwrite": True}
    if main(tiny.arguments(["train", "a.toml", "--device", "cpu"], flags)):
        return None
    return torch.load("run/checkpoint/state.pt")["data"]


@pytest.mark.parametrize("name", CASES)
def test_version_1_keeps_its_tokens_and_a_new_run_does_not(name):
    stored = json.loads(STORED.read_text())[name]
    assert fingerprints(name, "format_version = 1") == stored
    assert main(["train", "--output", "run", "--resume"]) == 0
    assert fingerprints(name, "") != stored


def test_a_new_run_on_chats_does_not_take_an_old_adapters_lack_of_roles(preview):
    flags = {"model": tiny.STORED / "models/llama", "data": "a.jsonl", "steps": 1}
    tiny.write_rows(Path("a.jsonl"), [chat(user("a"), assistant("b"))])
    old = {"adapter": tiny.STORED / "finished", "output": "new"}
    assert main(tiny.arguments(["train"], flags | old)) == 0
    assert "### " in Path("new/format.jinja").read_text()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        STORED.write_text(json.dumps({name: fingerprints(name, "") for name in CASES}, indent=1))
