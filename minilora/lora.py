"""LoRA: a frozen linear plus a trained update of low rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.config import check_all
from minilora.messages import InputError, nearest


class LoRALinear(nn.Module):
    """base(x) + (alpha / rank) B A x. The base is only called, so it may be dense or quantised."""

    def __init__(self, base: Any, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.base = base
        self.in_features, self.out_features = base.in_features, base.out_features
        self.rank, self.alpha, self.dropout, self.enabled = rank, alpha, dropout, True
        # fp32, because bf16 keeps 8 significant bits and would round small updates away.
        # Drawn on the CPU, so that a seed gives the same start on every device.
        bound, device = self.in_features**-0.5, next(base.parameters()).device
        a = torch.empty(rank, self.in_features).uniform_(-bound, bound)
        self.lora_A = nn.Parameter(a if device.type == "meta" else a.to(device))
        self.lora_B = nn.Parameter(self.lora_A.new_zeros(self.out_features, rank))  # so no change

    def forward(self, x: Tensor) -> Tensor:  # [tokens, in_features] -> [tokens, out_features]
        y = self.base(x)
        if not self.enabled:
            return y
        if self.training and self.dropout:
            x = F.dropout(x, self.dropout)
        # Cast the adapters, not x: an fp32 copy of x would stay alive until backward.
        low = F.linear(x, self.lora_A.to(x.dtype))  # [tokens, rank]
        return y.addmm_(low, self.lora_B.to(x.dtype).T, alpha=self.alpha / self.rank)

    def dense(self) -> Tensor:
        """The merged weight. It is summed in fp32, for the caller to round once."""
        a, b = self.lora_A.float(), self.lora_B.float()
        return torch.addmm(self.base.dense(), b, a, alpha=self.alpha / self.rank)


def ends_in(path: str, names: Sequence[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def matching(paths: Sequence[str], names: Sequence[str], option: str) -> list[str]:
    """The module paths that end in one of `names`. A name that matches nothing is refused."""
    for name in names:
        if not any(ends_in(path, [name]) for path in paths):
            valid = sorted({path.rpartition(".")[2] for path in paths})
            raise InputError(
                f"{option} {name} matches nothing in this model. "
                f"Did you mean {nearest(name, valid)}? Valid: {', '.join(valid)}."
            )
    return [path for path in paths if ends_in(path, names)]


def linears(model: nn.Module) -> list[str]:
    """The paths of the linears that can be adapted or quantised: all but the head."""
    found = (path for path, module in model.named_modules() if hasattr(module, "in_features"))
    return [path for path in found if not path.startswith("lm_head") and ".base" not in path]


def targeted(model: nn.Module, names: Sequence[str]) -> list[str]:
    if "lm_head" in names:
        raise InputError("The head takes no LoRA here. Train it whole with --unfreeze lm_head.")
    paths = linears(model)
    named = matching([*paths, "all-linear", "none"], names, "--targets")
    if "none" in named and len(named) > 1:
        raise InputError("--targets none stands alone. Remove it, or the other targets.")
    return [path for path in paths if path in named or "all-linear" in named]


def add_lora(
    model: nn.Module,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: Sequence[str] = ("all-linear",),
    layer: type[LoRALinear] = LoRALinear,
) -> None:
    """Wrap the linears named by `targets` in `layer`, in place."""
    check_all({"rank": rank, "alpha": alpha, "dropout": dropout}, "add_lora")
    for path in targeted(model, [targets] if isinstance(targets, str) else targets):
        if isinstance(base := model.get_submodule(path), LoRALinear):
            raise InputError(f"{path} has an adapter already. Merge it, or train it further.")
        model.set_submodule(path, layer(base, rank, alpha, dropout).train(model.training))


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    return {path: m for path, m in model.named_modules() if isinstance(m, LoRALinear)}


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Inside this block the model runs without its LoRA updates."""
    layers = [layer for layer in lora_layers(model).values() if layer.enabled]
    try:
        for layer in layers:
            layer.enabled = False
        yield
    finally:
        for layer in layers:
            layer.enabled = True
