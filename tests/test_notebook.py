"""The Colab notebook's own cells, on a CPU with a tiny model."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny

NOTEBOOK = json.loads((tiny.ROOT / "examples/colab.ipynb").read_text(encoding="utf-8"))
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


def run_cells(cells, pip, **form):
    """`form` fills the fields that Colab shows. `pip` gets the words of each %pip line."""
    names = {"pip": lambda line: pip(shlex.split(line))}
    for cell in cells:
        for name, value in form.items():
            cell = re.sub(rf"(?m)^{name} = .*# @param.*", f"{name} = {value!r}", cell)
        exec(re.sub(r"(?m)^%pip (.*)", r"pip(f'\1')", cell), names)


@pytest.mark.slow
def test_it_trains_qlora_and_shows_the_result(model, monkeypatch, capsys):
    shown, installed = [], []
    display = SimpleNamespace(SVG=lambda filename: shown.append(Path(filename).read_text()))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    run_cells(CELLS, installed.append, REPOSITORY="file:///x", MODEL=str(model()), EPOCHS=0.2)
    assert installed == [["install", "git+file:///x"]]
    assert "<svg" in shown[0] and "exact" in shown[0]
    before, after = tiny.losses(Path("runs/qlora"), "eval_loss")
    out, err = capsys.readouterr()
    assert after < before and "kitchen ->" in out
    assert len(re.findall(r"(?m)^quant +nf4 ", err)) == 2


def test_it_asks_for_the_url():
    with pytest.raises(AssertionError, match="Set REPOSITORY"):
        run_cells(CELLS[:1], pip=None)


@pytest.mark.slow
def test_its_first_cell_installs_from_git(tmp_path):
    def pip(words):
        subprocess.check_call(
            [sys.executable, "-m", "pip", *words, "--no-deps", "--target", "site"]
        )

    run_cells(CELLS[:1], pip, REPOSITORY=tiny.ROOT.as_uri())
    assert (tmp_path / "site/minilora/data/sample.jsonl").is_file()
