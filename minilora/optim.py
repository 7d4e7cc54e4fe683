"""The optimiser and its learning rate."""

import math

import torch
from torch import nn

from minilora.config import Config

# Name -> the class in bitsandbytes, and bytes of state for each parameter (None: two masters).
OPTIMIZERS = {
    "adamw": (None, None),
    "adamw8bit": ("AdamW8bit", 2),
    "paged-adamw8bit": ("PagedAdamW8bit", 2),
    "lion": ("Lion", 4),
    "lion8bit": ("Lion8bit", 1),
}


def make_optimizer(params: list[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    # In fp16, Adam's epsilon and small squared gradients round to 0, and a scaler refuses it.
    assert all(param.dtype != torch.float16 for param in params)
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0},  # norms and biases
    ]
    groups = [group for group in groups if group["params"]]
    if (name := OPTIMIZERS[config.optimizer][0]) is None:
        return torch.optim.AdamW(groups, config.lr, fused=params[0].device.type in ("cpu", "cuda"))
    import bitsandbytes  # slow to import, so only when it is needed

    return getattr(bitsandbytes.optim, name)(groups, config.lr)


def learning_rate(config: Config, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. It is never 0, so even a run of one step learns."""
    warmup = math.ceil(round(config.warmup * steps, 9)) if config.warmup < 1 else config.warmup
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return config.lr * left[config.schedule]
