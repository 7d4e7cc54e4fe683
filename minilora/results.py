"""What a run leaves behind: its settings, and its weights with a model card."""

import tomllib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from minilora.best import best_files, write_best_record
from minilora.config import Config, to_toml
from minilora.disk import read_json, read_text, write_json, write_text
from minilora.folder import names
from minilora.folder.owner import Folder
from minilora.lora import lora_layers
from minilora.merge import write_model
from minilora.messages import InputError
from minilora.precision import NAMES
from minilora.run import Run
from minilora.settings import with_absolute_paths

CARD = """---
pipeline_tag: text-generation
library_name: {library}
{base}---

# {title}

Trained with minilora. Try it with `minilora generate {option} FOLDER`.

| | |
|---|---|
{table}
"""


def prepare_folder(run: Run) -> None:
    """A run's first writes. They wait until nothing is left to refuse."""
    folder, progress = run.folder, run.progress
    if folder is None:
        return
    if not run.config.resume:
        folder.clear()  # an earlier result is not in here: a replacement has a folder of its own
        folder.replacement().clear()
    if progress.kept and not folder.owns(names.BEST_RECORD):
        with folder.staged() as staging:  # before metrics.jsonl, its only witness, is rewritten
            write_best_record(staging, *progress.kept, progress.origin())
    save_settings(folder, run.config)
    point_best_at_base(folder, run)


def save_settings(folder: Folder, config: Config) -> None:
    """Write a run.toml that means the same from anywhere."""
    settings = asdict(config) | {"output": str(folder.destination)}
    text = to_toml(Config(**with_absolute_paths(settings)))
    named = folder.replaces or folder
    if named.owns(names.SETTINGS):
        # If the user's edited file says the same, it is kept with its comments.
        with suppress(InputError, tomllib.TOMLDecodeError):
            earlier = read_text(named.path / names.SETTINGS)
            if tomllib.loads(earlier) == tomllib.loads(text):
                text = earlier
    folder.write(names.SETTINGS, text)


def point_best_at_base(folder: Folder, run: Run) -> None:
    """The base may have moved since best/ was saved, and best/ may never be saved again."""
    name = f"{names.BEST}/adapter_config.json"
    if not folder.owns(name):
        return
    saved = read_json(folder.path / name)
    base = {"base_model_name_or_path": run.parts.repo.name, "revision": run.parts.repo.revision}
    if saved | base != saved:
        with folder.staged() as staging:
            write_json(staging / name, saved | base)


def write_weights(run: Run, place: Path, card: bool) -> None:
    if lora_layers(run.parts.model):
        run.parts.save_adapter(place)
    else:
        write_model(place, run.parts, run.precision.master)
    if card:
        write_text(place / names.CARD, model_card(run))


def save_weights(run: Run) -> None:
    """The card goes with the weights to share: best/, or these if no rows are held out."""
    if run.folder:
        with run.folder.staged() as staging:
            write_weights(run, staging, card=not len(run.held_out))


def save_if_best(run: Run, loss: float) -> None:
    """Keep the weights in best/, if `loss` is the lowest held-out loss yet."""
    progress = run.progress
    if run.folder is None or progress.best() != (progress.step, loss):
        return
    if progress.kept and progress.kept[1] < loss:  # a resumed run is still catching up with best/
        return
    with run.folder.staged(replacing=best_files(run.folder)) as staging:
        write_weights(run, staging / names.BEST, card=True)
        write_best_record(staging, progress.step, loss, progress.origin())
    progress.kept = progress.step, loss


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
        targets = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
        shape = f"rank {config.rank}, alpha {config.alpha}, dropout {config.dropout}"
        facts["LoRA"] = f"{shape}; {targets}"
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
