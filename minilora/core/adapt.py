"""Putting LoRA layers into a model, finding them there, and turning them off."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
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
    are_numbers = all(isinstance(value, Real) for value in (alpha, dropout))
    has_rank = isinstance(rank, Integral) and 1 <= rank <= MAX_RANK
    if not (has_rank and are_numbers and 0 < alpha < math.inf and 0 <= dropout < 1):
        raise InputError(
            f"add_lora: rank is {rank!r}, alpha is {alpha!r} and dropout is {dropout!r}. Give a "
            f"rank from 1 to {MAX_RANK}, an alpha above 0, and a dropout from 0 to below 1."
        )
    if isinstance(targets, str):
        targets = [targets]
    for path in target_paths(model, targets, layers):
        base = model.get_submodule(path)
        if isinstance(base, LoRALinear):
            raise InputError(f"{path} has an adapter already. Merge it, or train it further.")
        model.set_submodule(path, adapt(base, layer, rank, alpha, dropout))


def adapt(
    base: nn.Module,
    layer: type[LoRALinear],
    rank: int,
    alpha: float,
    dropout: float,
    finish: Callable[[LoRALinear, Tensor | None], None] | None = None,
) -> LoRALinear:
    """`base` inside a `layer`. `finish` takes the place of prepare_base(), for a stored adapter.

    A custom layer may read its base's weight as it is built. So a base that has none yet gets a
    stand-in, which is enough to plan with, and whose `build` is called once the weight arrives.
    """

    def build(base: nn.Module, unquantised: Tensor | None = None) -> LoRALinear:
        lora: Any = layer(base, rank, alpha, dropout)
        # A subclass may pass other values on to LoRALinear, but it must be built again from these.
        lora.built_with = (rank, alpha)
        lora.to(next(base.parameters()).device).train(base.training)
        (finish or prepare_base)(lora, unquantised)
        return lora

    weight = next(base.parameters())
    if not (weight.is_meta or finish):
        return build(base)
    with weight.device:
        try:
            stand_in: Any = layer(base, rank, alpha, dropout)
        except (RuntimeError, TypeError):  # It may need real values. A real fault recurs in build.
            stand_in = LoRALinear(base, rank, alpha, dropout)
    stand_in.build = build
    return stand_in


def has_hook(layer: type[LoRALinear]) -> bool:
    return layer.prepare_weight is not LoRALinear.prepare_weight


@torch.no_grad()
def prepare_base(lora: Any, unquantised: Tensor | None) -> None:
    """Freeze the weight that a custom layer's prepare_weight() asks for."""
    if not has_hook(type(lora)):
        return
    original = original_weight(lora, unquantised)
    wanted = lora.prepare_weight(original.clone())
    if not isinstance(wanted, Tensor) or wanted.shape != original.shape:
        raise InputError(
            f"{type(lora).__name__}.prepare_weight must return the weight to freeze, as a tensor "
            f"of shape {list(original.shape)}. Return its argument to change nothing."
        )
    if torch.equal(wanted, original):
        return
    a = lora.lora_A.float().clone()
    b = lora.lora_B.float().clone()
    residual = torch.addmm(original, b, a, alpha=-lora.alpha / lora.rank)
    if (wanted - residual).norm() <= 1e-4 * original.norm():
        subtract_start(lora, original, a, b)
    else:
        lora.base_altered = True  # Only this class knows how, so no other may load its adapter.
        freeze(lora, wanted)


def original_weight(lora: LoRALinear, unquantised: Tensor | None) -> Tensor:
    weight = dense_weight(lora.base) if unquantised is None else unquantised
    return weight.detach().to(lora.lora_A.device, torch.float32)


def subtract_start(lora: LoRALinear, original: Tensor, a: Tensor, b: Tensor) -> None:
    """Freeze W - (alpha / rank) B A, as PiSSA and LoftQ do.

    The layer keeps this first A and B. With them, it can be saved as an update to the original W.
    """
    lora.register_buffer("start_A", a, persistent=False)
    lora.register_buffer("start_B", b, persistent=False)
    freeze(lora, torch.addmm(original, b, a, alpha=-lora.alpha / lora.rank))


def freeze(lora: LoRALinear, weight: Tensor) -> None:
    """Put `weight` into the layer's base, stored as the base's own weight was."""
    base = lora.base
    if isinstance(base, QuantLinear):
        lora.base = quantize(weight, base.kind).train(base.training)
        lora.base.bias = base.bias
    else:
        base.weight = nn.Parameter(weight.to(base.weight.dtype), requires_grad=False)


def own_state(lora: LoRALinear) -> dict[str, Tensor]:
    """The layer's parameters and persistent buffers, without what is frozen in its base."""
    state = lora.state_dict(keep_vars=True)
    return {name: t for name, t in state.items() if t.requires_grad or not name.startswith("base.")}


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    return {path: one for path, one in outer_modules(model) if isinstance(one, LoRALinear)}


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Inside this block the model runs without its LoRA layers' updates."""
    with ExitStack() as afterwards:
        for layer in lora_layers(model).values():
            afterwards.callback(setattr, layer, "enabled", layer.enabled)
            layer.enabled = False
        yield


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def changing_weights(model: nn.Module) -> dict[str, Tensor]:
    """What trains, and a custom layer's buffers, which it may change by itself."""
    weights: dict[str, Any] = trainable(model)
    for path, layer in lora_layers(model).items():
        weights |= {f"{path}.{name}": tensor for name, tensor in own_state(layer).items()}
    return weights


def outer_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like named_modules(), but it does not look inside a LoRA layer."""
    yield path, module
    if not isinstance(module, LoRALinear):
        for name, child in module.named_children():
            yield from outer_modules(child, f"{path}.{name}".removeprefix("."))


def linear_paths(model: nn.Module) -> list[str]:
    """The linears that can be adapted or quantised, which is all of them but the head."""
    return [
        path
        for path, module in outer_modules(model)
        if hasattr(module, "in_features") and not path.startswith("lm_head")
    ]


def target_paths(
    model: nn.Module, targets: Sequence[str], layers: Iterable[int] | None = None
) -> list[str]:
    """The linears that `targets` names, in the model's order."""
    paths = linear_paths(model)
    if "" in paths:
        raise InputError("This model is a single linear. Wrap it as LoRALinear(linear, ...).")
    if "lm_head" in targets:
        raise InputError("The head takes no LoRA here. Train it whole with --unfreeze lm_head.")
    check_names([*paths, "all-linear", "none"], targets, "--targets")
    if "none" in targets and len(set(targets)) > 1:
        raise InputError("The target none stands alone. Remove it, or the other targets.")
    if "all-linear" not in targets:
        paths = [path for path in paths if ends_in(path, targets)]
    if layers is None:
        return paths
    wanted = set(layers)
    absent = wanted - set(map(layer_number, paths))
    if absent:
        raise InputError(
            f"--layers has {absent.pop()!r}, but no layer of that number has any of the targets. "
            "Choose among the model's layers, which are counted from 0."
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
                f"{label} {name} matches nothing in this model. Valid: {', '.join(valid)}."
            )
