"""A training run: set-up, then the explicit loop."""

import time
from contextlib import nullcontext

from minilora import checkpoint
from minilora.config import Config
from minilora.device import choose_device
from minilora.distributed import join
from minilora.evaluate import mean_loss
from minilora.folder.owner import NameTaken
from minilora.log import Write, check_tracker, open_log
from minilora.messages import InputError, RunFailed
from minilora.optim import learning_rate
from minilora.output import claim
from minilora.plan import plan_memory
from minilora.results import prepare_folder, save_if_best, save_weights
from minilora.run import Run, set_up
from minilora.signals import catching_signals, ignoring_signals
from minilora.start import start
from minilora.step import Learner, finite_or_none, train_step
from minilora.summary import command, sample_answer, show_plan, summarise

HOPELESS_STEPS = 5  # so many overflows that no loss scale can cure mean that the run has diverged


def loop(run: Run, learner: Learner, log: Write, signals: list[int]) -> bool:
    """Step to the end and return True, or False if a process has received one of `signals`."""
    config, progress, saved_at = run.config, run.progress, time.monotonic()
    assess_if_due(run, learner, log)
    while progress.step < run.steps and not out_of_patience(run):
        step = progress.step + 1
        lr = learning_rate(config, step, run.steps)
        record = train_step(learner, run.examples_of(step), lr, step, config)
        log(record)

        if learner.hopeless >= min(HOPELESS_STEPS, run.steps):
            raise diverged(run)
        if step == run.steps:
            break
        assess_if_due(run, learner, log)
        if any(run.world.gather(bool(signals))):
            return False

        overdue = time.monotonic() - saved_at + record["seconds"] > checkpoint.SECONDS
        sound = record["loss"] is not None and not learner.hopeless
        if sound and (overdue or every(step, config.save_every)):
            checkpoint.save_checkpoint(run.folder, progress, learner)
            saved_at = time.monotonic()
    if progress.history[-1].get("loss", 0) is None:  # only a held-out loss can vouch for these
        if not len(run.held_out):
            raise diverged(run)
        assess_if_due(run, learner, log)
    return True


def every(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def assess_if_due(run: Run, learner: Learner, log: Write) -> None:
    """Log the held-out loss, and keep the weights in best/ if it is the lowest yet."""
    step, history = run.progress.step, run.progress.history
    interval = run.config.eval_every
    if interval is None:
        interval = max(50, run.steps // 10)
    due = step in (0, run.steps) or every(step, interval)
    done = history and "eval_loss" in history[-1]
    if done or not due or not len(run.held_out):
        return
    loss = finite_or_none(mean_loss(learner.model, run.held_out, learner.micro_tokens, run.world))
    log({"step": step, "eval_loss": loss})
    if loss is None:
        raise diverged(run)
    save_if_best(run, loss)


def out_of_patience(run: Run) -> bool:
    if not run.config.patience or "eval_loss" not in run.progress.history[-1]:
        return False
    best_step, _ = run.progress.best()
    return run.progress.step - best_step >= run.config.patience


def diverged(run: Run) -> RunFailed:
    wider = " or --dtype bf16 or fp32," if run.precision.scaler else ""
    kept = f"Any checkpoint is kept in {run.folder.path}. " if run.folder else ""
    return RunFailed(
        f"The run diverged: at step {run.progress.step} the loss or its gradient is not finite. "
        f"{kept}Try a lower --lr,{wider} in a new run."
    )


def train_and_save(run: Run, learner: Learner, signals: list[int]) -> bool:
    """Whether the run finished. Either way, its checkpoint and its weights are saved."""
    prepare_folder(run)
    if not run.progress.step:
        run.progress.answer_before = sample_answer(run)
    with open_log(run) as log:
        finished = loop(run, learner, log, signals)
        # The checkpoint comes before the last evaluation, which can be long enough to be killed in.
        with ignoring_signals():
            checkpoint.save_checkpoint(run.folder, run.progress, learner)
        try:
            assess_if_due(run, learner, log)
        except KeyboardInterrupt:  # a second Ctrl-C cuts the evaluation short, but not the save
            finished = False
        with ignoring_signals():
            save_weights(run)
    if run.folder:
        run.folder.publish()
    return finished


def save_after_refusal(run: Run, learner: Learner) -> None:
    """A name was taken while the run went on. Its steps so far must not be lost for that."""
    history = run.progress.history
    if history and "eval_loss" in history[-1]:
        history.pop()  # so that the resumed run evaluates again, and can save best/ then
    if history:
        checkpoint.save_checkpoint(run.folder, run.progress, learner)


def stopped(run: Run, cause: str) -> RunFailed:
    if run.folder is None:
        return RunFailed(cause)
    again = command("train", "--output", run.folder.destination, "--resume")
    return RunFailed(f"{cause} To go on:\n  {again}")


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
        with catching_signals() as signals:
            try:
                finished = train_and_save(run, learner, signals)
            except NameTaken as error:
                save_after_refusal(run, learner)
                raise stopped(run, str(error)) from None
            if not world.from_first(finished):  # the others wait here until all is saved
                raise stopped(run, f"Stopped after step {run.progress.step}, and saved.")
            summarise(run, plan)
