"""What a run leaves behind: its weights with a model card, and the closing summary."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from minilora.adapter import save_adapter
from minilora.assemble import Assembly
from minilora.data.chat import Format, readable
from minilora.data.patterns import Pattern
from minilora.data.shapes import read_prompt
from minilora.disk import write_text
from minilora.generate import complete
from minilora.log import curve
from minilora.lora import lora_layers
from minilora.merge import write_model
from minilora.messages import note
from minilora.output import CARD_MARK, results
from minilora.precision import NAMES
from minilora.run import Run
from minilora.settings import write_record

CARD = f"""---
pipeline_tag: text-generation
library_name: {{library}}
---

# {{title}}

Trained {CARD_MARK}. Try it with `minilora generate {{option}} FOLDER`.

| | |
|---|---|
{{table}}
"""


def save_with_format(folder: Path, parts: Assembly, form: Format) -> None:
    """An adapter, with all that it takes to use it as it was trained."""
    write_record(folder, form, parts.model.stored_vocab)
    if not parts.own_tokenizer:
        parts.tokenizer.save(folder, parts.tokenizer.chat_template)
    save_adapter(parts.model, folder, parts.repo.name, parts.repo.revision)


def save_weights(folder: Path, run: Run, card: bool) -> None:
    if lora_layers(run.parts.model):
        save_with_format(folder, run.parts, run.form)
    else:
        write_model(folder, run.parts, run.form, run.precision.master)
    readme = folder / "README.md"
    if card and (not readme.exists() or readme in results(folder)):
        write_text(readme, model_card(run))


def model_card(run: Run) -> str:
    """For the Hub, so it names files and folders but holds no path."""
    config, repo, layers = run.config, run.parts.repo, lora_layers(run.parts.model)
    base = Path(repo.name).name if repo.local else repo.name
    data = [name if name.startswith("hf://") else Path(name).name for name in config.data]
    facts = {
        "Base model": base,
        "Data": ", ".join(data) or "minilora's bundled, model-written sample",
        "Examples": f"{len(run.examples):,} trained on, {len(run.held_out):,} held out",
        "Steps": f"{run.step:,} of {run.steps:,}, batch size {config.batch_size}",
        "Optimiser": f"{config.optimizer}, rate {config.lr:g}, {config.schedule} schedule",
        "Precision": f"{NAMES[run.precision.compute]}, quantisation {config.quant}",
    }
    if layers:
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
        facts["LoRA"] = (
            f"rank {config.rank}, alpha {config.alpha}, dropout {config.dropout}; {names}"
        )
    if config.unfreeze:
        facts["Trained whole"] = ", ".join(config.unfreeze)
    for name, key in (("Training loss", "loss"), ("Held-out loss", "eval_loss")):
        if points := curve(run.history, key):
            facts[name] = (
                f"{points[0][1]:.4f} at first, {points[-1][1]:.4f} at step {points[-1][0]}"
            )
    kind, option = ("A LoRA adapter for", "--adapter") if layers else ("A fine-tune of", "--model")
    return CARD.format(
        library=("peft" if layers else "transformers") + f"\nbase_model: {base}" * (not repo.local),
        title=f"{kind} {base}",
        table="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
        option=option,
    )


def sample_prompt(run: Run) -> list[int]:
    """A held-out example up to its first answer, or the start of a plain text."""
    examples = run.held_out if len(run.held_out) else run.examples
    ids = examples[0].ids
    return ids[: examples.prompt_lengths[0] or min(32, len(ids) // 2)]


def sample_answer(run: Run) -> str | None:
    if run.config.eval_fraction == 0:
        return None
    greedy = replace(run.config, max_new_tokens=48, temperature=0)
    ((text, ended),) = complete(run.parts.model, run.form, [sample_prompt(run)], greedy)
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


def summarise(folder: Path, run: Run, answer_after: str | None) -> None:
    losses, chosen, lines = curve(run.history, "eval_loss"), folder, []
    adapter = bool(lora_layers(run.parts.model))
    if run.step < run.steps:
        note(f"Stopped at step {run.step}: no lower held-out loss for --patience steps.")
    if not curve(run.history, "grad_norm"):
        note("Warning: every step overflowed while the loss scale settled. Train for longer.")
    if losses:
        lines.append(f"Held-out loss  {losses[0][1]:.4f} before, {losses[-1][1]:.4f} after")
    if answer_after is not None:
        prompt = readable(run.form.tokenizer.decode(sample_prompt(run)))
        shown = {"Prompt": "..." * (len(prompt) > 300) + prompt[-300:]}
        shown |= {"Answer before": run.answer_before or "", "Answer after": answer_after}
        lines += [f"{name:<15}{text!r}" for name, text in shown.items()]
    lines.append(f"{'Adapter' if adapter else 'Model':<15}{folder}")
    if losses and (best := min(losses, key=lambda point: point[1]))[1] < losses[-1][1]:
        chosen = folder / "best"
        lines.append(f"{'Better':<15}{chosen}: step {best[0]} had held-out loss {best[1]:.4f}")
    option = "--adapter" if adapter else "--model"
    lines += ["Try it:", "  " + command("generate", option, chosen, "--prompt", first_prompt(run))]
    result = {"output": str(folder), "best": str(chosen), "steps": run.step}
    final = {"eval_loss": losses[-1][1] if losses else None}
    print(json.dumps(result | final) if run.config.json else "\n".join(lines))
