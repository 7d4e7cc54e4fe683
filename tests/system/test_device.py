"""What each kind of hardware gets. The choices are pure functions, so none is needed."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from minilora.core.attention import AttentionPattern
from minilora.core.device import (
    DTYPE_NAMES,
    DTYPES,
    Device,
    card,
    check_build,
    choose_dtype,
    choose_kernel,
    find_device,
)
from minilora.errors import InputError
from minilora.fast import set_attention
from minilora.run.processes import as_the_weakest
from minilora.system import memory
from minilora.system.memory import GIB, host_memory

WINDOWS = replace(card((8, 9)), has_flash=False, system="win32")
# Device: dtype, and the kernel for that dtype, with a mask, for fp32, and for bf16.
TABLE = [
    *((card(c), "fp16 efficient efficient efficient math") for c in ((6, 1), (7, 0), (7, 5))),
    *((card(c), "bf16 flash efficient efficient flash") for c in ((8, 0), (8, 6), (9, 0), (12, 0))),
    (Device("cpu"), "fp32 tiled flash tiled tiled"),
    (Device("cpu", native_bf16=True), "bf16 tiled flash tiled tiled"),
    (Device("mps"), "fp32 math math math math"),
    (Device("mps", native_bf16=True), "bf16 math math math math"),
    (WINDOWS, "bf16 efficient efficient efficient efficient"),
    # Each of two unlike devices chooses as the weaker does.
    *(
        (as_the_weakest(own, pair), expected)
        for pair, expected in [
            ([card((8, 6)), card((7, 5))], "fp16 efficient efficient efficient math"),
            ([card((9, 0)), WINDOWS], "bf16 efficient efficient efficient efficient"),
            (
                [Device("cpu", native_bf16=True), Device("cpu")],
                "fp32 tiled flash tiled tiled",
            ),
        ]
        for own in pair
    ),
]


@pytest.mark.parametrize(("device", "expected"), TABLE)
def test_dtype_and_kernel(device, expected):
    def kernel(dtype, masked=False):
        model = SimpleNamespace(dtype=dtype, pattern=AttentionPattern(128))
        name, reason = set_attention(model, device, masked, "auto")
        assert reason and model.pattern.kernel == name.replace("tiled", "flash")
        return name

    dtype, reason = choose_dtype(device)
    kernels = [kernel(dtype), kernel(dtype, True), kernel(torch.float32), kernel(torch.bfloat16)]
    assert " ".join([DTYPE_NAMES[dtype], *kernels]) == expected and reason
    assert choose_dtype(device, master="bf16")[0] != torch.float16  # A scaler needs fp32 masters.


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "kernel"),
    [
        ((8, 0), "bf16", 224, "flash"),
        ((8, 6), "bf16", 224, "efficient"),
        ((9, 0), "bf16", 512, "efficient"),
        ((7, 5), "fp16", 100, "math"),
        ((8, 0), "fp32", 50, "math"),
    ],
)
def test_head_sizes(capability, dtype, head_dim, kernel):
    assert choose_kernel(card(capability), DTYPES[dtype], head_dim, False)[0] == kernel


def test_a_forced_kernel_that_cannot_run_is_refused_without_weights(copy, refused, data):
    ((folder := copy("mistral")) / "model.safetensors").unlink()
    flags = {"model": folder, "attention": "flash", "device": "a100", "dry_run": True}
    flags["data"] = data
    assert "needs --dtype bf16 or fp16. Use --attention auto" in refused("train", **flags)
    assert "takes no mask" in refused("train", dtype="bf16", **flags)
    assert "on cpu" in refused("train", model=folder, data=data, attention="efficient")


NEW_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


def test_a_build_serves_later_cards_of_a_generation():
    for capability in ((7, 5), (8, 9), (9, 0), (12, 1), (13, 0)):
        assert check_build(capability, NEW_BUILD) is None
    with pytest.raises(InputError, match="pip install --force-reinstall torch"):
        check_build((12, 0), ["sm_50", "sm_90"])


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_a_build_without_kernels_for_the_card_is_caught_at_start(monkeypatch, capability):
    answers = {"is_available": True, "device_count": 1, "get_arch_list": NEW_BUILD}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(InputError, match=r"pip install .*torch .*cu126"):
        find_device("cuda")


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 16),
        ("0::/a/b", {"a/memory.max": 4 * GIB, "a/memory.stat": f"anon {GIB}\nfile {GIB}"}, 3),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, group, files, free):
    monkeypatch.setattr(memory, "resident", lambda: 0)
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    files |= {"proc/meminfo": f"MemAvailable:   {16 * 2**20} kB", "proc/self/cgroup": group}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert host_memory(tmp_path) == free * GIB
