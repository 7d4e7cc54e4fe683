"""`train`: read the data, build the model, add LoRA, make the optimiser, loop, and save."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minilora.commands.summary import ALL_OVERFLOWED, print_plan, print_summary, sample_answers
from minilora.core.adapt import add_lora, lora_layers
from minilora.core.device import Device
from minilora.core.lora import LoRALinear
from minilora.errors import InputError, RunFailed, WriteFailed
from minilora.files import names
from minilora.files.folder import Folder, NameTaken, claim_run
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.checkpoint import (
    best_evaluation,
    new_progress,
    progress_to_resume,
    restore_state,
    save_checkpoint,
)
from minilora.run.data import Datasets
from minilora.run.describe import build_model
from minilora.run.evaluation import add_scores, evaluate_means, first_metric
from minilora.run.loaded import Loaded, folders_read
from minilora.run.log import check_tracker, curve, ends_in_evaluation, open_log
from minilora.run.plan import Plan, check_fits, choose_split, length_that_fits, step_within_memory
from minilora.run.prepare import (
    add_token_rows,
    check_combination,
    check_same_linears,
    choose_optimizer,
    count_parameters,
    finish_loading,
    hyperparameters,
    load_base,
    prepare,
    set_dtypes,
    unfreeze,
)
from minilora.run.processes import start_processes, using_tf32
from minilora.run.results import begin_results, save_if_best, save_last
from minilora.run.rewards import RewardFailed, check_learning
from minilora.system.disk import Json
from minilora.system.memory import managing_memory, share_with_the_system, tune_allocator
from minilora.system.terminal import catching_signals, chose, command_line, ignoring_signals, note
from minilora.training.distributed import World
from minilora.training.loop import TrainState, finite_or_none, roll_out
from minilora.training.objective import Objective
from minilora.training.schedule import Hyperparameters, step_groups

CHECKPOINT_SECONDS = 600  # the longest stretch of work that a crash may cost
OVERFLOWS_TO_DIVERGE = 5  # how many in a row, with no loss scale left to lower, end a run


@dataclass(frozen=True)
class Result:
    folder: Path | None  # A dry run has none.
    history: list[Json]  # the lines of metrics.jsonl


def train(config: Config, plugins: Plugins) -> Result:
    check_tracker(config.report_to)
    processes = start_processes(config.device, config.shard, config.dry_run)
    with processes as (world, device), using_tf32(config.tf32):
        if config.dry_run or not world.first:  # Only the first process writes.
            return train_in(None, config, plugins, world, device)
        reads = folders_read(config)
        with claim_run(config.output, reads, config.overwrite, config.resume) as folder:
            return train_in(folder, config, plugins, world, device)


def train_in(
    folder: Folder | None, given: Config, plugins: Plugins, world: World, device: Device
) -> Result:
    progress = progress_to_resume(folder) if folder and given.resume else new_progress()
    progress = world.from_first(progress)

    # The data. It decides the settings that were left open.
    description, data = prepare(given, plugins, progress)
    config = description.config
    hyper = hyperparameters(config, len(data.training))
    lengths = data.training.lengths() + data.held_out.lengths()

    # The model. Its weights come last, once nothing is left to refuse.
    model = build_model(description, training=True)
    set_dtypes(model, config, device, max(lengths), progress)

    # LoRA.
    if config.adapter:
        check_same_linears(model, config)
    else:
        layer = plugins.layer or LoRALinear
        add_lora(
            model, config.rank, config.alpha, config.dropout, config.targets, layer, config.layers
        )
    unfreeze(model, config.unfreeze)
    check_combination(model, description, device)
    if folder:
        needed = names.weight_names(bool(lora_layers(model)), description.brings_tokenizer)
        folder.check_names(needed, bool(data.held_out), config.report_to == "tensorboard")

    # The plan: how to split a step so that it fits in memory.
    plan = Plan(model, description, data.training, data.held_out, hyper, device, world)
    choose_split(plan, progress["split"])
    # A run that is resumed or repeated keeps its rows, and --max-length cuts long ones.
    if not (plan.fits or given.max_length or given.row_limit or config.samples):
        length = length_that_fits(plan, config, lengths)
        if length:
            chose("length", f"up to {length:,} tokens", "longer rows do not fit in memory")
            return train_in(folder, replace(given, row_limit=length), plugins, world, device)
    if config.dry_run and world.first:
        add_token_rows(model, description, data.training, progress)
        print_plan(model, config, device, hyper.steps, plan)
    check_fits(plan)
    if config.dry_run:
        return Result(None, [])
    count_parameters(model)

    with managing_memory(device, config.max_memory):
        # The weights.
        loaded = load_base(model, description, device, world, progress)
        token_rows = add_token_rows(model, description, data.training, progress)
        objective = finish_loading(loaded, plan, device, world, progress)

        # The optimiser.
        optimizer = choose_optimizer(loaded, bool(token_rows))
        state = TrainState(model, optimizer, plan.micro_tokens)
        if "weights" in progress:
            restore_state(state, progress)
            note(f"Resuming after step {state.step:,} of {hyper.steps:,}.")
        tune_allocator(keep_freed=device.kind != "cpu" or plan.keeps_freed_memory)

        # The loop, which saves as it goes.
        with catching_signals() as signals, offering_to_resume(folder, progress, state):
            if folder:
                begin_results(folder, description, progress)
            if state.step == 0:
                progress["answer_before"] = sample_answers(loaded, data)
            run_steps(loaded, state, data, hyper, objective, plan, progress, world, folder, signals)
            if folder:
                folder.publish()
            destination = world.from_first(folder.destination if folder else Path())
            print_summary(loaded, data, hyper.steps, plan, progress, world, destination)
    return Result(destination, progress["history"])


def run_steps(
    loaded: Loaded,
    state: TrainState,
    data: Datasets,
    hyper: Hyperparameters,
    objective: Objective,
    plan: Plan,
    progress: Json,
    world: World,
    folder: Folder | None,
    signals: list[int],
) -> None:
    """Step to the end, or until a signal comes. Either way, the run is saved."""
    config = loaded.description.config
    history = progress["history"]
    rows: Any = [one.question for one in data.training.records] if config.samples else data.training
    metric = first_metric(plan.scoring)
    eval_every = max(50, hyper.steps // 10) if config.eval_every is None else config.eval_every

    def evaluate() -> None:
        """It is done once for a step, and only if rows are held out."""
        if not data.held_out or ends_in_evaluation(history):
            return
        figures = {}
        if not config.samples:  # Prompts alone have no loss.
            figures = evaluate_means(
                state.model, objective, data.held_out, state.micro_tokens, world
            )
        is_finite = math.isfinite(figures.get("loss", 0))
        if plan.scoring and is_finite:
            add_scores(figures, loaded, plan.scoring)
        record = {f"eval_{name}": finite_or_none(figures[name]) for name in figures}
        log({"step": state.step, "eval_loss": None} | record)
        if not is_finite:
            raise divergence(state)
        if folder:
            save_if_best(folder, loaded, progress, metric)

    def take_step() -> Json:
        began = time.perf_counter()
        groups = step_groups(rows, hyper, state.step + 1)
        figures: Json = {}
        if config.samples:
            groups, figures = roll_out(state, groups, hyper, objective, world)
        record = step_within_memory(state, groups, hyper, objective, world)
        return record | figures | {"seconds": time.perf_counter() - began}

    def is_due(interval: int | None) -> bool:
        return state.step % (interval or hyper.steps) == 0

    def is_out_of_patience() -> bool:
        best = config.patience and ends_in_evaluation(history) and best_evaluation(history, metric)
        return bool(best and state.step - best["step"] >= config.patience)

    def is_asked_to_stop() -> bool:
        return any(world.gather(bool(signals)))

    with open_log(folder, history, hyper.steps, config) as log:
        if is_due(eval_every) or state.step == hyper.steps:
            evaluate()
        stopped = False
        saved_at = time.monotonic()
        while state.step < hyper.steps and not (stopped or is_out_of_patience()):
            record = take_step()
            log(record)
            check_learning(history)
            if state.incurable_overflows >= min(OVERFLOWS_TO_DIVERGE, hyper.steps):
                raise divergence(state)
            if state.step == hyper.steps:
                # If its loss was not finite, only a held-out loss can show the weights sound.
                if record["loss"] is None:
                    if not data.held_out:
                        raise divergence(state)
                    evaluate()
                break
            # torchrun kills its processes 30 s after a signal, and an evaluation can take longer.
            stopped = is_asked_to_stop()
            if is_due(eval_every) and not stopped:
                evaluate()
                stopped = is_asked_to_stop()
            share_with_the_system(state.model.device.type)
            is_overdue = time.monotonic() - saved_at + record["seconds"] > CHECKPOINT_SECONDS
            is_healthy = record["loss"] is not None and not state.incurable_overflows
            if folder and is_healthy and not stopped and (is_overdue or is_due(config.save_every)):
                save_checkpoint(folder, progress, state)
                saved_at = time.monotonic()

        # The checkpoint comes before the last evaluation, which can be long enough to be killed in.
        if folder:
            with ignoring_signals():
                save_checkpoint(folder, progress, state)
        try:
            if not stopped:  # A stopped run evaluates when it is resumed.
                evaluate()
        except KeyboardInterrupt:  # A second Ctrl-C cuts the evaluation short, but not the save.
            stopped = True
        if folder:
            with ignoring_signals():
                save_last(folder, loaded, progress)
    if world.from_first(stopped):  # The other processes wait here until all is saved.
        raise Stopped(f"Stopped after step {state.step}, and saved.")
    if config.dtype == "auto" and not curve(history, "grad_norm"):
        raise RunFailed(f"Nothing was learnt: {ALL_OVERFLOWED}")


class Stopped(RunFailed):
    """A signal ended the run."""


def divergence(state: TrainState) -> RunFailed:
    return RunFailed(
        f"The run diverged: at step {state.step} the loss or its gradient is not finite. Any "
        "checkpoint is kept. In a new run, try a lower --lr, or after fp16, --dtype bf16 or fp32."
    )


@contextmanager
def offering_to_resume(folder: Folder | None, progress: Json, state: TrainState) -> Iterator[None]:
    """A run that is stopped from outside says how to go on."""
    try:
        yield
    except (Stopped, WriteFailed, NameTaken, RewardFailed) as error:
        history = progress["history"]
        # The steps so far must not be lost for a name that the user took, or a fault in a reward.
        if folder and isinstance(error, InputError):
            if ends_in_evaluation(history):
                history.pop()  # The resumed run evaluates again, and can save best/ then.
            if history:
                save_checkpoint(folder, progress, state)
        remedy = "Nothing of this run is saved, so give the same command again." if folder else ""
        if folder and folder.owns(names.SETTINGS):
            command = command_line("train", "--output", folder.destination, "--resume")
            remedy = f"To go on (from Python, with resume=True):\n  {command}"
        kind = InputError if isinstance(error, RewardFailed) else RunFailed
        raise kind(f"{error} {remedy}") from error.__cause__
