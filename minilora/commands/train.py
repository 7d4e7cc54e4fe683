"""`train`: decide, plan, load, step to the end, and say what came of it."""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minilora.commands.earlier import earlier_scores
from minilora.commands.hints import Caller
from minilora.commands.summary import ALL_OVERFLOWED, print_plan, print_summary, sample_answer_of
from minilora.errors import RunFailed, WriteFailed
from minilora.formats.run_folder import names
from minilora.formats.run_folder.claim import claim
from minilora.formats.run_folder.owner import Folder, NameTaken
from minilora.loading.loaded import Loaded
from minilora.loading.saving import output_request
from minilora.options.config import Config
from minilora.system.device import Device, as_the_weakest, choose_device
from minilora.system.disk import Json
from minilora.system.gpu_memory import managing_memory
from minilora.system.memory import is_out_of_memory
from minilora.system.messages import chose, note
from minilora.system.precision import using_tf32
from minilora.system.signals import catching_signals
from minilora.training.checkpoint import save_checkpoint
from minilora.training.distributed import World, join
from minilora.training.evaluation import evaluate_means
from minilora.training.history import curve, ends_in_evaluation
from minilora.training.log import check_tracker, open_log
from minilora.training.loop import train_steps
from minilora.training.monitor import Monitor
from minilora.training.new_tokens import warn_if_unlearnt
from minilora.training.plan import Plan
from minilora.training.plugins import Plugins
from minilora.training.scoring import held_out_scores, joined
from minilora.training.setup.decide import Setup, set_up
from minilora.training.setup.fit import (
    Budget,
    advice,
    does_not_fit,
    find_remedy,
    length_that_fits,
    plan_memory,
    suggest_int8_products,
    take_budget,
)
from minilora.training.setup.outputs import begin_results
from minilora.training.setup.start import start, tokens_to_learn
from minilora.training.state import TrainState


@dataclass(frozen=True)
class Result:
    folder: Path | None  # A dry run has none.
    history: list[Json]  # the lines of metrics.jsonl


def train(config: Config, plugins: Plugins, caller: Caller) -> Result:
    check_tracker(config.report_to)
    own = choose_device(config.device, planning=config.dry_run)
    with join(own, config.shard, config.dry_run) as world, using_tf32(config.tf32):
        devices = world.gather(own)
        if any(as_the_weakest(other, devices) != other for other in devices):
            note("The processes' devices differ, so all choose as the weakest would.")
        device = as_the_weakest(own, devices)
        writes = world.first and not config.dry_run
        with claim(output_request(config)) if writes else nullcontext() as folder:
            return plan_and_run(config, plugins, device, world, folder, caller)


def plan_and_run(
    config: Config,
    plugins: Plugins,
    device: Device,
    world: World,
    folder: Folder | None,
    caller: Caller,
) -> Result:
    setup = set_up(config, plugins, device, world, folder)
    budget = take_budget(setup)
    plan = plan_memory(setup, budget)
    # A run that is resumed or repeated keeps its rows, and --max-length cuts long ones.
    may_skip = not (plan.fits or config.max_length or config.row_limit)
    length = length_that_fits(setup, budget) if may_skip else None
    if length:
        chose("length", f"up to {length:,} tokens", "longer rows do not fit, so all are read again")
        setup = set_up(replace(config, row_limit=length), plugins, device, world, folder)
        budget = take_budget(setup)
        plan = plan_memory(setup, budget)
    refusal = None if plan.fits else does_not_fit(setup, plan, find_remedy(setup, budget))
    if setup.config.dry_run and setup.world.first:
        print_plan(setup, plan)
    if refusal:
        raise refusal
    suggest_int8_products(setup)
    if setup.config.dry_run:
        return Result(None, [])
    with managing_memory(setup.device, setup.config.max_memory):
        return load_and_run(setup, budget, plan, folder, caller)


def load_and_run(
    setup: Setup, budget: Budget, plan: Plan, folder: Folder | None, caller: Caller
) -> Result:
    destination = setup.world.from_first(folder.destination if folder else Path())
    try:
        loaded, state, plan = start(setup, budget, plan)
        with catching_signals() as signals:
            cause = run_steps(setup, loaded, state, plan, folder, signals)
            if cause and folder:
                raise RunFailed(f"{cause} {way_on(folder, caller)}")
            if cause:
                raise RunFailed(cause)
            answer = sample_answer_of(setup, loaded)  # Sharded processes must all take part.
            warn_if_unlearnt(loaded.model, setup.examples, tokens_to_learn(setup))
            earlier = earlier_scores(setup, loaded, plan)
            if folder:
                print_summary(setup, plan, state.step, answer, earlier, destination, caller)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunFailed) or not is_out_of_memory(error):
            raise
        raise RunFailed(f"Out of memory. {advice(budget)}") from None
    return Result(destination, setup.progress.history)


def way_on(folder: Folder, caller: Caller) -> str:
    # With nothing of this run to go on from, --resume would take up the earlier one.
    if not folder.owns(names.CHECKPOINT if folder.replaces else names.SETTINGS):
        return "Nothing of this run is saved, so give the same command again."
    return f"To go on:\n  {caller.resume(folder.destination)}"


def run_steps(
    setup: Setup,
    loaded: Loaded,
    state: TrainState,
    plan: Plan,
    folder: Folder | None,
    signals: list[int],
) -> str | None:
    """It returns why the run stopped early, or None if it finished. Either way it is saved."""
    world = setup.world
    progress = setup.progress
    history = progress.history
    objective = setup.plugins.objective
    steps = setup.hyper.steps

    def evaluate() -> dict[str, float]:
        means = evaluate_means(state.model, objective, setup.held_out, state.micro_tokens, world)
        if not setup.scoring or not math.isfinite(means["loss"]):
            return means
        return joined(means, held_out_scores(loaded, setup.scoring, plan.answers_at_once, world))

    try:
        results = begin_results(setup, loaded, folder) if folder else None
        if state.step == 0:
            progress.answer_before = sample_answer_of(setup, loaded)
        with open_log(folder, history, steps, setup.config.report_to, asdict(setup.config)) as log:
            monitor = Monitor(
                state=state,
                history=history,
                intervals=setup.intervals,
                evaluate=evaluate if len(setup.held_out) else None,
                metric=setup.first_metric,
                asked_to_stop=lambda: any(world.gather(bool(signals))),
                log=log,
                results=results,
            )
            finished = monitor.run(
                train_steps(state, objective, setup.examples, setup.hyper, world)
            )
        if finished and setup.config.dtype == "auto" and not curve(history, "grad_norm"):
            raise RunFailed(f"Nothing was learnt: {ALL_OVERFLOWED}")
        if folder and finished:  # A stopped run stays beside the result that it is to replace.
            folder.publish()
    except WriteFailed as error:
        return str(error)
    except NameTaken as error:
        # The user took a name while the run went on. The steps so far must not be lost for that.
        if ends_in_evaluation(history):
            history.pop()  # The resumed run evaluates again, and can save best/ then.
        if history and folder:
            save_checkpoint(folder, progress, state)
        return str(error)
    if world.from_first(finished):  # The other processes wait here until all is saved.
        return None
    return f"Stopped after step {state.step}, and saved."
