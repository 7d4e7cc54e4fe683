"""One pass on the device against plain fp32 on the CPU, and which kernels that pass really used."""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import minilora
from minilora.core.adapt import trainable
from minilora.core.batch import Example, input_ids, make_batch
from minilora.core.cache import Cache
from minilora.core.device import activation_bits
from minilora.core.loss import plain_losses, token_logits
from minilora.core.quant import QuantLinear
from minilora.fast import integers
from minilora.fast.attention import TiledPattern
from minilora.fast.decode import generating
from minilora.models.decoder import Decoder
from minilora.run.processes import using_tf32
from scripts.checks.common import Bench, Json, Setting, Skipped, require

VOCAB = 4096
WIDE = {"num_hidden_layers": 1, "vocab_size": VOCAB}
HYBRID = WIDE | {"num_hidden_layers": 2, "full_attention_interval": 2}  # one layer of each kind
# At ReLU's kink, the least rounding switches a unit's whole gradient on or off.
SMOOTH_OPT = {"num_hidden_layers": 2, "vocab_size": VOCAB, "activation_function": "gelu"}


class Case(NamedTuple):
    shape: str
    changes: dict[str, Any]  # The CPU must compute it too, so few layers of the shape are kept.
    lengths: tuple[int, ...]  # of the rows, after what they share
    shared: int = 5


CASES = {
    "135m": Case("135m", {"num_hidden_layers": 2}, (150, 131, 40, 9)),
    "135m long prefix": Case("135m", {"num_hidden_layers": 2}, (30, 21, 17, 9), shared=200),
    "opt-125m": Case("opt-125m", SMOOTH_OPT, (150, 40, 9)),
    "7b": Case("7b", WIDE, (140, 9)),
    "mistral-7b window": Case("mistral-7b", WIDE | {"sliding_window": 101}, (530, 9)),
    "falcon-7b": Case("falcon-7b", WIDE, (140, 9)),
    "falcon-rw-1b": Case("falcon-rw-1b", WIDE, (140, 40, 9)),
    "qwen3.5-0.8b": Case("qwen3.5-0.8b", HYBRID, (140, 40, 9)),
}
# The relative error that each way of computing may have. A wrong kernel is off by far more.
TOLERANCES = {"fp32": 2e-4, "--tf32": 0.015, "fp16": 0.015, "bf16": 0.08}
WITH_INT8_PRODUCTS = 0.15
WEIGHT_ERRORS = {"nf4": 0.1, "fp4": 0.13, "int8": 0.012, "w8a8": 0.012}
LOSS_SCALE = 1024  # It does for fp16 here what the scaler does in a run.
# A pass's kernels show in the names of its backward steps.
KERNEL_STEPS = {
    "Tiled": "tiled",
    "ScaledDotProductFlash": "flash",
    "ScaledDotProductEfficient": "efficient",
    "ScaledDotProductCudnn": "cudnn",
    "SafeSoftmax": "math",
    "Softmax": "math",
}


class Outcome(NamedTuple):
    losses: Tensor  # [targets]
    gradients: list[Tensor]
    last_states: Tensor  # [rows, width], from which each row's last token is predicted


def check_gradients(bench: Bench, name: str, setting: Setting) -> str:
    case = CASES[name]
    examples = random_examples(case)
    model = load(bench, case, setting, bench.device.name)
    expected = bench.once(("reference", name, setting.quant), lambda: reference(bench, case, model))
    adapt(model)
    if setting.quant == "w8a8":
        integers.multiplies_int8(model.device)  # Its own trial must not count as a product.
    with using_tf32("--tf32" in setting.more):
        with mock.patch.object(integers, "int_mm", wraps=integers.int_mm) as int8_products:
            losses, gradients, kernels = one_pass(model, examples)
        last_states = states_through_the_cache(model, examples)

    kernel = "tiled" if isinstance(model.pattern, TiledPattern) else model.pattern.kernel
    announced = {kernel}
    if "long prefix" in name and bench.device.kind == "cuda" and "flash" in announced:
        announced.add("efficient")  # Tiles need a mask, which flash does not take.
    ran = " and ".join(sorted(kernels))
    require(kernels == announced, f"{kernel} was announced, but {ran} ran")
    if setting.quant == "w8a8":
        said = "int8" if activation_bits(model.device) else "dequantised"
        products = "int8" if int8_products.called else "dequantised"
        require(products == said, f"{said} products were announced, but they were {products}")
        ran += f", {products} products"

    pairs = zip(gradients, expected.gradients, strict=True)
    errors = {
        "losses": error(losses, expected.losses),
        "gradients": float(torch.tensor([error(*pair) for pair in pairs]).max()),
        "generation": error(last_states, expected.last_states),
    }
    tolerance = max(TOLERANCES.get(word, 0) for word in str(setting).split())
    if int8_products.called:
        tolerance = WITH_INT8_PRODUCTS * 2 ** (8 - activation_bits(model.device))
    measured = ", ".join(f"{what} {value:.1e}" for what, value in errors.items())
    within = all(value <= tolerance for value in errors.values())
    require(within, f"off by more than {tolerance:g}: {measured}")
    return f"ran {ran}; {measured}"


