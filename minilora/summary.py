"""What `train` prints as its result: the plan of a dry run, or what a real one achieved."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from minilora.data.chat import readable
from minilora.data.patterns import Pattern
from minilora.data.shapes import read_prompt
from minilora.device import GIB, peak_memory
from minilora.generate import complete
from minilora.lora import lora_layers
from minilora.messages import chose, note
from minilora.plan import Plan
from minilora.precision import NAMES
from minilora.run import Run
from minilora.start import add_token_rows, count_parameters


def show_plan(run: Run, plan: Plan) -> None:
    add_token_rows(run)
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


def sample_prompt(run: Run) -> list[int]:
    """A held-out example up to its first answer, or the start of a plain text."""
    examples = run.held_out if len(run.held_out) else run.examples
    ids = examples[0].ids
    return ids[: examples.prompt_lengths[0] or min(32, len(ids) // 2)]


def sample_answer(run: Run) -> str | None:
    if run.config.eval_fraction == 0:
        return None
    greedy = replace(run.config, max_new_tokens=48, temperature=0)
    ((text, ended),) = complete(run.parts.model, run.parts.form, [sample_prompt(run)], greedy)
    return text if ended else f"{text} [...]"


def command(name: str, *arguments: object) -> str:
    """A command line, in the form in which this process was started."""
    start, script = ["minilora", name], Path(sys.argv[0]).with_name(f"{name}.py")
    if script.parent.name == "scripts" and script.exists():
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        start = [python.removeprefix(os.getcwd() + os.sep), str(script)]
    return shlex.join([*start, *map(str, arguments)])


def first_prompt(run: Run) -> str:
    """Something to ask the result: the start of the data's first prompt."""
    row, shape = run.source.first, run.source.shape
    if isinstance(shape.prompt, Pattern):
        text = next(filter(None, shape.prompt.cells(row)), "")
    elif shape.prompt or shape.text:
        content = read_prompt(row, shape, str)
        text = content[:60] if isinstance(content, str) else content.messages[-1]["content"]
    else:
        text = ""
    return " ".join(text.split())[:200].lstrip("- ") or "Hello"


def summarise(run: Run, plan: Plan) -> None:
    answer = sample_answer(run)  # on every process, since sharded ones fetch each layer together
    if run.folder is None:
        return
    progress, folder, lines = run.progress, run.folder.destination, []
    losses, chosen = progress.curve("eval_loss"), folder
    kind = "adapter" if lora_layers(run.parts.model) else "model"
    if peak := peak_memory(run.device):
        chose("peak memory", f"{peak / GIB:.2f} GiB", f"planned {plan.peak / GIB:.2f}")
    if progress.step < run.steps:
        note(f"Stopped at step {progress.step}: no lower held-out loss for --patience steps.")
    if not progress.curve("grad_norm"):
        note("Warning: every step overflowed while the loss scale settled. Train for longer.")
    if losses:
        lines.append(f"Held-out loss  {losses[0][1]:.4f} before, {losses[-1][1]:.4f} after")
    if answer is not None:
        prompt = readable(run.parts.tokenizer.decode(sample_prompt(run)))
        shown = {"Prompt": f"...{prompt[-300:]}" if len(prompt) > 300 else prompt}
        shown |= {"Answer before": progress.answer_before or "", "Answer after": answer}
        lines += [f"{name:<15}{text!r}" for name, text in shown.items()]
    lines.append(f"{kind.capitalize():<15}{folder}")
    if losses and (best := progress.kept or progress.best())[1] < losses[-1][1]:
        chosen = folder / "best"
        lines.append(f"{'Better':<15}{chosen}: step {best[0]} had held-out loss {best[1]:.4f}")
    try_it = command("generate", f"--{kind}", chosen, "--prompt", first_prompt(run))
    lines += ["Try it:", f"  {try_it}"]
    result = {"output": str(folder), "best": str(chosen), "steps": progress.step}
    final = {"eval_loss": losses[-1][1] if losses else None}
    print(json.dumps(result | final) if run.config.json else "\n".join(lines))
