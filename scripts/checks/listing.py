"""Which checks a device gets. It is a pure function of the device's description."""

from collections.abc import Callable
from functools import partial

from minilora.core.device import (
    DTYPE_NAMES,
    DTYPES,
    Device,
    choose_dtype,
    efficient_obstacle,
    flash_obstacle,
    is_native,
)
from minilora.run.memory import BITS
from scripts.checks.common import Bench, Check, Setting, Skipped
from scripts.checks.gradients import CASES, check_gradients
from scripts.checks.runs import check_recovery, check_run, check_two_cards
from scripts.checks.speed import check_plan, check_speed

HEAD_DIM = 64  # of the models that whole runs use
OPTIMIZERS = ("adamw8bit", "paged-adamw8bit", "lion", "lion8bit")


def all_checks(device: Device) -> list[Check]:
    """The default setting comes first and the slowest checks last, in case time runs out."""
    usual, *others = one_change_at_a_time(device)
    checks = []

    def add(kind: str, function: Callable[..., str], setting: Setting, **more: str) -> None:
        name = " ".join([f"{kind}:", *more.values(), str(setting)])
        reason = why_not(device, setting, is_one_pass=kind == "gradients")
        run = partial(skip, reason) if reason else partial(function, setting=setting, **more)
        checks.append(Check(name, run))

    add("run", check_run, usual)
    add("recovery", check_recovery, usual)
    add("plan", check_plan, usual)
    add("speed", check_speed, usual)
    for name in CASES:
        for setting in settings_of_a_pass(device, name, usual):
            add("gradients", check_gradients, setting, name=name)
    for setting in others:
        add("run", check_run, setting)
        add("recovery", check_recovery, setting)
    add("two cards", check_two_cards, usual)
    add("two cards", check_two_cards, usual._replace(quant="nf4", more=("--shard",)))
    for optimizer in OPTIMIZERS:
        # At this rank some tensors have the 100,000 elements at which paging starts.
        add("run", check_run, usual._replace(more=("--optimizer", optimizer, "--rank", "96")))
    add("run", check_run, usual._replace(more=("--checkpointing", "on", "--dropout", "0.1")))
    for setting in others:
        add("plan", check_plan, setting)
        add("speed", check_speed, setting)
    add("run", check_run, usual._replace(more=("--compile",)))
    return checks


def skip(reason: str, bench: Bench) -> str:
    raise Skipped(reason)


def kernels_of(device: Device, dtype: str) -> list[str]:
    """Those that can run here, the fastest first."""
    is_ruled_out = {
        "tiled": device.kind != "cpu" or dtype == "fp16",
        "flash": flash_obstacle(device, DTYPES[dtype], HEAD_DIM, masked=False),
        "efficient": efficient_obstacle(device, DTYPES[dtype], HEAD_DIM),
        "math": False,
    }
    return [name for name in is_ruled_out if not is_ruled_out[name]]


def one_change_at_a_time(device: Device) -> list[Setting]:
    """What the device gets by default, and then each other quantisation, dtype and kernel."""
    dtype = DTYPE_NAMES[choose_dtype(device)[0]]
    settings = [Setting(dtype)]
    settings += [Setting(dtype, quant=quant) for quant in BITS]
    settings += [Setting(other) for other in DTYPES if other != dtype]
    settings += [Setting(dtype, other) for other in kernels_of(device, dtype)[1:]]
    if device.kind == "cuda":
        settings.append(Setting("fp32", more=("--tf32",)))
    return settings


def settings_of_a_pass(device: Device, case: str, usual: Setting) -> list[Setting]:
    """The first case takes every combination. The others, each dtype with each kernel."""
    is_first = case == next(iter(CASES))
    settings = []
    for dtype in DTYPES:
        if not is_native(device, dtype):
            settings += [Setting(dtype)] if is_first else []
            continue
        for kernel in kernels_of(device, dtype):
            quants = ("none", *BITS) if is_first else ("none",)
            settings += [Setting(dtype, kernel, quant) for quant in quants]
    if is_first and device.kind == "cuda":
        settings.append(Setting("fp32", more=("--tf32",)))
    if case == "7b" and device.kind != "cpu":  # A wide product takes other kernels than a narrow.
        settings += [usual._replace(quant=quant) for quant in ("nf4", "w8a8")]
    return settings


def why_not(device: Device, setting: Setting, is_one_pass: bool) -> str | None:
    if not is_native(device, setting.dtype) and not is_one_pass:
        return (
            f"this {device.kind} only emulates {setting.dtype}, which is too slow for a whole run"
        )
    if "--tf32" in setting.more and device.capability < (8, 0):
        return "TF32 needs a GPU of capability 8.0"
    if "--optimizer" in setting.more and device.kind == "mps":
        return "this optimiser needs a CPU or CUDA"
    return None
