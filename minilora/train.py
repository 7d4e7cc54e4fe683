"""A training run: set-up, then the explicit loop."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from minilora import checkpoint
from minilora.config import Config, to_toml
from minilora.device import GIB, choose_device, peak_memory
from minilora.disk import write_text
from minilora.distributed import join
from minilora.evaluate import mean_loss
from minilora.log import Write, check_tracker, curve, open_log
from minilora.messages import InputError, RunFailed, chose
from minilora.optim import learning_rate
from minilora.output import claim, clear
from minilora.plan import Plan
from minilora.precision import NAMES
from minilora.results import command, sample_answer, save_weights, summarise
from minilora.run import Run, plan_memory, set_up
from minilora.settings import with_absolute_paths
from minilora.start import add_token_rows, count_parameters, save_state, start
from minilora.step import LOWEST_SCALE, Learner, finite_or_none, train_step

HOPELESS_STEPS = 5  # overflows in a row that no lower loss scale can cure


def loop(run: Run, learner: Learner, folder: Path | None, log: Write) -> bool:
    """Step to the end and return True, or False if asked to stop. Only one rank has a folder."""
    config, saved_at, overflows = run.config, time.monotonic(), 0
    eval_every = max(50, run.steps // 10) if config.eval_every is None else config.eval_every
    if not run.history:
        assess(run, learner, folder, log)
    with checkpoint.catching_signals() as signalled:
        while run.step < run.steps and not out_of_patience(run):
            step = run.step + 1
            lr = learning_rate(config, step, run.steps)
            record = train_step(learner, run.examples_of(step), lr, step, config)
            log(record)

            # While there is a loss scale to lower, an overflow is how the right scale is found.
            hopeless = "skipped" in record and learner.scaler.get_scale() <= LOWEST_SCALE
            overflows = overflows + 1 if hopeless else 0
            if overflows >= min(HOPELESS_STEPS, run.steps):
                raise diverged(run)
            if step == run.steps or every(step, eval_every):
                assess(run, learner, folder, log)

            if learner.world.any(signalled.is_set()) and step < run.steps:
                return False
            overdue = time.monotonic() - saved_at + record["seconds"] > checkpoint.SECONDS
            sound = record["loss"] is not None and not hopeless
            if folder and sound and (overdue or every(step, config.save_every)):
                save_state(folder, run, learner)
                saved_at = time.monotonic()
    if run.history[-1].get("loss", 0) is None:  # and no held-out loss vouches for the weights
        raise diverged(run)
    return True


def every(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def assess(run: Run, learner: Learner, folder: Path | None, log: Write) -> None:
    """Log the held-out loss, and keep the weights in best/ if it is the lowest yet."""
    if not len(run.held_out):
        return
    earlier = [loss for _, loss in curve(run.history, "eval_loss")]
    loss = mean_loss(learner.model, run.held_out, learner.micro_tokens, learner.world)
    log({"step": run.step, "eval_loss": finite_or_none(loss)})
    if finite_or_none(loss) is None:
        raise diverged(run)
    if folder and all(loss < other for other in earlier):
        save_weights(folder / "best", run, card=True)


def out_of_patience(run: Run) -> bool:
    if not run.config.patience or "eval_loss" not in run.history[-1]:
        return False
    best_step, _ = min(curve(run.history, "eval_loss"), key=lambda point: point[1])
    return run.step - best_step >= run.config.patience


def diverged(run: Run) -> RunFailed:
    wider = " or --dtype bf16 or fp32," * run.precision.scaler
    return RunFailed(
        f"The run diverged: at step {run.step} the loss or its gradient is not finite. The last "
        f"good checkpoint, if there was one, is kept. Try a lower --lr,{wider} in a new run."
    )


def show_plan(run: Run, plan: Plan) -> None:
    add_token_rows(run, {})
    trained, total = count_parameters(run.parts.model)
    facts = {
        "parameters": total,
        "trainable": trained,
        "device": run.device.name,
        "dtype": NAMES[run.precision.compute],
        "master_dtype": run.config.master_dtype,
        "quant": run.config.quant,
        "attention": run.parts.model.pattern.kernel,
        "grad_scaler": run.precision.scaler,
        "steps": run.steps,
        "micro_tokens": plan.micro_tokens,
        "checkpointing": plan.checkpointing,
        **{f"{name}_gib": round(size / GIB, 3) for name, size in plan.parts.items()},
        "peak_gib": round(plan.peak / GIB, 3),
        "fits": plan.fits,
    }
    lines = (f"{name:<17}{value}" for name, value in facts.items())
    print(json.dumps(facts) if run.config.json else "\n".join(lines))


def train(config: Config) -> None:
    check_tracker(config.report_to)
    device = choose_device(config.device, planning=config.dry_run)
    with (
        join(device, config.shard, config.dry_run) as world,
        claim(config) if world.first and not config.dry_run else nullcontext() as folder,
    ):
        state = checkpoint.load_checkpoint(folder) if folder and config.resume else {}
        state = world.from_first(state)
        run = set_up(config, device, state)
        plan, problem = plan_memory(run, world, state)
        if config.dry_run and world.first:
            show_plan(run, plan)
        if problem:
            raise InputError(problem)
        if config.dry_run:
            return
        learner = start(run, plan, world, state)
        if folder:
            if not state:
                clear(folder)  # only now, when nothing is left to refuse
            settings = with_absolute_paths(replace(run.config, output=str(folder)))
            write_text(folder / "run.toml", to_toml(settings))
        if not state:
            run.answer_before = sample_answer(run)
        with open_log(run.config, folder, run.history, run.steps) as log:
            finished = loop(run, learner, folder, log)
        if folder:
            save_state(folder, run, learner)
            save_weights(folder, run, card=not len(run.held_out))
        if not world.from_first(finished):  # the others wait here until all is saved
            again = command("train", "--output", folder, "--resume")
            saved = f", and saved. To go on:\n  {again}" if folder else "."
            raise RunFailed(f"Stopped after step {run.step}{saved}")
        answer_after = sample_answer(run)
        if peak := peak_memory(device):
            chose("peak memory", f"{peak / GIB:.2f} GiB", f"planned {plan.peak / GIB:.2f}")
        if folder:
            summarise(folder, run, answer_after)
