"""What the tests of data share: turns as OpenAI writes them, and an example's trained text."""

import functools
import itertools
import json
import re

import tokenizers

from minilora.chat.encode import CHUNK

TOOL = {
    "name": "forecast",
    "description": "Tells the weather",
    "parameters": {
        "type": "object",
        "properties": {"town": {"type": "string", "description": "Where"}},
        "required": ["town"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, name="forecast", id="call_1"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def result(text, id="call_1"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def chat(*turns, **columns):
    return {"messages": list(turns), **columns}


@functools.lru_cache(maxsize=8)
def decoder(spec):
    return tokenizers.Tokenizer.from_str(spec)


def decode(folder, ids):
    """After an anchor, so that the text keeps a space at its start."""
    tokenizer = decoder((folder / "tokenizer.json").read_text(encoding="utf-8"))
    return tokenizer.decode([0, *ids], skip_special_tokens=False).removeprefix("<unk>")


def stretches(folder, example):
    """The example's text, as (is it trained, text) for each stretch."""
    runs = itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1])
    return [(is_trained, decode(folder, [n for n, _ in run])) for is_trained, run in runs]


def trained(folder, examples):
    return [text for e in examples for is_trained, text in stretches(folder, e) if is_trained]


def shown(folder, example):
    parts = stretches(folder, example)
    return "".join(f"[[{text}]]" if is_trained else text for is_trained, text in parts)


def add_tokens(folder, tokens, special=True):
    path = folder / "tokenizer.json"
    spec = json.loads(path.read_text(encoding="utf-8"))
    added = spec["added_tokens"]
    known = {token["content"] for token in added}
    first = max([*spec["model"]["vocab"].values(), *(token["id"] for token in added)]) + 1
    for number, text in enumerate(sorted(set(tokens) - known), first):
        added.append(added[0] | {"id": number, "content": text, "special": special})
    path.write_text(json.dumps(spec))


def smaller_chunks(size, longest_line):
    """The pattern that divides a long text, for short ones."""
    pattern = CHUNK.pattern.replace(str(2**18), str(size)).replace(str(2**20), str(longest_line))
    return re.compile(pattern.replace(str(2**20 - 1), str(longest_line - 1)), CHUNK.flags)
