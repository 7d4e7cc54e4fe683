"""What a run writes into its folder beside the checkpoint: its settings, and its weights."""

import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from minilora.core.adapt import lora_layers
from minilora.core.device import DTYPES
from minilora.errors import InputError
from minilora.files import names
from minilora.files.adapter import needs_its_class
from minilora.files.folder import Folder
from minilora.files.record import FORMAT_VERSION
from minilora.options.sources import with_absolute_paths
from minilora.options.toml_file import to_toml
from minilora.run.checkpoint import ORIGIN, best_evaluation, merit
from minilora.run.describe import Description
from minilora.run.loaded import Loaded
from minilora.run.log import figures_text, held_out_figures
from minilora.system.disk import Json, read_json, read_text, write_json, write_text

CARD_TEXT = """---
pipeline_tag: text-generation
library_name: {library}
{base_line}---

# {title} {base}

Trained with minilora. Try it with `minilora generate {option} FOLDER`.{with_peft}

| | |
|---|---|
{table}
"""
# The class whose modules have the adapter's paths. With another, the adapter would have no effect.
# Mistral Small's config does not say that it is untied, and PEFT would then tie new tokens' rows.
WITH_PEFT = {
    "model.": " With PEFT, call `PeftModel.from_pretrained("
    "AutoModelForCausalLM.from_pretrained(BASE), FOLDER)`.",
    "model.language_model.": " With PEFT, call `PeftModel.from_pretrained("
    "AutoModelForImageTextToText.from_pretrained(BASE, tie_word_embeddings={.stored_tied}), "
    "FOLDER)`.",
}
# The settings that a card lists. It is meant for the Hub, so it holds no path.
# fmt: off
ON_THE_CARD = (
    "objective", "reward", "samples", "rank", "alpha", "dropout", "targets", "layers", "unfreeze",
    "quant", "optimizer", "lr", "schedule", "batch_size",
)
# fmt: on
# All that Markdown, a table or HTML could take for markup. Inside a word, `_` is none.
MARKUP = re.compile(r"[^\w .,:;%()/=+'-]|(?<![^\W_])_|_(?![^\W_])")


def begin_results(folder: Folder, description: Description, progress: Json) -> None:
    """A run's first writes. They wait until nothing is left to refuse."""
    config = description.config
    if not config.resume:
        folder.clear()  # No earlier result is in here, as a replacement has its own folder.
    if progress["best"]:
        # Perhaps only metrics.jsonl tells what best/ holds, and that is about to be written anew.
        with folder.staged() as staging:
            write_best_record(staging, progress)
            # The base may have moved since, and best/ may never be saved again.
            name = f"{names.BEST}/adapter_config.json"
            if folder.owns(name):
                base = {"base_model_name_or_path": config.model, "revision": description.commit}
                write_json(staging / name, read_json(folder.path / name) | base)

    # With absolute paths and a commit, run.toml means the same from any folder and at any time.
    text = to_toml(with_absolute_paths(replace(config, revision=description.commit)))
    with suppress(InputError, tomllib.TOMLDecodeError):
        earlier = read_text(folder.destination / names.SETTINGS, guess=True)
        if tomllib.loads(earlier) == tomllib.loads(text):
            text = earlier  # The user's edited file says the same, so it keeps its comments.
    folder.write(names.SETTINGS, text)


def write_best_record(staging: Path, progress: Json) -> None:
    origin = {part: progress[part] for part in ORIGIN}
    record = {"format_version": FORMAT_VERSION, **progress["best"], "origin": origin}
    write_json(staging / names.BEST_RECORD, record)


def save_if_best(folder: Folder, loaded: Loaded, progress: Json, metric: str | None) -> None:
    """Keep the weights in best/, if the evaluation that has just ended is the best yet."""
    now = best_evaluation(progress["history"], metric)
    if not now or now["step"] != progress["history"][-1]["step"]:
        return
    if progress["best"] and merit(progress["best"]) > merit(now):
        return  # A resumed run is still catching up with its best/.
    old_files = [name for name in folder.files if name.startswith(f"{names.BEST}/")]
    with folder.staged(replacing=old_files) as staging:
        write_result(staging / names.BEST, loaded)
        write_text(staging / names.BEST / names.CARD, model_card(loaded, progress))
        write_best_record(staging, progress | {"best": now})
    progress["best"] = now


def save_last(folder: Folder, loaded: Loaded, progress: Json) -> None:
    with folder.staged() as staging:
        write_result(staging, loaded)
        if not progress["held_out"]["count"]:  # Otherwise best/ has the weights to share.
            write_text(staging / names.CARD, model_card(loaded, progress))


def write_result(place: Path, loaded: Loaded) -> None:
    if lora_layers(loaded.model):
        loaded.write_adapter(place)
    else:
        master = DTYPES[loaded.description.config.master_dtype]
        loaded.write_model(place, master, loaded.model.layers)


def model_card(loaded: Loaded, progress: Json) -> str:
    config = loaded.description.config
    history = progress["history"]
    step = history[-1]["step"]
    layers = lora_layers(loaded.model).values()
    is_local = Path(config.model).is_absolute()
    base = Path(config.model).name if is_local else config.model
    files = [name if name.startswith("hf://") else Path(name).name for name in config.data]
    facts = {
        "Base model": base,
        "Data": files or "minilora's bundled, model-written sample",
        **{name: getattr(config, name) for name in ON_THE_CARD},
        **(config.plugins or {}),
        "Weights": f"after step {step:,}, in {progress['dtype']}",
        "Held out": figures_text(held_out_figures(history, step)),
    }
    library = "minilora" if needs_its_class(layers) else "peft"
    library = library if layers else "transformers"
    return CARD_TEXT.format(
        library=library,
        with_peft=WITH_PEFT[loaded.model.peft_root].format(loaded.model) * (library == "peft"),
        base_line="" if is_local else f"base_model: {base}\n",
        title="A LoRA adapter for" if layers else "A fine-tune of",
        base=without_markup(base),
        option="--adapter" if layers else "--model",
        table="\n".join(
            f"| {name} | {without_markup(value)} |" for name, value in facts.items() if value
        ),
    )


def without_markup(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return MARKUP.sub(lambda found: f"&#{ord(found[0])};", str(value))
