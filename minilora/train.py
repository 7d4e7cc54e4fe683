"""A training run: set-up, then the explicit loop."""

import time
from contextlib import nullcontext

from minilora import checkpoint
from minilora.config import Config
from minilora.device import choose_device
from minilora.distributed import catching_signals, join
from minilora.evaluate import mean_loss
from minilora.log import Write, check_tracker, open_log
from minilora.messages import InputError, RunFailed
from minilora.optim import learning_rate
from minilora.output import claim
from minilora.plan import plan_memory
from minilora.results import save_settings, save_weights
from minilora.run import Run, set_up
from minilora.start import start
from minilora.step import Learner, finite_or_none, train_step
from minilora.summary import command, sample_answer, show_plan, summarise

HOPELESS_STEPS = 5  # so many overflows that no loss scale can cure mean that the run has diverged


def loop(run: Run, learner: Learner, log: Write) -> bool:
    """Step to the end and return True, or False if asked to stop."""
    config, progress, saved_at = run.config, run.progress, time.monotonic()
    eval_every = max(50, run.steps // 10) if config.eval_every is None else config.eval_every
    if not progress.step:
        assess(run, learner, log)
    with catching_signals(run.world) as asked_to_stop:
        while progress.step < run.steps and not out_of_patience(run):
            step = progress.step + 1
            lr = learning_rate(config, step, run.steps)
            record = train_step(learner, run.examples_of(step), lr, step, config)
            log(record)

            if learner.hopeless >= min(HOPELESS_STEPS, run.steps):
                raise diverged(run)
            if step == run.steps or every(step, eval_every):
                assess(run, learner, log)
            if asked_to_stop() and step < run.steps:
                return False

            overdue = time.monotonic() - saved_at + record["seconds"] > checkpoint.SECONDS
            sound = record["loss"] is not None and not learner.hopeless
            if sound and (overdue or every(step, config.save_every)):
                checkpoint.save_checkpoint(run.folder, progress, learner)
                saved_at = time.monotonic()
    if progress.history[-1].get("loss", 0) is None:  # and no held-out loss vouches for the weights
        raise diverged(run)
    return True


def every(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def assess(run: Run, learner: Learner, log: Write) -> None:
    """Log the held-out loss, and keep the weights in best/ if it is the lowest yet."""
    if not len(run.held_out):
        return
    loss = finite_or_none(mean_loss(learner.model, run.held_out, learner.micro_tokens, run.world))
    log({"step": run.progress.step, "eval_loss": loss})
    if loss is None:
        raise diverged(run)
    if run.progress.best() == (run.progress.step, loss):
        save_weights(run, best=True)


def out_of_patience(run: Run) -> bool:
    if not run.config.patience or "eval_loss" not in run.progress.history[-1]:
        return False
    best_step, _ = run.progress.best()
    return run.progress.step - best_step >= run.config.patience


def diverged(run: Run) -> RunFailed:
    wider = " or --dtype bf16 or fp32," if run.precision.scaler else ""
    return RunFailed(
        f"The run diverged: at step {run.progress.step} the loss or its gradient is not finite. "
        f"Any earlier checkpoint is kept. Try a lower --lr,{wider} in a new run."
    )


def train(config: Config) -> None:
    check_tracker(config.report_to)
    device = choose_device(config.device, planning=config.dry_run)
    with (
        join(device, config.shard, config.dry_run) as world,
        claim(config) if world.first and not config.dry_run else nullcontext() as folder,
    ):
        run = set_up(config, device, world, folder)
        plan, problem = plan_memory(run)
        if config.dry_run and world.first:
            show_plan(run, plan)
        if problem:
            raise InputError(problem)
        if config.dry_run:
            return
        learner = start(run, plan)
        save_settings(run)  # only now, when nothing is left to refuse
        if not run.progress.step:
            run.progress.answer_before = sample_answer(run)
        with open_log(run) as log:
            finished = loop(run, learner, log)
        checkpoint.save_checkpoint(folder, run.progress, learner)
        save_weights(run)
        if not world.from_first(finished):  # the others wait here until all is saved
            again = command("train", "--output", folder, "--resume")
            saved = f", and saved. To go on:\n  {again}" if folder else "."
            raise RunFailed(f"Stopped after step {run.progress.step}{saved}")
        summarise(run, plan)
