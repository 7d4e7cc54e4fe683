"""The device check passes on what is right, and fails on what is made wrong."""

import socket
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from torch.nn.attention import SDPBackend

from minilora.core import attention, cache
from minilora.core.device import Device, card
from minilora.fast import attention as tiled_attention
from minilora.fast import four_bit, layers
from minilora.run import checkpoint
from minilora.run.memory import BITS
from minilora.run.processes import choose_device
from minilora.system.memory import GIB
from scripts import benchmark, check_device, random_model
from scripts.checks import report, runs
from scripts.checks.common import Bench, Check, Setting
from scripts.checks.listing import all_checks

NARROW = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"intermediate_size": 192, "vocab_size": 4096, "num_hidden_layers": 2}


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command with no network, on a narrower model. It returns the report."""
    monkeypatch.setitem(random_model.SHAPES, "135m", random_model.SHAPES["135m"] | NARROW)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr("minilora.core.device.cpu_has_bf16", lambda: False)
    monkeypatch.setattr(report.gc, "collect", lambda: None)

    def run(*words, status=0):
        found = check_device.main(["--device", "cpu", *words])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return out or err

    return run


def test_a_report_has_versions_figures_and_reasons_for_what_is_skipped(check, monkeypatch):
    monkeypatch.setattr(benchmark, "installed_peers", list)
    only = ["135m fp32 tiled nf4", "two cards", "speed: fp32 nf4", "run: bf16"]
    text = check("--output", "report.md", "--only", *only)
    assert Path("report.md").read_text(encoding="utf-8") == text
    assert torch.__version__ in text and "1 passed, 0 failed and 4 skipped" in text
    assert "| gradients: 135m fp32 tiled nf4 | passed | ran tiled; losses " in text
    for reason in ("PEFT is not installed", "it needs two CUDA cards", "this cpu only emulates"):
        assert f"| skipped | {reason}" in text


@pytest.mark.slow
def test_each_quantisation_a_whole_run_and_a_recovery_pass(check):
    text = check("--only", "135m fp32 tiled", "run: fp32 nf4", "recovery: fp32 nf4")
    assert "7 passed, 0 failed and 0 skipped" in text


def scaled(function, factor=1.01):
    def wrong(*arguments):
        first, *others = function(*arguments)
        return first * factor, *others

    return wrong


FAULTS = {
    "SwiGLU's backward": (layers.SwiGLU, "backward", scaled, "135m fp32 math int8"),
    "the norm's backward": (layers.FrozenNorm, "backward", scaled, "135m fp32 math int8"),
    "attention": (tiled_attention.TiledAttention, "backward", scaled, "135m fp32 tiled int8"),
    "dequantising": (
        four_bit,
        "block_absmax",
        lambda real: lambda layer: 1.2 * real(layer),
        "135m fp32 math nf4",
    ),
    "generation": (cache, "attention", lambda real: lambda *a: 0.9 * real(*a), "math int8"),
    "not a number": (layers.SwiGLU, "backward", lambda f: scaled(f, torch.nan), "math int8"),
    "resuming": (checkpoint, "restore_weights", lambda real: lambda *_: None, "run: fp32 int8"),
}


@pytest.mark.parametrize("fault", tiny.first_quick(list(FAULTS), 3))
def test_it_fails_when_a_kernel_is_made_wrong(check, monkeypatch, fault):
    owner, name, spoil, only = FAULTS[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    text = check("--only", only, status=1)
    assert "0 passed, 1 failed" in text and ("off by more" in text or "moves a weight" in text)


def test_it_fails_when_another_kernel_runs_than_was_announced(check, monkeypatch):
    monkeypatch.setitem(attention.BACKENDS, "flash", [SDPBackend.MATH])
    assert "flash was announced, but math ran" in check("--only", "flash int8", status=1)


def test_what_is_left_when_time_runs_out_is_skipped(check):
    assert "0 passed, 0 failed and 3 skipped" in check("--minutes", "-1", "--only", " 7b ")


def test_bad_input_is_refused_before_any_check(check):
    Path("mine.md").write_text("notes")
    assert "holds something else" in check("--output", "mine.md", status=2)
    assert "No check has" in check("--only", "nothing", status=2)
    assert "is unknown" in check("--device", "gpu", status=2)
    assert Path("mine.md").read_text() == "notes"


def test_a_crash_is_a_failure_and_its_words_stay_in_their_cell(tmp_path):
    def crash(bench):
        raise RuntimeError("a | b\n<img> \x1b[2J")

    checks = [Check("a", lambda bench: "fine"), Check("b", crash)]
    results = list(report.run_checks(checks, Bench(Device("cpu"), tmp_path), minutes=1))
    failed, passed = report.page([], results).splitlines()[-2:]
    assert failed.endswith(r"a \| b \<img> \\x1b\[2J |") and passed == "| a | passed | fine |"


@pytest.mark.parametrize(
    ("device", "dtypes", "attentions"),
    [
        (card((9, 0), 79 * GIB), {"bf16", "fp16", "fp32"}, {"flash", "efficient", "math"}),
        (card((7, 5), 14 * GIB), {"fp16", "fp32"}, {"efficient", "math"}),
        (replace(card((8, 9)), has_flash=False), {"bf16", "fp16", "fp32"}, {"efficient", "math"}),
        (Device("mps", native_bf16=True), {"bf16", "fp16", "fp32"}, {"math"}),
    ],
)
def test_a_device_is_checked_in_all_that_it_can_run(device, dtypes, attentions):
    checks = all_checks(device)
    assert len({check.name for check in checks}) == len(checks)
    for kind in ("gradients", "run", "recovery", "plan", "speed"):
        of_kind = [check.run.keywords for check in checks if check.name.startswith(kind)]
        settings = [given["setting"] for given in of_kind if given]
        emulated = {"bf16"} if kind == "gradients" else set()
        assert {setting.dtype for setting in settings} == dtypes | emulated
        assert {setting.quant for setting in settings} == {"none", *BITS}
        named = {setting.attention for setting in settings} - {"auto"}
        assert named <= attentions and len(attentions - named) <= (kind != "gradients")


@pytest.mark.slow
@pytest.mark.parametrize("setting", [Setting("fp32"), Setting("fp32", "auto", "nf4", ("--shard",))])
def test_the_check_of_two_cards_passes_on_two_cpu_processes(tmp_path, setting):
    assert "one process" in runs.check_two_processes(Bench(choose_device("cpu"), tmp_path), setting)


@pytest.mark.slow
def test_the_plan_and_the_speed_are_checked_beside_peft(capsys):
    names = [check.name for check in all_checks(choose_device("cpu"))]  # with this CPU's dtype
    wanted = [name for name in names if name.startswith(("plan", "speed")) and "math" in name]
    assert check_device.main(["--device", "cpu", "--only", *wanted]) == 0
    assert "2 passed" in capsys.readouterr().out
