"""The direction of imports, and that core/ stands on its own."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys

import pytest
import tiny

PACKAGE = tiny.ROOT / "minilora"
# A part imports only from the lines below its own.
LEVELS = [
    {"__init__", "__main__"},
    {"cli", "api"},
    {"commands"},
    {"training"},
    {"loading"},
    {"options"},
    {"formats"},
    {"models", "data"},
    {"system"},
    {"core"},
    {"errors"},
]
SEE_THE_CONFIG = ("cli", "api", "commands.", "options.", "loading.", "training.setup.")
ORACLES = {"transformers", "peft", "trl", "accelerate", "datasets"}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports(module):
    """The full name of all that a module imports, anywhere in it."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"minilora.{module}".split(".")[: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*package, node.module, alias.name]))


def own_imports(module):
    names = [name.removeprefix("minilora.") for name in imports(module) if "minilora." in name]
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def level(module):
    (number,) = [n for n, parts in enumerate(LEVELS) if module.split(".")[0] in parts]
    return number


def test_imports_run_one_way_and_make_no_cycle():
    graph = {module: own_imports(module) for module in FILES}
    for module, imported in graph.items():
        for other in imported:
            same_part = other.split(".")[0] == module.split(".")[0]
            assert same_part or level(other) > level(module), f"{module} imports {other}"
        assert not ORACLES & {name.split(".")[0] for name in imports(module)}, module
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_options_stay_at_the_top():
    for module, path in FILES.items():
        if not module.startswith(SEE_THE_CONFIG):
            assert not any(name.startswith("options") for name in own_imports(module)), module
            assert not re.search(r"description\.config\b", path.read_text("utf-8")), module
        if module.startswith("training.") and not module.startswith("training.setup."):
            assert not any("setup" in name for name in own_imports(module)), module


@pytest.mark.parametrize("module", [name for name in FILES if name.startswith("core.")])
def test_the_core_never_prints_opens_a_file_or_names_a_flag(module):
    allowed = sys.stdlib_module_names - {"os", "sys", "io", "pathlib"}
    allowed |= {"torch", "bitsandbytes", "minilora"}
    assert {name.split(".")[0] for name in imports(module)} <= allowed
    source = FILES[module].read_text(encoding="utf-8")
    assert not re.search(r"\b(print|open)\(|--[a-z]|from minilora", source)


ELSEWHERE = """
import sys, torch
from torch import nn
from theirs.core import adapt, attention, batch, cache, loss, quant

model = nn.Sequential(nn.Linear(7, 9), nn.ReLU(), nn.Linear(9, 5))
x, y = torch.randn(2, 3, 7), torch.randn(2, 3, 5)
before = model(x)
adapt.add_lora(model, rank=4, alpha=12)
assert list(adapt.trainable(model)) == ["0.lora_A", "0.lora_B", "2.lora_A", "2.lora_B"]
(model(x) - y).square().sum().backward()
for param in adapt.trainable(model).values():
    param.data -= 1e-3 * param.grad
assert (model(x) - y).norm() < (before - y).norm()
with adapt.lora_disabled(model):
    assert torch.equal(model(x), before)
assert "minilora" not in sys.modules and "bitsandbytes" not in sys.modules
"""


def test_the_core_works_in_another_package(tmp_path):
    shutil.copytree(PACKAGE / "core", tmp_path / "theirs/core")
    shutil.copy(PACKAGE / "errors.py", tmp_path / "theirs")
    result = subprocess.run([sys.executable, "-c", ELSEWHERE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
