"""What `train` prints as its result: the plan of a dry run, or what a real one achieved."""

import json
from pathlib import Path

import torch

from minilora.commands.hints import Caller
from minilora.data.tokenizer import readable
from minilora.formats.peft.serving import merged_beside, why_to_merge
from minilora.loading.loaded import Loaded
from minilora.system.disk import Json
from minilora.system.gpu_memory import peak_memory
from minilora.system.memory import GIB
from minilora.system.messages import chose, note, printable
from minilora.system.precision import NAMES
from minilora.training.diagnosis import diagnose
from minilora.training.history import (
    best_evaluation,
    curve,
    evaluations,
    held_out_curves,
    shown,
    skipped_steps,
)
from minilora.training.metrics import BUILT_IN
from minilora.training.plan import Plan
from minilora.training.report import count_parameters, prompt_to_try, sample_answer, sample_prompt
from minilora.training.results import result_kind
from minilora.training.setup.decide import Setup
from minilora.training.setup.start import add_trained_tokens

ALL_OVERFLOWED = "every step overflowed while the loss scale settled. Train for more --steps."


def print_plan(setup: Setup, plan: Plan) -> None:
    model = setup.skeleton.model
    add_trained_tokens(setup)
    trained, total = count_parameters(model)
    if setup.plugins.has_objective:
        note("What the objective loads for itself is added to the plan only in a real run.")
    facts = {
        "parameters": total,
        "trainable": trained,
        "device": setup.device.name,
        "dtype": NAMES[setup.precision.compute],
        "master_dtype": setup.config.master_dtype,
        "quant": setup.config.quant,
        "attention": model.pattern.kernel,
        "grad_scaler": setup.precision.needs_scaler,
        "steps": setup.hyper.steps,
        "micro_tokens": plan.micro_tokens,
        "checkpointing": plan.checkpointing > 0,
        "recomputed_layers": round(plan.checkpointing * len(model.layers)),
        **{f"{name}_gib": round(size / GIB, 3) for name, size in plan.uses.items()},
        "peak_gib": round(plan.peak / GIB, 3),
        "fits": plan.fits,
    }
    if setup.config.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name:<18}{value}")


def sample_prompt_of(setup: Setup) -> list[int]:
    return sample_prompt(setup.held_out if len(setup.held_out) else setup.examples)


def sample_answer_of(setup: Setup, loaded: Loaded) -> str | None:
    if setup.config.eval_fraction == 0:
        return None
    return sample_answer(loaded, sample_prompt_of(setup))


def print_summary(
    setup: Setup,
    plan: Plan,
    step: int,
    answer: str | None,
    earlier: dict[str, tuple],
    folder: Path,
    caller: Caller,
) -> None:
    print_notes(setup, plan, step)
    better = better_than_last(setup)
    best_folder = folder / "best" if better else folder
    needed = plugins_to_load(setup)
    cause = why_to_merge(setup.skeleton.model, setup.skeleton.adapter.replaced)
    if cause:
        command = caller.merge(best_folder, merged_beside(folder), needed)
        note(f"{cause} To serve it there, merge it:\n  {command}")
    if setup.config.json:
        result = {"output": str(folder), "best": str(best_folder), "steps": step}
        result |= {f"earlier_{name}": now for name, (_, now) in earlier.items()}
        print(json.dumps(result | last_figures(setup)))
        return

    kind = result_kind(setup.skeleton.model)
    option = "model" if kind == "model" else "adapter"
    lines = {}
    if answer is not None:
        prompt = readable(setup.description.tokenizer.decode(sample_prompt_of(setup)))
        lines["Prompt"] = repr(f"...{prompt[-300:]}" if len(prompt) > 300 else prompt)
        lines["Answer before"] = repr(setup.progress.answer_before or "")
        lines["Answer after"] = repr(answer)
    lines |= figure_lines(setup, step)
    for name, (then, now) in earlier.items():
        text = f"{shown(name, then)} before, {shown(name, now)} after"
        lines[f"Earlier {name}"] = f"{text}, on the rows that the earlier run held out"
    lines[option.capitalize()] = str(folder)
    if better:
        lines["Better"] = f"{best_folder}: {better}"
    width = max(13, *map(len, lines)) + 2
    for name, text in lines.items():
        print(printable(f"{name:<{width}}{text}"))

    evaluate = caller.evaluate(option, best_folder)
    if evaluate and len(setup.held_out):
        print(printable(f"See the worst rows:\n  {evaluate}"))
    print("Try it:")
    prompt = printable(prompt_to_try(setup.first_source, setup.description.form))
    print(printable(f"  {caller.generate(option, best_folder, prompt, needed)}"))


def plugins_to_load(setup: Setup) -> dict[str, str]:
    """The names of the plug-ins without which this run's result cannot be loaded."""
    is_custom = result_kind(setup.skeleton.model) == "custom adapter"
    roles = ("family", "layer") if is_custom else ("family",)
    return {role: name for role, name in setup.plugins.names().items() if role in roles}


def print_notes(setup: Setup, plan: Plan, step: int) -> None:
    history = setup.progress.history
    peak = peak_memory(setup.device.kind)
    if peak:
        beside = f"planned {plan.peak / GIB:.2f}"
        if setup.device.kind == "cuda":
            beside += f"; {torch.cuda.max_memory_reserved() / GIB:.2f} with torch's cache"
        chose("peak memory", f"{peak / GIB:.2f} GiB", beside)
    stopped_early = step < setup.hyper.steps
    if stopped_early:
        wanted = f"better {setup.first_metric}" if setup.first_metric else "lower held-out loss"
        note(f"Stopped at step {step}: no {wanted} for --patience steps.")
    if not curve(history, "grad_norm"):
        note(f"Warning: {ALL_OVERFLOWED}")
        return
    diagnosis = diagnose(history, setup.first_metric, stopped_early)
    if diagnosis:
        note(diagnosis)


def figure_lines(setup: Setup, step: int) -> dict[str, str]:
    history = setup.progress.history
    lines = {}
    for name, points in held_out_curves(history).items():
        last = points[-1].value
        text = f"{shown(name, points[0].value)} before, {shown(name, last)} after"
        if (
            setup.scoring
            and name in ("exact", "number")
            and BUILT_IN[name] in setup.scoring.metrics
        ):
            count = len(setup.scoring.questions)
            text += f": {round(last * count):,} of {count:,} answers are right"
        lines[f"Held-out {name}"] = text
    skipped = skipped_steps(history)
    scales = curve(history, "loss_scale")
    if skipped or setup.precision.needs_scaler:
        text = f"{skipped:,} of {step:,} steps overflowed, and were skipped"
        if scales:
            text += f"; the loss scale ended at {scales[-1].value:,.0f}"
        lines["Skipped"] = text
    return lines


def last_figures(setup: Setup) -> Json:
    history = setup.progress.history
    figures: Json = {"eval_loss": None}
    for name, points in held_out_curves(history).items():
        figures[f"eval_{name}"] = points[-1].value
    if skipped_steps(history) or setup.precision.needs_scaler:
        figures["skipped_steps"] = skipped_steps(history)
    return figures


def better_than_last(setup: Setup) -> str | None:
    """What best/ scored, if that is better than the last step."""
    progress = setup.progress
    metric = setup.first_metric
    found = evaluations(progress.history, metric)
    if not found:
        return None
    best = progress.kept or best_evaluation(progress.history, metric)
    if best.merit <= found[-1].merit:
        return None
    score = f" and {metric} {shown(metric, best.score)}" if metric else ""
    return f"step {best.step} had held-out loss {best.loss:.4f}{score}"
