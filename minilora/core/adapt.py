"""Putting LoRA layers into a model, finding them there, and turning them off."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, did_you_mean
from .lora import LoRALinear, dense_weight
from .quant import QuantLinear, quantize

MAX_RANK = 4096


def add_lora(
    model: nn.Module,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: Sequence[str] = ("all-linear",),
    layer: type[LoRALinear] = LoRALinear,
    layers: Iterable[int] | None = None,
) -> None:
    """Wrap the linears named by `targets` in `layer`, in place. `layers` limits it to those."""
    check_numbers(rank, alpha, dropout)
    if isinstance(targets, str):
        targets = [targets]
    for path in target_paths(model, targets, layers):
        base = model.get_submodule(path)
        if isinstance(base, LoRALinear):
            raise InputError(f"{path} has an adapter already. Merge it, or train it further.")
        lora = wrap(base, layer, rank, alpha, dropout)
        if has_hook(layer):
            original = dense_weight(base).detach()
            replace_weight(lora, run_hook(lora, original))
        model.set_submodule(path, lora)


def check_numbers(rank: Any, alpha: Any, dropout: Any) -> None:
    if not (isinstance(rank, Real) and rank in range(1, MAX_RANK + 1)):
        raise InputError(f"add_lora: rank is {rank!r}, but must be from 1 to {MAX_RANK}.")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
        raise InputError(f"add_lora: alpha is {alpha!r}, but must be a number above 0.")
    if not (isinstance(dropout, Real) and 0 <= float(dropout) < 1):
        raise InputError(f"add_lora: dropout is {dropout!r}, but must be at least 0 and below 1.")


def wrap(base: Any, layer: type[LoRALinear], rank: int, alpha: float, dropout: float) -> LoRALinear:
    lora = layer(base, rank, alpha, dropout)
    # A subclass may pass other values on to LoRALinear, but it must be built again from these.
    lora.built_with = (rank, alpha)  # type: ignore[assignment]
    device = next(base.parameters()).device
    return lora.to(device).train(base.training)


def has_hook(layer: type[LoRALinear]) -> bool:
    return layer.prepare_weight is not LoRALinear.prepare_weight


@torch.no_grad()
def run_hook(lora: LoRALinear, original: Tensor) -> Tensor | None:
    """The weight that the layer wants frozen in place of `original`, or None if it is the same."""
    wanted = lora.prepare_weight(original.clone())
    if not isinstance(wanted, Tensor) or wanted.shape != original.shape:
        raise InputError(
            f"{type(lora).__name__}.prepare_weight must return the weight to freeze, as a tensor "
            f"of shape {list(original.shape)}. Return its argument to change nothing."
        )
    if torch.equal(wanted, original):
        return None
    a = lora.lora_A.float().clone()
    b = lora.lora_B.float().clone()
    residual = torch.addmm(original, b, a, alpha=-lora.alpha / lora.rank)
    if (wanted - residual).norm() <= 1e-4 * original.norm():
        return subtract_start(lora, original, a, b)
    # Only this class knows how it changed the base, so no other may load its adapter.
    lora.base_altered = True  # type: ignore[assignment]
    return wanted


def subtract_start(lora: LoRALinear, original: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """W - (alpha / rank) B A, as PiSSA and LoftQ freeze it.

    The layer keeps this first A and B. With them, it can be saved as an update to the original W.
    """
    lora.register_buffer("start_A", a, persistent=False)
    lora.register_buffer("start_B", b, persistent=False)
    return torch.addmm(original, b, a, alpha=-lora.alpha / lora.rank)


def replace_weight(lora: LoRALinear, weight: Tensor | None) -> None:
    """Freeze `weight` in the layer's base, stored as the base's own weight was."""
    if weight is None:
        return
    base = lora.base
    if isinstance(base, QuantLinear):
        lora.base = quantize(weight, base.kind).train(base.training)
        lora.base.bias = base.bias
    else:
        base.weight = nn.Parameter(weight.to(base.weight.dtype), requires_grad=False)


def own_state(lora: LoRALinear) -> dict[str, Tensor]:
    """The layer's parameters and persistent buffers, without what is frozen in its base."""
    state = {}
    for name, tensor in lora.state_dict(keep_vars=True).items():
        if tensor.requires_grad or not name.startswith("base."):
            state[name] = tensor
    return state


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    found = {}
    for path, module in outer_modules(model):
        if isinstance(module, LoRALinear):
            found[path] = module
    return found


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Inside this block the model runs without its LoRA layers' updates."""
    layers = [layer for layer in lora_layers(model).values() if layer.enabled]
    try:
        for layer in layers:
            layer.enabled = False
        yield
    finally:
        for layer in layers:
            layer.enabled = True


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def outer_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like named_modules(), but it does not look inside a LoRA layer."""
    yield path, module
    if not isinstance(module, LoRALinear):
        for name, child in module.named_children():
            yield from outer_modules(child, f"{path}.{name}".removeprefix("."))


def linear_paths(model: nn.Module) -> list[str]:
    """The linears that can be adapted or quantised, which is all of them but the head."""
    paths = []
    for path, module in outer_modules(model):
        if hasattr(module, "in_features") and not path.startswith("lm_head"):
            paths.append(path)
    return paths


def target_paths(
    model: nn.Module, targets: Sequence[str], layers: Iterable[int] | None = None
) -> list[str]:
    """The linears that `targets` names, in the model's order."""
    paths = linear_paths(model)
    if "" in paths:
        raise InputError("This model is a single linear. Wrap it as LoRALinear(linear, ...).")
    check_names([*paths, "all-linear", "none"], targets, "The target")
    if "none" in targets and len(set(targets)) > 1:
        raise InputError("The target none stands alone. Remove it, or the other targets.")
    if "all-linear" not in targets:
        paths = [path for path in paths if ends_in(path, targets)]
    if layers is None:
        return paths
    wanted = list(layers)
    present = {layer_number(path) for path in paths}
    for number in wanted:
        if number not in present:
            raise InputError(
                f"Layer {number!r} has none of the targets. Layers are counted from 0."
            )
    return [path for path in paths if layer_number(path) in wanted]


def layer_number(path: str) -> int | None:
    """7 for model.layers.7.mlp.up_proj, and None for a module outside the layers."""
    for name in path.split("."):
        if name.isdecimal():
            return int(name)
    return None


def ends_in(path: str, names: Iterable[str]) -> bool:
    """Only whole names count, so mlp.up_proj ends in up_proj but not in proj."""
    return any(f".{path}".endswith(f".{name}") for name in names)


def check_names(paths: Sequence[str], names: Iterable[str], label: str) -> None:
    """Refuse a name that none of `paths` ends in. `label` stands before it in the message."""
    for name in names:
        if not any(ends_in(path, [name]) for path in paths):
            valid = sorted({path.rpartition(".")[2] for path in paths})
            raise InputError(
                f"{label} {name} matches nothing in this model. "
                f"{did_you_mean(name, valid)}Valid: {', '.join(valid)}."
            )
