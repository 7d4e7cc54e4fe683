"""What `train` prints as its result: the plan of a dry run, or what a real one achieved."""

import io
import json
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from minilora.commands.evaluate import rows_held_out, shortened
from minilora.core.adapt import lora_layers
from minilora.core.device import DTYPE_NAMES, Device
from minilora.errors import InputError
from minilora.fast.attention import TiledPattern
from minilora.files import names
from minilora.files.adapter import why_merge
from minilora.models.decoder import Decoder
from minilora.models.generate import Sampling
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.checkpoint import best_evaluation, merit, past_run
from minilora.run.data import Datasets
from minilora.run.evaluation import add_scores, evaluate_means, first_metric, plan_scoring
from minilora.run.loaded import Loaded
from minilora.run.log import (
    curve,
    figures_text,
    held_out_curves,
    held_out_figures,
    shown,
    training_curves,
)
from minilora.run.plan import Plan
from minilora.run.prepare import count_parameters
from minilora.system.disk import Json, as_list
from minilora.system.memory import GIB, peak_memory
from minilora.system.terminal import chose, command_line, note, printable
from minilora.training.distributed import World
from minilora.training.objective import Objective

SAMPLE_TOKENS = 48
ALL_OVERFLOWED = "every step overflowed while the loss scale settled. Train for more --steps."


def in_columns(facts: Json) -> str:
    width = max(map(len, facts)) + 2
    return printable("\n".join(f"{name:<{width}}{value}" for name, value in facts.items()))


def print_plan(model: Decoder, config: Config, device: Device, steps: int, plan: Plan) -> None:
    trained, total = count_parameters(model)
    facts = {
        "parameters": total,
        "trainable": trained,
        "device": device.name,
        "dtype": DTYPE_NAMES[model.dtype],
        "master_dtype": config.master_dtype,
        "quant": config.quant,
        "attention": "tiled" if isinstance(model.pattern, TiledPattern) else model.pattern.kernel,
        "grad_scaler": model.dtype == torch.float16,
        "steps": steps,
        "micro_tokens": plan.micro_tokens,
        "checkpointing": plan.recomputed > 0,
        "recomputed_layers": plan.recomputed,
        **{f"{name}_gib": round(size / GIB, 3) for name, size in plan.uses.items()},
        "peak_gib": round(plan.peak / GIB, 3),
        "fits": plan.fits,
    }
    print(json.dumps(facts) if config.json else in_columns(facts))


