"""The docs' code runs, and their references are true."""

import json
import re

import pytest
import tiny

import minilora
from minilora.cli import COMMANDS
from minilora.data import dialects
from minilora.options.config import (
    ALL,
    OPTIONS,
    STORED_ONLY,
    flag,
    options_of,
    shown_default,
    words_of,
)
from minilora.run.processes import CARDS
from minilora.system.hub import ALIASES

PAGES = [*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")]


def page(name):
    return (tiny.ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def option_rows():
    for name, entry in OPTIONS.items():
        if name in STORED_ONLY:
            continue
        shown = f"`{shown_default(name)}`" if shown_default(name) else ""
        words = "; ".join(filter(None, [entry.metadata["help"], ", ".join(words_of(name))]))
        commands = entry.metadata["commands"]
        used = "all" if commands == ALL.split() else ", ".join(commands)
        yield f"| `{flag(name)}` | {words} | {shown} | {used} |"


def test_the_options_page_is_the_declarations():
    found = [line for line in page("docs/options.md").splitlines() if line.startswith("| `--")]
    assert found == list(option_rows())


def test_every_alias_and_card_is_listed():
    for alias in ALIASES:
        assert f"`{re.sub('-(instruct|base)$', '', alias)}`" in page("docs/models.md")
    assert all(f"`{name}`" in page("docs/runs.md") for name in CARDS)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_paths_lead_somewhere(path):
    text = path.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (linked := path.parent / target if target else path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for name in re.findall(r"\b(?:configs|scripts|examples|tests|minilora)/[\w/.-]+\.\w+", text):
        assert "NAME" in name or (tiny.ROOT / name).exists()


def test_the_docs_name_real_code():
    references = re.findall(r"`([\w/]+\.py):(\w+)`", "".join(map(page, PAGES)))
    assert len(references) > 15
    for file, name in references:
        assert re.search(rf"(def|class) {name}\b", page(f"minilora/{file}")), (file, name)


def test_the_map_has_every_part_and_the_trainer_has_its_true_length():
    text = page("docs/walkthrough.md")
    for path in tiny.ROOT.glob("minilora/[!_]*"):
        assert f"`{path.name}{'/' * path.is_dir()}`" in text.partition("## The map")[2]
    parts = ("core/*.py", "models/*.py", "training/*.py", "errors.py")
    files = [file for part in parts for file in tiny.ROOT.glob(f"minilora/{part}")]
    lines = sum(len(page(file).splitlines()) for file in files)
    claimed = re.search(r"about ([\d,]+) lines", text)[1]
    assert lines == pytest.approx(int(claimed.replace(",", "")), rel=0.1)
    assert f"about {claimed} lines" in page("README.md")


def test_the_manual_stays_short():
    texts = [page(path) for path in tiny.ROOT.glob("docs/*.md")]
    assert len(texts) <= 15 and len(" ".join(texts).split()) <= 14_500


def test_each_command_in_the_docs_has_only_its_own_flags():
    script = "".join(block for path in PAGES for block in blocks(path, "sh")).replace("\\\n", "")
    commands = re.findall(rf"(?:minilora |scripts/)({'|'.join(COMMANDS)})\b(.*)", script)
    assert len(commands) > 15
    for command, rest in commands:
        assert set(re.findall(r"--[\w-]+", rest)) <= set(map(flag, options_of(command))), rest


def test_the_python_page_has_every_public_name():
    assert all(f"`{name}" in page("docs/python.md") for name in minilora.__all__)


def test_the_tutorials_script_makes_two_files_with_no_row_in_common(tmp_path):
    rows = [f"ticket {n},intent_{n % 12}" for n in range(900)]
    (tmp_path / "banking_data").mkdir()
    (tmp_path / "banking_data/train.csv").write_text("\n".join(["text,category", *rows]))
    (block,) = blocks("docs/tutorial.md", "python")
    exec(block, {})
    tickets, check = (page(tmp_path / name).splitlines() for name in ("tickets.csv", "check.csv"))
    assert (len(tickets), len(check)) == (401, 101)
    assert set(tickets) & set(check) == {"text,category"}


def test_the_readmes_layer_trains(model, tmp_path):
    (block,) = blocks("README.md", "python")
    exec(block.replace('"smollm2-135m"', f"{str(model())!r}, steps=6, max_rows=40"), {})
    (run,) = tmp_path.glob("runs/*")
    first, *_, last = tiny.losses(run, "eval_loss")
    assert last < first and "TanhLoRA" in (run / "run.toml").read_text()


def test_the_reward_on_its_page_trains(tmp_path):
    rows = [{"prompt": f"Say {letter}.", "Noun": letter} for letter in "abcd"]
    tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    (block,) = blocks("docs/rewards.md", "python")
    sizes = f"{str(tiny.write_terse_model(tmp_path / 'terse'))!r}, max_new_tokens=20"
    exec(block.replace('"smollm2-135m-instruct"', sizes), {})
    (run,) = tmp_path.glob("runs/*")
    assert 0 < max(tiny.losses(run, "reward")) < 1


def test_each_example_of_a_row_is_read(preview):
    shapes, pair = blocks("docs/data.md", "json")
    for line in shapes.splitlines():
        assert len(preview([json.loads(line)])) == 1
    assert len(preview([json.loads(pair)], objective="dpo")) == 2


@pytest.mark.parametrize(
    "row",
    [
        '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]',
        '{"prompt": [{"role": "user", "content": "Q"}],'
        ' "completion": [{"role": "assistant", "content": "A"}]}',
        '{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}',
        '{"system": "", "history": [], "instruction": "Q", "input": "", "output": "A"}',
        '{"instruction": "Q", "context": "", "response": "A"}',
        '{"system_prompt": "", "question": "Q", "response": "A"}',
        '{"contents": [{"role": "user", "parts": [{"text": "Q"}]},'
        ' {"role": "model", "parts": [{"text": "A"}]}]}',
        '{"system": [], "messages": [{"role": "user", "content": [{"text": "Q"}]},'
        ' {"role": "assistant", "content": [{"text": "A"}]}]}',
        '{"conversation": [{"human": "Q", "assistant": "A"}]}',
        '{"conversation": [["Q", "A"]]}',
    ],
)
def test_each_dialect_that_the_docs_name_is_the_same_chat(preview, row):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    (expected,) = preview([{"messages": turns}])
    assert preview([json.loads(row)]) == [expected]


def test_every_name_of_a_column_is_listed():
    text = page("docs/data.md").lower()
    tables = ("CHATS", "OTHER_CHATS", "PROMPTS", "EXTRAS", "ANSWERS", "SYSTEMS", "TOOLS")
    for table in (*tables, "REASONING", "MARKS", "LABELS", "SPLITS"):
        assert all(f"`{name}`" in text for name in getattr(dialects, table)), table


def test_your_own_loop_and_then_peft_and_transformers(model, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or PEFT looks for runs/demo on the Hub
    (loop,) = blocks("docs/python.md", "python")
    exec(loop.replace('"smollm2-135m"', repr(str(model()))).replace("runs/mine", "runs/demo"), {})
    cli("merge", adapter="runs/demo", output="runs/merged")
    assert (
        tiny.logits(tiny.theirs("runs/merged"), [5])
        .ne(tiny.logits(tiny.theirs(model()), [5]))
        .any()
    )
    for block in blocks("docs/adapters.md", "python"):
        exec(block, names := {})
        tiny.assert_same_logits(names["model"], tiny.ours(adapter="runs/demo"))
