"""A run's progress: all that it needs to go on exactly where it was, and to stay the same run.

The progress is one dict, and with the train state in it, that dict is the checkpoint. Data order
and dropout follow from the seed and the step, so no generator state is stored.
"""

import json
import math
import zipfile
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from minilora.core.adapt import changing_weights
from minilora.data.examples import Examples
from minilora.errors import InputError, reading
from minilora.files import names
from minilora.files.folder import Folder, finish_last_save
from minilora.files.record import FORMAT_VERSION, check_version
from minilora.files.unlisted import is_run
from minilora.models.decoder import Decoder
from minilora.options.config import OPTIONS, STORED_ONLY, Config, check_all, flag
from minilora.options.toml_file import migrated, read_toml
from minilora.run.log import curve, last_step
from minilora.system.disk import Json, read_json
from minilora.system.memory import peak_memory
from minilora.system.terminal import note
from minilora.training.loop import TrainState
from minilora.training.optimizer import page_again

# fmt: off
MAY_CHANGE = {
    # These change at most the rounding and the dropout masks.
    "device", "attention", "micro_tokens", "checkpointing", "max_memory", "shard", "compile",
    "tf32", "eval_every", "save_every", "patience", "report_to", "output", "resume", "overwrite",
    "dry_run", "json",
    # Files may move. What is compared is their content, or the tokens that they give.
    "model", "revision", "data", "eval_data", "encoding", "chat_template", "tokenizer",
    "ignore_columns",
}
# Saving a model again can change these keys of its config.json, and none changes its layers.
HARMLESS_CONFIG = {
    "_name_or_path", "architectures", "auto_map", "transformers_version", "use_cache", "dtype",
    "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config",
    "text_config", "vision_config",  # The first one's keys are compared one by one.
}
# fmt: on
# What a run chose for itself when it began, it does not choose again.
DECIDED = ("lr", "epochs", "metric", "quant", "ignore_columns", "split_seed", *STORED_ONLY)
# These parts of the progress say which run it is. The record of best/ holds them too.
ORIGIN = ("settings", "data", "base", "adapter", "date", "dtype", "held_out", "shared")
# What it means if such a part differs on a resume, and the remedy.
CHANGES = {
    "settings": "its settings changed: {}. Drop those flags, and give any plug-ins as it had them",
    "data": "its {} data changed. Restore the files, the chat template and the tokenizer",
    "base": "its base model changed, in {}. Give the original as --model",
    "adapter": "the adapter that it started from has changed. Give the original as --adapter",
}
CORRECTED = (
    "This run is from an older minilora, and its rows now give other tokens, so today's are used. "
    "CHANGELOG.md lists what was corrected. An edit to its files would show in the same way."
)


def new_progress() -> Json:
    return {
        "settings": {},
        "data": {},  # fingerprints of the examples
        "base": {},  # its Hub commit, fingerprint and config.json
        "adapter": {},  # fingerprints of the one that the run started from
        "date": None,  # Some chat templates write it.
        "dtype": None,
        "held_out": {},  # how many rows, and a fingerprint of their cells
        "shared": {},  # the system text and tools that an adapter brought
        "history": [],
        "split": None,  # the slots in a pass, and the share of the layers that is recomputed
        "untrained": [],  # the tokens that the base never learnt
        "answer_before": None,
        "peak_memory": 0,  # bytes, also before a resume
        "start_weights": {},  # what an objective saw
        # The step, loss and score of best/. That can be ahead of the checkpoint, so it has a
        # record of its own.
        "best": None,
    }


def save_checkpoint(folder: Folder, progress: Json, state: TrainState) -> None:
    progress["peak_memory"] = max(progress["peak_memory"], peak_memory(state.model.device.type))
    contents = progress | {
        "format_version": FORMAT_VERSION,
        "split": (state.micro_tokens, state.model.checkpointing),
        "step": state.step,
        "weights": {name: t.detach() for name, t in changing_weights(state.model).items()},
        "optimizer": state.optimizer.state_dict(),
        "scaler": state.scaler.state_dict(),
    }
    del contents["best"]
    with folder.writing(names.CHECKPOINT) as aside, open(aside, "wb") as file:
        torch.save(contents, file)


