"""The docs' code runs, and their references are true."""

import json
import re

import pytest
import tiny

from minilora.cli import COMMANDS
from minilora.config import OPTIONS, flag, kinds
from minilora.device import CARDS
from minilora.hub import ALIASES

PAGES = [*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")]


def page(name):
    return (tiny.ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def option_rows():
    for name, entry in OPTIONS.items():
        default = " ".join(entry.default) if isinstance(entry.default, tuple) else entry.default
        shown = "" if default is None or default is False or default == "" else f"`{default}`"
        words = "; ".join(filter(None, [entry.metadata["help"], ", ".join(kinds(name)[1])]))
        commands = entry.metadata["commands"]
        used = "all" if len(commands) == len(COMMANDS) else ", ".join(commands)
        yield f"| `{flag(name)}` | {words} | {shown} | {used} |"


def test_the_options_page_is_the_declarations():
    found = [line for line in page("docs/options.md").splitlines() if line.startswith("| `--")]
    assert found == list(option_rows())


def test_every_alias_and_card_is_listed():
    for alias in ALIASES:
        assert f"`{alias.removesuffix('-instruct')}`" in page("docs/models.md")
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


def test_the_walkthrough_shows_the_real_trainer_and_names_real_code():
    assert blocks("docs/walkthrough.md", "python") == [page("examples/plain_trainer.py")]
    references = re.findall(r"`([\w/]+\.py):(\w+)`", page("docs/walkthrough.md"))
    assert len(references) > 20
    for file, name in references:
        assert re.search(rf"(def|class) {name}\b", page(f"minilora/{file}")), (file, name)


def test_the_map_has_every_file_and_imports_only_point_down_it():
    table = page("docs/walkthrough.md").partition("## The map")[2]
    order = re.findall(r"`(\w+)/?`", "".join(re.findall(r"^\|[^|]*\|([^|]*)\|", table, re.M)))
    for path in tiny.ROOT.glob("minilora/**/[!_]*.py"):
        own = path.relative_to(tiny.ROOT / "minilora").with_suffix("").parts[0]
        below = order[order.index(own) :]
        imported = re.findall(r"from minilora(?:\.| import )(\w+)", path.read_text("utf-8"))
        assert set(imported) <= set(below), path


def test_each_example_of_a_shape_is_read(preview):
    for block in blocks("docs/data.md", "json"):
        assert len(preview([json.loads(line) for line in block.splitlines()])) == 2


def test_the_readmes_loop_and_then_peft_and_transformers(model, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or PEFT looks for runs/demo on the Hub
    (loop,) = blocks("README.md", "python")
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
