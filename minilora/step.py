"""One optimiser step: the loss is the sum over its trained tokens, divided by their number."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minilora.config import Config
from minilora.data.batches import Batch, make_batch
from minilora.data.examples import Example
from minilora.device import out_of_memory
from minilora.disk import Json
from minilora.distributed import World
from minilora.loss import cross_entropy
from minilora.messages import RunFailed, note
from minilora.models.decoder import Decoder

LOWEST_SCALE = 1.0


@dataclass
class Learner:
    model: Decoder
    params: list[nn.Parameter]
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # disabled, so that it does nothing, unless computing in fp16
    micro_tokens: int
    world: World
    hopeless: int = 0  # overflows in a row that no lower loss scale can cure


def token_losses(model: Decoder, batch: Batch) -> Tensor:
    """The fp32 loss of each trained token, example after example."""
    hidden = model(batch.ids, batch.rows).index_select(0, batch.slots)
    return cross_entropy(hidden, model.lm_head, batch.targets, model.vocab)


def accumulate(learner: Learner, examples: Sequence[Example], trained_tokens: int) -> Tensor:
    """Leave the gradients of this process's share of the loss in .grad, and return that share."""
    model, total = learner.model, torch.zeros((), device=learner.model.device)
    learner.optimizer.zero_grad()
    for rows, weight in learner.world.passes(examples, learner.micro_tokens):
        # Dividing by the whole step's tokens makes the result the same for any split.
        loss = token_losses(model, make_batch(rows, model.device)).sum() * weight / trained_tokens
        learner.scaler.scale(loss).backward()
        total += loss.detach()
    return total


def train_step(
    learner: Learner, examples: Sequence[Example], lr: float, step: int, config: Config
) -> Json:
    began, scaler, world = time.perf_counter(), learner.scaler, learner.world
    trained_tokens = sum(sum(example.trained) for example in examples)
    while True:
        torch.manual_seed(zlib.crc32(f"{config.seed} {step} {world.rank}".encode()))  # dropout
        try:
            share = accumulate(learner, examples, trained_tokens)
            break
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        shrink(learner, examples)  # out here, where the failed pass's tensors are freed
    world.sum_gradients(learner.params)
    scaler.unscale_(learner.optimizer)
    norm = nn.utils.clip_grad_norm_(learner.params, config.clip or math.inf)
    loss, grad_norm = torch.stack([world.sum(share), norm.float()]).tolist()  # the step's one wait
    if finite := math.isfinite(loss + grad_norm):
        for group in learner.optimizer.param_groups:
            group["lr"] = lr
        learner.optimizer.step()
    scaler.update()  # halves the scale after an overflow, and now and then doubles it
    # While there is a scale to lower, an overflow is how the right one is found.
    if finite or scaler.get_scale() > LOWEST_SCALE:
        learner.hopeless = 0
    else:
        learner.hopeless += 1
        scaler.update(LOWEST_SCALE)
    return {
        "step": step,
        "loss": finite_or_none(loss),
        "lr": lr,
        "grad_norm": finite_or_none(grad_norm),
        "tokens": sum(len(example.ids) for example in examples),
        "trained_tokens": trained_tokens,
        "seconds": time.perf_counter() - began,
    } | ({} if finite else {"skipped": True})


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def shrink(learner: Learner, examples: Sequence[Example]) -> None:
    """After running out of memory: smaller passes first, and then checkpointing."""
    several = [rows for rows, _ in learner.world.passes(examples, learner.micro_tokens) if rows[1:]]
    if learner.world.sharded or (learner.model.checkpointing and not several):
        raise RunFailed(
            "Out of memory. Lower --micro-tokens or --max-length, or use --checkpointing on or "
            "--quant nf4."
        )
    if several:
        learner.micro_tokens = max(sum(len(row.ids) for row in rows) for rows in several) // 2
        note(f"Out of memory, so the step is redone in passes of {learner.micro_tokens} tokens.")
    else:
        learner.model.checkpointing = True
        note("Out of memory, so the step is redone with checkpointing.")