def restore_state(state: TrainState, progress: Json) -> None:
    """The checkpoint's tensors are taken out of `progress`, so that they are freed."""
    restore_weights(state.model, progress.pop("weights"))
    try:
        state.optimizer.load_state_dict(progress.pop("optimizer"))
    except ValueError:
        raise InputError(
            "The checkpoint's optimiser has other parameter groups than this one. Give the "
            "optimizer function as it was when the run started."
        ) from None
    page_again(state.optimizer)
    if progress["scaler"]:
        state.scaler.load_state_dict(progress["scaler"])
    state.step = last_step(progress["history"])


def restore_weights(model: Decoder, saved: dict[str, Tensor]) -> None:
    weights = changing_weights(model)
    saved_shapes = {name: tensor.shape for name, tensor in saved.items()}
    if saved_shapes != {name: tensor.shape for name, tensor in weights.items()}:
        raise InputError(
            "The checkpoint's weights do not fit this model. Give the --model, and any "
            "--adapter, that the run started with."
        )
    for name, tensor in weights.items():
        tensor.data.copy_(saved[name])


def load_checkpoint(folder: Path, only_looking: bool) -> Json:
    """When `only_looking`, its tensors stay on the disk, unchecked."""
    path = folder / names.CHECKPOINT
    remedy = (
        "Restore it from a copy, or start again with --overwrite. A new run can go on from any "
        f"weights that were saved in {folder} or in its best/, with --adapter or --model."
    )
    with reading(path, remedy):
        # torch.save writes a zip file with a checksum for each part, which torch.load ignores.
        with zipfile.ZipFile(path) as archive:
            if not only_looking and archive.testzip() is not None:
                raise ValueError("its content does not match its checksums")
        saved = torch.load(path, "cpu", weights_only=True, mmap=only_looking)
        version = saved["format_version"]
    check_version(version, path)
    return saved


def read_progress(folder: Path, only_looking: bool = False) -> Json:
    progress = new_progress()
    path = folder / names.BEST_RECORD
    if path.is_file():
        record = read_json(path)
        check_version(record.get("format_version"), path)
        with reading(path, "Restore or delete it."):
            progress |= record["origin"]
            progress["best"] = {
                "step": int(record["step"]),
                "loss": record["loss"],
                "score": record.get("score"),
            }
    if (folder / names.CHECKPOINT).is_file():
        # A damaged checkpoint is no reason to refuse the weights beside it.
        with suppress(InputError) if only_looking else nullcontext():
            progress |= load_checkpoint(folder, only_looking)
    settings = progress["settings"]
    if settings:
        progress["settings"] = migrated(settings, settings.get("format_version", 1))
    if not progress["best"]:  # Format version 1 has no record, but its log shows the lowest loss.
        progress["best"] = best_evaluation(read_history(folder), None)
    return progress


def read_history(folder: Path) -> list[Json]:
    path = folder / names.METRICS
    if not path.is_file():
        return []
    with reading(path, "Restore or delete it: a resumed run writes it again."):
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]  # A crash can cut the last one.
        records = [json.loads(line) for line in lines if line.strip()]
        for record in records:
            if not all(isinstance(value, int | float | None) for value in record.values()):
                raise ValueError("a figure is no number")
            record["step"] = int(record["step"])
    return records


def best_evaluation(history: list[Json], metric: str | None) -> Json | None:
    """Its step, loss and score. Of several that are equally good, it is the first."""
    scores = dict(curve(history, f"eval_{metric}"))
    losses = dict(curve(history, "eval_loss"))  # Prompts alone have none.
    found = [{"step": n, "loss": losses.get(n), "score": scores.get(n)} for n in losses or scores]
    return max(found, key=merit, default=None)


def merit(evaluation: Json) -> tuple[float, float]:
    """The higher score is better. With equal scores, or none, the lower loss is."""
    score = evaluation["score"]
    return -math.inf if score is None else score, -(evaluation["loss"] or 0)


def past_run(weights: str | None) -> Json | None:
    """The progress of the run that this folder is, or is the best/ of. The run may still go on.

    It also has its `folder`, the `stored` settings of its run.toml, and the `step` of `weights`.
    """
    if not weights:
        return None
    folder = Path(weights).expanduser()
    finish_last_save(folder)
    is_best = not is_run(folder) and folder.resolve().name == names.BEST
    if is_best:
        folder = folder.resolve().parent
    if not (is_run(folder) and (folder / names.SETTINGS).is_file()):
        return None
    run = read_progress(folder, only_looking=True)
    run["history"] = read_history(folder) or run["history"]
    step = run["best"]["step"] if is_best and run["best"] else last_step(run["history"])
    return run | {"folder": folder, "stored": read_toml(folder / names.SETTINGS), "step": step}