def sample_prompts(loaded: Loaded, data: Datasets) -> list[list[int]]:
    """Examples up to their first answer, or the start of a plain text."""
    config = loaded.description.config
    if config.eval_fraction == 0:
        return []
    count = 3 if config.samples else 1  # Only the answers show whether a reward is being gamed.
    records = [first for first, *_ in (data.held_out or data.training).groups[:count]]
    return [one.ids[: one.prompt_length or min(32, len(one.ids) // 2)].tolist() for one in records]


def sample_answers(loaded: Loaded, data: Datasets) -> list[str]:
    sampling = Sampling(SAMPLE_TOKENS, batch_size=loaded.answers_at_once)
    answers = loaded.complete(sample_prompts(loaded, data), sampling)
    return [answer.text if answer.ended else f"{answer.text} [...]" for answer in answers]


def print_summary(
    loaded: Loaded,
    data: Datasets,
    steps: int,
    plan: Plan,
    progress: Json,
    world: World,
    folder: Path,
) -> None:
    """Sharded processes must all take part in what this computes."""
    answers = sample_answers(loaded, data)
    earlier = earlier_scores(loaded, plan.micro_tokens, world)
    if not world.first:
        return
    model = loaded.model
    history = progress["history"]
    step = history[-1]["step"]
    peak = peak_memory(model.device.type)
    if peak:
        chose("peak memory", f"{peak / GIB:.2f} GiB", f"planned {plan.peak / GIB:.2f}")
    if step < steps:
        note(f"Stopped at step {step}, as best/ had not improved for --patience steps.")
    best = progress["best"]
    last = best_evaluation(history[-1:], first_metric(plan.scoring))
    best_folder = folder / names.BEST if best and last and merit(best) > merit(last) else folder
    if best_folder != folder and best["step"] == 0:
        note("Warning: the model was best before training. Try a lower --lr, or fewer --epochs.")
    if reason := why_merge(model):
        merged = f"{folder.resolve()}-merged"
        command = command_line("merge", "--adapter", best_folder, "--output", merged)
        note(f"{reason} To serve it there, merge it:\n  {command}")

    result = {"output": str(folder), "best": str(best_folder), "steps": step, "eval_loss": None}
    lines = {}
    for name, points in training_curves(history).items():
        if name != "loss":
            lines[f"Sampled {name}"] = change(name, points[0][1], points[-1][1])
    for name, points in held_out_curves(history).items():
        result[f"eval_{name}"] = points[-1][1]
        lines[f"Held-out {name}"] = change(name, points[0][1], points[-1][1])
    for name, (before, after) in earlier.items():
        result[f"earlier_{name}"] = after
        lines[f"Earlier {name}"] = change(name, before, after)
    skipped = len(curve(history, "skipped"))
    if skipped == step:
        note(f"Warning: {ALL_OVERFLOWED}")
    if skipped or model.dtype == torch.float16:
        result["skipped_steps"] = skipped
        lines["Skipped"] = f"{skipped:,} of {step:,} steps overflowed, and were skipped"
    if loaded.description.config.json:
        print(json.dumps(result))
        return

    # An older checkpoint holds one answer, or none.
    befores = as_list(progress["answer_before"] or "")
    for prompt, before, after in zip(sample_prompts(loaded, data), befores, answers, strict=False):
        asked = shortened(loaded.tokenizer.decode(prompt))
        texts = {"Prompt": asked, "Answer before": before, "Answer after": after}
        print(in_columns({name: repr(text) for name, text in texts.items()}))
    option = "adapter" if lora_layers(model) else "model"
    lines[option.capitalize()] = str(folder)
    if best_folder != folder:
        figures = figures_text(held_out_figures(history, best["step"]))
        lines["Better"] = f"{best_folder}: step {best['step']} had held-out {figures}"
    print(in_columns(lines))
    weights = (f"--{option}", best_folder)
    if data.held_out:
        print(printable(f"See the worst rows:\n  {command_line('evaluate', *weights)}"))
    command = command_line("generate", *weights, "--prompt", "Your question")
    print(printable(f"Try it:\n  {command}"))


def change(name: str, before: float | None, after: float) -> str:
    return f"{shown(name, before)} before, {shown(name, after)} after"


def earlier_scores(loaded: Loaded, micro_tokens: int, world: World) -> dict[str, tuple]:
    """A run that goes on from another can unlearn its task, which the new rows would not show.

    So these are the figures of that run's held-out rows, as it logged them and as they are now.
    """
    config = loaded.description.config
    given = {"adapter": config.adapter} if config.adapter else {"model": config.model}
    run: Any = past_run(config.adapter or config.model)
    found: Any = None
    if run:
        try:
            with redirect_stderr(io.StringIO()):  # It would read as if of this run's rows.
                plugins = Plugins(family=loaded.description.plugins.family)
                description, examples = rows_held_out(run, given, plugins)
                found = description, examples, plan_scoring(examples, description)
        except InputError:
            note("The earlier run has no held-out rows that can be found and scored again.")
    if not all(world.gather(bool(found))):  # Another machine may not have the files.
        return {}
    description, examples, scoring = found
    now = {}
    had_own_objective = "objective" in run["stored"].get("plugins", ())
    if description.config.objective == "sft" and not had_own_objective:
        now = evaluate_means(loaded.model, Objective(), examples, micro_tokens, world)
    if scoring:
        add_scores(now, replace(loaded, description=description), scoring)
    then = held_out_figures(run["history"], run["step"])
    return {name: (then.get(name), value) for name, value in now.items()}
