"""Whatever a reader is given, a command succeeds, or prints one message and exits with 2."""

import copy
import json
import random
import shutil

import pytest
import tiny
from chats import TOOLS, assistant, call, chat, result, system, user

from minilora.cli import main
from minilora.data import dialects
from minilora.options.config import options_of
from minilora.options.toml_file import toml_value

SEEDS = tiny.first_quick(list(range(8)))
VALUES = [
    *(None, True, False, 0, -1, 1, 3, 0.5, 1e-12, 1e30, 10**30, float("nan"), float("inf")),
    *("", " ", "a", "0", "1e-5", "text", "user", "tool", "[", "{}", "[{}]", "(", "\0", "\ud83d"),
    *("~nobody/a", "</think>", "</s>", [], [[]], [1], ["a"], [None], [{}], {}, {"a": 1}, {"": []}),
]
CALLING = [system("S"), user("a"), assistant("<think>b</think>", tool_calls=[call({"town": 1.5})])]
PARTS = [{"text": "b"}, {"toolUse": {"name": "f", "input": {"a": [1]}}}]
RESULTS = [{"type": "tool_result", "content": [{"json": {"a": 1}}]}]
ROWS = [
    chat(*CALLING, result("c"), assistant("d", weight=1), tools=TOOLS),
    chat(user([{"text": "a"}]), assistant(PARTS), user(RESULTS), system=[{"text": "S"}]),
    {
        "conversations": [
            {"from": "human", "value": "a"},
            {"from": "function_call", "value": PARTS[1]},
        ]
    },
    {
        "contents": [{"parts": [{"text": "a"}]}],
        "tools": [{"functionDeclarations": [{"name": "f"}]}],
    },
    {"instruction": "a", "input": "b", "output": {"c": 1}, "history": [["d", "e"]], "label": True},
    {"prompt": [user("a")], "completion": [assistant("b")], "reasoning": "c"},
    {"conversation": [{"human": "a", "assistant": "b"}]},
    {"train": [{"text": "a", "label": {"b": [1]}}], "test": [{"text": "b"}]},
    {"columns": ["text"], "data": [["a"]]},
]
ROW_KEYS = [name for table in vars(dialects).values() if isinstance(table, tuple) for name in table]


def mutated(rng, value, keys=()):
    """A copy in which one part is replaced, deleted or renamed, or one is added."""
    root = [copy.deepcopy(value)]
    places = []
    waiting = [root]
    while waiting:
        container = waiting.pop()
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                waiting.append(container[key])
    container, key = rng.choice(places)
    choice = rng.random()
    if choice < 0.3 and keys and isinstance(container, dict):
        container[rng.choice(keys)] = container.pop(key) if choice < 0.1 else rng.choice(VALUES)
    elif choice < 0.4 and container is not root:
        del container[key]
    else:
        container[key] = rng.choice(VALUES)
    return root[0]


def damaged(rng, text):
    data = bytearray(text.encode(errors="replace"))
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data) + 1)
        data[place : place + rng.randint(0, 3)] = rng.choices(
            b'",;\t\n\r[]{}\\=\0\xff', k=rng.randint(0, 2)
        )
    return bytes(data)


@pytest.fixture
def survives(capsys):
    def run(given, *words):
        try:
            status = main(words)
        except Exception as error:
            raise AssertionError(f"{words[0]} on {given!r}") from error
        err = capsys.readouterr().err
        assert (status, err.count("minilora: ")) in ((0, 0), (2, 1)), (given, err)

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_rows(model, survives, tmp_path, seed):
    rng = random.Random(seed)
    as_prompts = ["preview", "--model", model(), "--objective", "grpo"]
    for number in range(150 if seed == 0 else 600):
        row = rng.choice(ROWS)
        rows = [row] * rng.randint(0, 1) + [mutated(rng, row, ROW_KEYS)]
        name = rng.choice(["a.jsonl"] * 3 + ["a.csv"])
        text = "\n".join(map(json.dumps, rows))
        if name == "a.csv" and isinstance(rows[-1], dict):
            spell = rng.choice([json.dumps, repr])
            cells = ['"' + spell(cell).replace('"', '""') + '"' for cell in rows[-1].values()]
            text = ",".join(rows[-1]) + "\n" + ",".join(cells)
        content = damaged(rng, text) if rng.random() < 0.2 else text.encode()
        (tmp_path / name).write_bytes(content)
        flags = rng.choice([[], ["--chat-template", "tools"], ["--text-template", "{messages[0]}"]])
        command = rng.choice([["preview"]] * 9 + [["generate", "--max-new-tokens", 1]])
        survives(content, *command, "--model", model(), "--data", name, *flags)
        if number % 2:
            survives(content, *as_prompts, "--data", name, *flags)


@pytest.mark.parametrize("seed", SEEDS)
def test_toml(model, data, survives, tmp_path, seed):
    rng = random.Random(seed)
    names = [*options_of("train"), "format_version", "plugins", "plugins.layer"]
    for _ in range(40 if seed == 0 else 300):
        settings = {"model": str(model()), "data": str(data), rng.choice(names): rng.choice(VALUES)}
        text = "".join(f"{name} = {toml_value(value)}\n" for name, value in settings.items())
        text = text.replace("NaN", "nan").replace("Infinity", "inf").replace('": ', '" = ')
        content = damaged(rng, text) if rng.random() < 0.2 else text.encode(errors="replace")
        (tmp_path / "a.toml").write_bytes(content)
        survives(content, "train", "a.toml", "--dry-run")


def fuzz_file(rng, path, keys, count, run):
    original = path.read_text(encoding="utf-8")
    for _ in range(count):
        text = json.dumps(mutated(rng, json.loads(original), keys))
        content = damaged(rng, text) if rng.random() < 0.1 else text.encode()
        path.write_bytes(content)
        run(content)
    path.write_text(original, encoding="utf-8")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("variant", ["llama-3", "mistral", "opt", "falcon-40b"])
def test_a_models_configs(model, survives, tmp_path, variant, seed):
    folder = shutil.copytree(model(variant), tmp_path / "model")
    words = ["generate", "--model", folder, "--prompt", "a b c", "--max-new-tokens", 2]
    keys = ["quantization_config", "rope_scaling", "rope_theta", "head_dim", "sliding_window"]
    keys += ["chat_template", "added_tokens_decoder", "eos_token_id"]
    counts = {"config.json": 20, "tokenizer_config.json": 3, "generation_config.json": 2}
    for name, count in counts.items():
        rng = random.Random(f"{variant} {name} {seed}")
        fuzz_file(
            rng, folder / name, keys, count * (4 if seed else 1), lambda c: survives(c, *words)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_an_adapters_configs(train, survives, tmp_path, seed):
    data = tiny.write_rows(tmp_path / "a.jsonl", ROWS[:1])
    run = train(data=data, chat_template="tools", add_tokens="<new>", steps=1)
    words = ["generate", "--adapter", run, "--prompt", "a", "--max-new-tokens", 1]
    keys = ["rank_pattern", "alpha_pattern", "modules_to_save", "layers_to_transform", "use_rslora"]
    keys += ["exclude_modules", "init_lora_weights", "plugins", "start_subtracted", "max_length"]
    for name in ("adapter_config.json", "minilora.json"):
        rng = random.Random(f"{name} {seed}")
        fuzz_file(rng, run / name, keys, 150 if seed else 25, lambda c: survives(c, *words))
