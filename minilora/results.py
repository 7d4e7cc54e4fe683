"""What a run leaves behind: its settings, and its weights with a model card."""

from dataclasses import replace
from pathlib import Path

from minilora.config import to_toml
from minilora.disk import write_text
from minilora.lora import lora_layers
from minilora.merge import write_model
from minilora.output import CARD_MARK, clear, results, staged
from minilora.precision import NAMES
from minilora.run import Run

CARD = f"""---
pipeline_tag: text-generation
library_name: {{library}}
{{base}}---

# {{title}}

Trained {CARD_MARK}. Try it with `minilora generate {{option}} FOLDER`.

| | |
|---|---|
{{table}}
"""


def absolute(path: str) -> str:
    return path if path.startswith("hf://") else str(Path(path).expanduser().resolve())


def save_settings(run: Run) -> None:
    """Clear the folder for a new run, and write a run.toml that means the same from anywhere."""
    if run.folder is None:
        return
    if not run.progress.step:
        clear(run.folder)
    config, template = run.config, run.config.chat_template
    config = replace(
        config,
        data=tuple(map(absolute, config.data)),
        eval_data=tuple(map(absolute, config.eval_data)),
        chat_template=template if template in (None, "model", "none") else absolute(str(template)),
        output=absolute(str(run.folder)),
    )
    write_text(run.folder / "run.toml", to_toml(config))


def save_weights(run: Run, best: bool = False) -> None:
    """The card goes with the weights to share: best/, or the last ones if none are held out."""
    if run.folder is None:
        return
    folder = run.folder / "best" if best else run.folder
    with staged(folder) as aside:
        if lora_layers(run.parts.model):
            run.parts.save_adapter(aside)
        else:
            write_model(aside, run.parts, run.precision.master)
        readme = folder / "README.md"
        if (best or not len(run.held_out)) and (not readme.exists() or readme in results(folder)):
            write_text(aside / readme.name, model_card(run))


def model_card(run: Run) -> str:
    """For the Hub, so it names files and folders but holds no path."""
    config, repo, layers = run.config, run.parts.repo, lora_layers(run.parts.model)
    base = Path(repo.name).name if repo.local else repo.name
    data = [name if name.startswith("hf://") else Path(name).name for name in config.data]
    facts = {
        "Base model": base,
        "Data": ", ".join(data) or "minilora's bundled, model-written sample",
        "Examples": f"{len(run.examples):,} trained on, {len(run.held_out):,} held out",
        "Steps": f"{run.progress.step:,} of {run.steps:,}, batch size {config.batch_size}",
        "Optimiser": f"{config.optimizer}, rate {config.lr:g}, {config.schedule} schedule",
        "Precision": f"{NAMES[run.precision.compute]}, quantisation {config.quant}",
    }
    if layers:
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
        shape = f"rank {config.rank}, alpha {config.alpha}, dropout {config.dropout}"
        facts["LoRA"] = f"{shape}; {names}"
    if config.unfreeze:
        facts["Trained whole"] = ", ".join(config.unfreeze)
    for name, key in (("Training loss", "loss"), ("Held-out loss", "eval_loss")):
        if points := run.progress.curve(key):
            (_, first), (step, last) = points[0], points[-1]
            facts[name] = f"{first:.4f} at first, {last:.4f} at step {step}"
    kind, option = ("A LoRA adapter for", "--adapter") if layers else ("A fine-tune of", "--model")
    return CARD.format(
        library="peft" if layers else "transformers",
        base="" if repo.local else f"base_model: {base}\n",
        title=f"{kind} {base}",
        table="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
        option=option,
    )
