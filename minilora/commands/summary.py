"""What `train` prints as its result: the plan of a dry run, or what a real one achieved."""

import json
from pathlib import Path

from minilora.commands.hints import Caller
from minilora.data.tokenizer import readable
from minilora.loading.loaded import Loaded
from minilora.system.memory import GIB, peak_memory
from minilora.system.messages import chose, note, printable
from minilora.system.precision import NAMES
from minilora.training.history import best_evaluation, curve
from minilora.training.plan import Plan
from minilora.training.report import count_parameters, prompt_to_try, sample_answer, sample_prompt
from minilora.training.results import result_kind
from minilora.training.setup.decide import Setup
from minilora.training.setup.start import add_trained_tokens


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
        "checkpointing": plan.checkpointing,
        **{f"{name}_gib": round(size / GIB, 3) for name, size in plan.uses.items()},
        "peak_gib": round(plan.peak / GIB, 3),
        "fits": plan.fits,
    }
    if setup.config.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name:<17}{value}")


def sample_prompt_of(setup: Setup) -> list[int]:
    return sample_prompt(setup.held_out if len(setup.held_out) else setup.examples)


def sample_answer_of(setup: Setup, loaded: Loaded) -> str | None:
    if setup.config.eval_fraction == 0:
        return None
    return sample_answer(loaded, sample_prompt_of(setup))


def print_summary(
    setup: Setup, plan: Plan, step: int, answer: str | None, folder: Path, caller: Caller
) -> None:
    progress = setup.progress
    peak = peak_memory(setup.device.kind)
    if peak:
        chose("peak memory", f"{peak / GIB:.2f} GiB", f"planned {plan.peak / GIB:.2f}")
    if step < setup.hyper.steps:
        note(f"Stopped at step {step}: no lower held-out loss for --patience steps.")
    if not curve(progress.history, "grad_norm"):
        note("Warning: every step overflowed while the loss scale settled. Train for longer.")

    kind = result_kind(setup.skeleton.model)
    option = "model" if kind == "model" else "adapter"
    lines = {}
    losses = [point.value for point in curve(progress.history, "eval_loss")]
    if losses:
        lines["Held-out loss"] = f"{losses[0]:.4f} before, {losses[-1]:.4f} after"
    if answer is not None:
        prompt = readable(setup.description.tokenizer.decode(sample_prompt_of(setup)))
        lines["Prompt"] = repr(f"...{prompt[-300:]}" if len(prompt) > 300 else prompt)
        lines["Answer before"] = repr(progress.answer_before or "")
        lines["Answer after"] = repr(answer)
    lines[option.capitalize()] = str(folder)
    best_folder = folder
    if losses:
        best = progress.kept or best_evaluation(progress.history)
        if best.value < losses[-1]:
            best_folder = folder / "best"
            lines["Better"] = f"{best_folder}: step {best.step} had held-out loss {best.value:.4f}"

    if setup.config.json:
        result = {"output": str(folder), "best": str(best_folder), "steps": step}
        print(json.dumps(result | {"eval_loss": losses[-1] if losses else None}))
        return
    for name, text in lines.items():
        print(printable(f"{name:<15}{text}"))
    to_load = ("family", "layer") if kind == "custom adapter" else ("family",)
    needed = {role: name for role, name in setup.plugins.names().items() if role in to_load}
    print("Try it:")
    prompt = printable(prompt_to_try(setup.first_source, setup.description.form))
    print(printable(f"  {caller.generate(option, best_folder, prompt, needed)}"))
