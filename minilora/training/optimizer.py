"""The optimiser: torch's AdamW, or one of bitsandbytes' that keep less state."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

BITSANDBYTES_CLASSES = {
    "adamw8bit": "AdamW8bit",
    "paged-adamw8bit": "PagedAdamW8bit",
    "lion": "Lion",
    "lion8bit": "Lion8bit",
}


def make_optimizer(
    params: Collection[nn.Parameter],
    lr: float,
    name: str = "adamw",
    weight_decay: float = 0,
    own_rates: dict[nn.Parameter, float] | None = None,
) -> torch.optim.Optimizer:
    # In fp16, Adam's epsilon and small squared gradients round to 0, and a scaler refuses it.
    assert all(param.dtype != torch.float16 for param in params)
    own_rates = own_rates or {}
    usual = [param for param in params if param not in own_rates]
    # Norms and biases are not decayed, since zero is no neutral value for them.
    matrices = {"params": [p for p in usual if p.ndim > 1], "weight_decay": weight_decay}
    vectors = {"params": [p for p in usual if p.ndim <= 1], "weight_decay": 0.0}
    groups: list[dict] = [group for group in (matrices, vectors) if group["params"]]
    for param, rate in own_rates.items():
        groups.append({"params": [param], "lr": rate, "weight_decay": 0.0})
    if name == "adamw":
        return torch.optim.AdamW(groups, lr, fused=True)

    import bitsandbytes  # It is slow to import, so we wait until now.

    return getattr(bitsandbytes.optim, BITSANDBYTES_CLASSES[name])(groups, lr)


def page_again(optimizer: Any) -> None:
    """A paged optimiser's state lives in memory that the driver can move off a full card.

    Loading puts ordinary tensors in its place, and on a CPU they still claim to be paged.
    """
    if not getattr(optimizer, "is_paged", False):
        return
    for param, state in optimizer.state.items():
        for name in state.keys() & {"state1", "state2"}:
            buffer = optimizer.get_state_buffer(param, dtype=state[name].dtype)
            state[name] = buffer.copy_(state[name])
