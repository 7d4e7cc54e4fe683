"""The direction of imports, and that the trainer needs nothing from above it."""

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
    {"run"},
    {"options"},
    {"files"},
    {"data"},
    {"chat"},
    {"system"},
    {"fast"},
    {"training"},
    {"models"},
    {"core"},
    {"errors"},
]
TRAINER = ("core.", "models.", "training.", "errors")
ORACLES = {"transformers", "peft", "trl", "accelerate", "datasets"}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def nodes_that_run(node):
    """All of a tree, but for what stands under `if TYPE_CHECKING`."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports(module, walk=nodes_that_run):
    """The full name of all that a module imports, anywhere in it."""
    for node in walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"minilora.{module}".split(".")[: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*package, node.module, alias.name]))


def own_imports(module, walk=nodes_that_run):
    found = set()
    for name in imports(module, walk):
        if name.startswith("minilora."):
            name = name.removeprefix("minilora.")
            # It names a module, a folder, or something inside one of those.
            outer = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", outer, f"{outer}.__init__", "__init__")
            found.add(next(filter(FILES.__contains__, candidates)))
    return found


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


@pytest.mark.parametrize("module", [name for name in FILES if name.startswith(TRAINER)])
def test_the_trainer_imports_only_itself_never_prints_and_never_names_fast_code(module):
    allowed = sys.stdlib_module_names | {"torch", "bitsandbytes", "safetensors", "minilora"}
    assert {name.split(".")[0] for name in imports(module, ast.walk)} <= allowed
    assert all(other.startswith(TRAINER) for other in own_imports(module, ast.walk))
    source = FILES[module].read_text(encoding="utf-8")
    assert not re.search(r"(from|import) minilora", source), "a copy may get another name"
    assert not re.search(r"\bprint\(|\bfast/|\bfast\.\w|swap_in|[Tt]iled|[Ww]oven", source)


ELSEWHERE = """
import sys, torch
from torch import nn
from theirs.core import adapt, attention, batch, cache, device, kernels, loss, peft, quant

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
