"""Every chat template that TRL ships trains a row rightly, or refuses it for a true cause.

The oracle is the row's own words, and transformers for the prompt.
"""

import importlib.util
import json
import re
from pathlib import Path

import chats
import pytest
import tiny
import transformers
from chats import TOOLS, assistant, call, chat, result, system, user

from minilora.cli import main
from minilora.core.batch import Example

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
QUICK = {"deepseek_r1_distill", "qwen3", "qwen3_5_nothink", "llama3_1", "gptoss", "gemma4", "glm5"}
NAMES = [
    pytest.param(path.stem, marks=[] if path.stem in QUICK else pytest.mark.slow)
    for path in sorted(FOLDER.glob("*.jinja"))
]
SPECIAL = re.compile(r"<[|｜][\w▁|]*?[|｜]>|<\|\w+>|<\w+\|>|<(?:end|start)_of_\w+>")
BLOCKS = [("<think>", "</think>"), ("<|channel>", "<channel|>"), ("[THINK]", "[/THINK]")]
CALLS = [call({"town": "SAY_cork"}), call({"town": "SAY_bray"}, id="call_2")]
# Words that start with SAY or WHY are to be trained, and those that start with ASK are not.
ROWS = {
    "plain": chat(user("ASK_1"), assistant("SAY_1"), user("ASK_2"), assistant("SAY_2")),
    "system": chat(system("ASK_0"), user("ASK_1"), assistant("SAY_1")),
    "marked": chat(user("ASK_1"), assistant("ASK_2", weight=0), user("ASK_3"), assistant("SAY_1")),
    "think tags": chat(user("ASK_1"), assistant("<think>\nWHY_1\n</think>\n\nSAY_1")),
    "reasoning": chat(
        *(user("ASK_1"), assistant("SAY_1", reasoning_content="WHY_1")),
        *(user("ASK_2"), assistant("SAY_2", reasoning_content="WHY_2")),
    ),
    "call": chat(
        *(user("ASK_1"), assistant(None, tool_calls=CALLS[:1])),
        *(result("ASK_2"), assistant("SAY_1")),
        tools=TOOLS,
    ),
    "reasoned call": chat(
        user("ASK_1"), assistant("", tool_calls=CALLS[:1], reasoning_content="WHY_1"), tools=TOOLS
    ),
    "two calls and text": chat(
        *(user("ASK_1"), assistant("SAY_1", tool_calls=CALLS)),
        *(result("ASK_2"), result("ASK_3", "call_2"), assistant("SAY_2")),
        tools=TOOLS,
    ),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture
def model_with(tmp_path):
    """A model with no weights, whose tokenizer has the template's special tokens."""

    def build(source):
        tiny.write_tokenizer(folder := tmp_path / "model", "bytes", chat_template=source)
        sizes = {"vocab_size": 999, "max_position_embeddings": 8192}
        (folder / "config.json").write_text(json.dumps(tiny.LLAMA | sizes))
        chats.add_tokens(folder, SPECIAL.findall(source))
        return folder

    return build


def attempt(capsys, folder, row, *flags):
    """The examples, which are None if the row is refused, and what was printed."""
    data = tiny.write_rows(folder / "row.jsonl", [row])
    words = ["preview", "--json", "--max-length", 8000, "--model", folder, "--data", data, *flags]
    status = main(words)
    out, err = capsys.readouterr()
    assert status in (0, 2)
    return None if status else [Example(**json.loads(line)) for line in out.splitlines()], err


def check_content(folder, row, examples):
    trained = "".join(chats.trained(folder, examples))
    whole = "".join(chats.decode(folder, example.ids) for example in examples)
    for word in re.findall(r"(?:SAY|WHY|ASK)_\w+", json.dumps(row)):
        assert trained.count(word) == (not word.startswith("ASK")), word
        assert word in whole
    assert '\\"town' not in trained and "{'town'" not in trained
    for example in examples:
        before = ""
        for is_trained, text in chats.stretches(folder, example):
            if is_trained:
                assert re.search(rf"({SPECIAL.pattern}|</s>)\Z", text)
                # At the answer itself, no block of reasoning is left open.
                turn = (before + text).rpartition("ASK_")[2].partition("SAY_")[0]
                for opener, closer in BLOCKS:
                    assert turn.rfind(opener) <= turn.rfind(closer)
                    assert turn.count(opener) <= 1 and turn.count(closer) <= 1
            before = text


@pytest.mark.parametrize("name", NAMES)
def test_no_row_is_trained_wrongly(model_with, capsys, record_property, name):
    folder = model_with(source := source_of(name))
    code = re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)
    for kind, row in ROWS.items():
        examples, said = attempt(capsys, folder, row)
        record_property(kind, "refused" if examples is None else "right")
        if examples is not None:
            check_content(folder, row, examples)
            continue
        assert "no place for" in said or "refuses these turns" in said
        if kind != "system":
            assert "tools" in row
            shows_tools = "it has tools" not in said
            has_text = kind in ("two calls and text", "reasoned call")
            # SmolLM3 only speaks of arguments, in its system text, and never reads a turn's calls.
            writes_calls = "tool_calls" in code and "arguments" in code
            assert not writes_calls or has_text or not shows_tools

    # The first prompt is what transformers would feed in.
    (first, *_), _ = attempt(capsys, folder, ROWS["plain"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = []
    for content in ("ASK_1", [{"type": "text", "text": "ASK_1"}]):
        prompts.append(
            tokenizer.apply_chat_template(
                [user(content)], add_generation_prompt=True, tokenize=False
            )
        )
        if "ASK_1" in prompts[-1]:
            break
    assert chats.stretches(folder, first)[0][1] == prompts[-1]


@pytest.mark.parametrize("name", NAMES)
def test_the_tools_format_trains_every_row_on_any_template(model_with, capsys, name):
    folder = model_with(source_of(name))
    for kind in ("system", "reasoning", "two calls and text"):
        examples, said = attempt(capsys, folder, ROWS[kind], "--chat-template", "tools")
        assert examples and "Warning" not in said, said
        check_content(folder, ROWS[kind], examples)


@pytest.mark.parametrize(
    ("name", "kind", "ending"),
    [
        (
            "deepseek_r1_distill",
            "think tags",
            "<think>\n[[WHY_1\n</think>\n\nSAY_1<｜end▁of▁sentence｜>]]",
        ),
        ("deepseek_r1_distill", "system", "<think>\n[[\n</think>\n\nSAY_1<｜end▁of▁sentence｜>]]"),
        (
            "deepseek_r1_distill_training",
            "reasoned call",
            "<think>\n[[WHY_1\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function"
            '<｜tool▁sep｜>forecast\n```json\n{"town": "SAY_cork"}\n```<｜tool▁call▁end｜></s>]]',
        ),
        ("qwen3_5_nothink", "think tags", "t\n<think>\n[[WHY_1\n</think>\n\nSAY_1<|im_end|>]]\n"),
        ("gemma4", "think tags", "model\n[[<|channel>thought\nWHY_1\n<channel|>SAY_1<turn|>]]"),
    ],
)
def test_the_exact_text(model_with, capsys, name, kind, ending):
    folder = model_with(source_of(name))
    (example,), _ = attempt(capsys, folder, {"messages": ROWS[kind]["messages"]})
    assert chats.shown(folder, example).rstrip().endswith(ending.rstrip())


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
def test_an_answer_may_mention_a_think_tag(model_with, capsys, name):
    folder = model_with(source_of(name))
    examples, _ = attempt(capsys, folder, chat(user("How?"), assistant("End with </think> then.")))
    assert "End with </think> then." in chats.trained(folder, examples)[0]


def test_think_tags_that_are_added_tokens_make_one_block_of_their_ids(model_with, capsys):
    folder = model_with(source_of("qwen3"))
    flags = ("--add-tokens", "<think>", "</think>")
    (example,), _ = attempt(capsys, folder, ROWS["think tags"], *flags)
    first = len(transformers.AutoTokenizer.from_pretrained(folder))
    assert [n for n in example.ids if n >= first] == [first, first + 1]
    assert "think" not in chats.decode(folder, [n for n in example.ids if n < first])
