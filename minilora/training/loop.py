"""One step of training. A run calls it until the steps are done, and only watches otherwise."""

import math
import zlib
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..core.batch import Group, make_batch
from ..models.decoder import Decoder
from .distributed import ALONE, World
from .objective import Objective, check_figures, pass_sums
from .passes import tokens_in
from .schedule import Hyperparameters, learning_rate

LOWEST_SCALE = 1.0


class TrainState:
    """All that changes as a run trains."""

    def __init__(self, model: Decoder, optimizer: torch.optim.Optimizer, micro_tokens: int) -> None:
        self.model = model.train()
        self.optimizer = optimizer
        self.micro_tokens = micro_tokens  # the most slots in one pass
        self.step = 0  # how many steps are done
        self.incurable_overflows = 0  # how many in a row came with no loss scale left to lower
        self.params = [param for group in optimizer.param_groups for param in group["params"]]
        self.peak_rates = [float(group["lr"]) for group in optimizer.param_groups]
        # Small gradients underflow in fp16 unless the loss is scaled. bf16 has fp32's range.
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)
        self.scaler.scale(torch.zeros((), device=model.device))  # A process may get no examples.


def roll_out(
    state: TrainState,
    prompts: list[Any],
    hyper: Hyperparameters,
    objective: Objective,
    world: World = ALONE,
) -> tuple[list[Group], dict[str, Any]]:
    """The next step's examples, if the objective makes them from the model as it stands."""
    # Samples follow from the seed and the step, whatever the number of processes.
    torch.manual_seed(zlib.crc32(f"{hyper.seed} {state.step + 1}".encode()))
    groups, figures = world.from_first(objective.rollout(prompts))  # All must have the same.
    check_figures(figures, "rollout")
    return groups, {name: finite_or_none(float(figures[name])) for name in figures}


def train_step(
    state: TrainState,
    groups: list[Group],
    hyper: Hyperparameters,
    objective: Objective,
    world: World = ALONE,
) -> dict[str, Any]:
    """Learn from one step's examples, and return a record of it."""
    model = state.model
    optimizer = state.optimizer
    scaler = state.scaler
    step = state.step + 1
    examples = [example for group in groups for example in group]

    # Rate. The schedule scales each group's own peak, so that groups can learn at different rates.
    for param_group, peak in zip(optimizer.param_groups, state.peak_rates, strict=True):
        param_group["lr"] = learning_rate(hyper, peak, step)

    # Dropout follows from the seed and the step, so a resumed run needs no generator state.
    torch.manual_seed(zlib.crc32(f"{hyper.seed} {step} {world.rank}".encode()))

    # A step may not fit in memory at once, so its gradients add up over several passes. Each pass
    # is divided by the whole step's count. A mean of each pass's own mean would weigh a token in
    # a short pass more than one in a long pass, and the result would depend on the split.
    count = objective.count(examples)
    means: dict[str, Any] = defaultdict(float)
    model.zero_grad()
    if not groups:  # A rollout may find nothing to learn. That is a step with a gradient of 0.
        means["loss"] = torch.zeros(())
        for param in state.params:
            param.grad = torch.zeros_like(param)
    for pass_examples, weight in world.passes(groups, state.micro_tokens):
        # Forward.
        sums = pass_sums(objective, model, make_batch(pass_examples, model.device))
        loss = sums["loss"] * weight / count

        # Scale. In fp16, small gradients would round to zero, so we multiply the loss by a
        # large number first. In bf16 and fp32 the scaler does nothing.
        scaled_loss = scaler.scale(loss)

        # Backward. It adds this pass's gradients to each parameter's .grad.
        scaled_loss.backward()

        for name in sums:
            means[name] += sums[name].detach() * weight / count
        # The spent graph lies scattered over the heap, where it would crowd out the next pass.
        del sums, loss, scaled_loss
    state.step = step  # Up to here nothing has changed, so a step that failed can be taken again.

    # With several processes, each has taken its share of the examples.
    world.sum_gradients(state.params)

    # Unscale. The gradients are fp32, so they survive the division, and clipping needs true sizes.
    scaler.unscale_(optimizer)

    # Clip. One odd batch can have a huge gradient, which would throw the weights far off.
    grad_norm = nn.utils.clip_grad_norm_(state.params, hyper.clip or math.inf).item()

    # Step. After an overflow we skip it, since one infinite gradient would ruin Adam's averages.
    figures = world.sum_figures(means)
    finite = math.isfinite(figures["loss"]) and math.isfinite(grad_norm)
    if finite:
        optimizer.step()

    # The scaler halves its scale after an overflow, and doubles it after many good steps.
    # So an overflow is normal, unless there is no scale left to lower.
    loss_scale = scaler.get_scale()  # the one that this step ran with
    scaler.update()
    if finite or scaler.get_scale() > LOWEST_SCALE:
        state.incurable_overflows = 0
    else:
        state.incurable_overflows += 1
        scaler.update(LOWEST_SCALE)

    record = {
        "step": step,
        **{name: finite_or_none(value) for name, value in figures.items()},
        "lr": learning_rate(hyper, hyper.lr, step),
        "grad_norm": finite_or_none(grad_norm),
        "tokens": tokens_in(examples),
        "trained_tokens": sum(sum(example.trained) for example in examples),
    }
    if scaler.is_enabled():
        record.setdefault("loss_scale", loss_scale)
    if not finite:
        record["skipped"] = True
    return record


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