def progress_to_resume(folder: Folder) -> Json:
    progress = read_progress(folder.path)
    if not any(name.startswith(f"{names.BEST}/") and folder.owns(name) for name in folder.files):
        progress["best"] = None
    if "weights" in progress:
        folder.adopt(names.CHECKPOINT)  # It may have come without its list, but it has loaded.
        return progress
    if any(map(folder.owns, ("adapter_model.safetensors", *names.MODEL_WEIGHTS))):
        raise InputError(
            f"{folder.path} has trained weights but no checkpoint to resume. "
            "Train further with --adapter and a new --output, or start again with --overwrite."
        )
    note(f"{folder.path} has no checkpoint yet, so the run starts from step 0.")
    if not (progress["best"] and progress["best"]["step"]):
        return new_progress()  # Nothing was learnt, so nothing needs to stay the same.
    progress["settings"] = progress["settings"] or read_toml(folder.path / names.SETTINGS)
    return progress


def check_same(part: str, before: Json, now: Json) -> None:
    """What a resumed run has `now` against what it had. An older version stored fewer keys."""
    changed = [key for key in before if now.get(key, before[key]) != before[key]]
    if changed and part == "settings":
        changed = [f"{flag(key)} {before[key]!r} -> {now[key]!r}" for key in changed]
    if changed:
        raise InputError(
            f"Since this run started, {CHANGES[part].format(', '.join(changed))}. Or start a new "
            "run from its weights with --adapter, or replace it with --overwrite."
        )


def resumed_config(config: Config, progress: Json) -> Config:
    """`config` with what the run decided when it began, if it is still that run's."""
    stored = progress["settings"]
    unset = [name for name in DECIDED if getattr(config, name) == OPTIONS[name].default]
    config = replace(config, **check_all({name: stored.get(name) for name in unset}, "The run"))
    before = asdict(Config()) | stored
    now = {name: getattr(config, name) for name in (*OPTIONS, "plugins") if name not in MAY_CHANGE}
    if config.dtype in ("auto", progress["dtype"]):
        del now["dtype"]
    if config.adapter and before["adapter"]:  # It may have moved, and has its fingerprints.
        del now["adapter"]
    if not before["samples"]:  # A recipe may hold these for `generate`.
        del now["temperature"]
        if not (config.metric or "metric" in (config.plugins or {})):
            del now["max_new_tokens"]
    # JSON and TOML have lists where the settings have tuples.
    check_same("settings", *json.loads(json.dumps([before, now])))
    if not progress["base"]:
        note(
            "Warning: this run has format version 1, with no fingerprint of its weights. So "
            f"nothing shows that {config.model}, and any --adapter, are the ones that it began on."
        )
    return config


def check_rows(progress: Json, data: dict[str, str], held_out: Examples) -> None:
    """`data` has fingerprints of examples. An older version may have made other tokens of them."""
    cells = held_out.row_fingerprint()
    # Skipping a row that was once trained on moves the old split, too.
    same_rows = progress["held_out"].get("fingerprint", cells) == cells or held_out.counts.skipped
    if progress["settings"].get("format_version") == FORMAT_VERSION or not same_rows:
        check_same("data", progress["data"], data)
    elif progress["data"] and not data.items() <= progress["data"].items():
        note(CORRECTED)


def check_adapter(progress: Json, now: dict[str, str], is_replaced: bool) -> None:
    """The adapter that the run started from may have been trained further in its own folder.

    That does no harm if all of it that trains `is_replaced`, by weights from the checkpoint.
    """
    compared = "fixed" if is_replaced else "whole"
    check_same("adapter", progress["adapter"], {compared: now.get(compared)})


def check_base(progress: Json, now: Json) -> None:
    def compared(base: Json) -> Json:
        config = {key: value for key, value in base["config"].items() if key not in HARMLESS_CONFIG}
        return {"the weights": base["fingerprint"]} | config

    check_same("base", compared(progress["base"] or now), compared(now))