def error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().cpu().float() - expected).norm() / expected.norm())


def random_examples(case: Case) -> list[Example]:
    rng = random.Random(0)
    start = rng.choices(range(VOCAB), k=case.shared)
    examples = []
    for length in case.lengths:
        ids = start + rng.choices(range(VOCAB), k=length)
        answer = 1 + length // 2
        examples.append(Example(ids, [False] * (len(ids) - answer) + [True] * answer))
    return examples


def load(bench: Bench, case: Case, setting: Setting, device: str) -> Decoder:
    folder = bench.model(case.shape, **case.changes)
    options: Json = {"dtype": setting.dtype, "attention": setting.attention, "quant": setting.quant}
    try:
        with redirect_stderr(io.StringIO()):
            return minilora.load(folder, device=device, **options).model
    except minilora.InputError as refusal:
        if str(refusal).startswith("--attention"):
            raise Skipped(str(refusal).partition(". Use")[0]) from None
        raise


def adapt(model: Decoder) -> None:
    """With B at zero, A would get no gradient."""
    minilora.add_lora(model, rank=8, alpha=24)
    generator = torch.Generator().manual_seed(0)
    for param in trainable(model).values():
        param.data.copy_(0.02 * torch.randn(param.shape, generator=generator))


def reference(bench: Bench, case: Case, on_the_device: Decoder) -> Outcome:
    """A row at a time, with whole logits, and with torch's own form of each kernel."""
    model = load(bench, case, Setting("fp32", "math"), "cpu")
    for path, layer in on_the_device.named_modules():
        if isinstance(layer, QuantLinear):
            take_rounded_weight(model.get_submodule(path), layer)
    adapt(model)
    losses = []
    last_states = []
    model.lm_head.register_forward_pre_hook(lambda _, x: last_states.append(x[0][-1].detach()))
    # The fast forms hand over to torch's when they believe that they are being compiled.
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        for example in random_examples(case):
            batch = make_batch([example])
            losses.append(plain_losses(token_logits(model, batch), batch.targets))
            losses[-1].sum().backward()
    all_losses = torch.cat(losses).detach()
    return Outcome(all_losses, gradients_over(model, len(all_losses)), torch.stack(last_states))


def gradients_over(model: Decoder, divisor: float) -> list[Tensor]:
    gradients = [param.grad for param in trainable(model).values()]
    require(all(grad is not None for grad in gradients), "a LoRA matrix got no gradient")
    return [grad / divisor for grad in gradients if grad is not None]


def take_rounded_weight(linear: Any, quantised: QuantLinear) -> None:
    """Devices may round a weight to different codes, so the CPU computes with the device's."""
    weight = quantised.dense().cpu()
    off = error(weight, linear.weight)
    require(off < WEIGHT_ERRORS[quantised.kind], f"{quantised.kind} moves a weight by {off:.3f}")
    linear.weight = nn.Parameter(weight, requires_grad=False)


def one_pass(model: Decoder, examples: list[Example]) -> tuple[Tensor, list[Tensor], set[str]]:
    batch = make_batch(examples, model.device)
    with torch.no_grad():  # The first pass may wait for the device, as it tries some kernels.
        minilora.token_losses(model, batch)
    with refusing_to_wait(model.device):
        losses = minilora.token_losses(model.train(), batch)
        kernels = attention_kernels(losses)
        (losses.mean() * LOSS_SCALE).backward()
    return losses, gradients_over(model, LOSS_SCALE), kernels


@contextmanager
def refusing_to_wait(device: torch.device) -> Iterator[None]:
    """A GPU stands idle after each value that the host reads from it, so a pass must read none."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attention_kernels(result: Tensor) -> set[str]:
    seen = set()
    waiting = [result.grad_fn]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    names = {step.name() for step in seen}
    return {
        kernel
        for start, kernel in KERNEL_STEPS.items()
        if any(name.startswith(start) for name in names)
    }


@torch.no_grad()
def states_through_the_cache(model: Decoder, examples: list[Example]) -> Tensor:
    """Each row's last input is read as a generated token is, after the others as its prompt."""
    rows = [input_ids(example) for example in examples]
    cache = Cache([row[:-1] for row in rows], max(map(len, rows)), model.device)
    with generating(model):
        model(cache.ids, cache)
        cache.advance({number: row[-1] for number, row in enumerate(rows)})
        return model(cache.ids, cache)
