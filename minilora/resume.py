"""Where a resumed run goes on from, and the checks that it is still the same run."""

from dataclasses import asdict

from minilora.best import read_best_record
from minilora.checkpoint import Progress, load_checkpoint
from minilora.config import Config, flag
from minilora.disk import Json
from minilora.folder import names
from minilora.folder.owner import Folder
from minilora.messages import InputError, note

# fmt: off
MAY_CHANGE = {
    # These change at most the rounding and the dropout masks.
    "device", "attention", "micro_tokens", "checkpointing", "max_memory", "shard", "compile",
    "eval_every", "save_every", "patience", "report_to", "output", "resume", "overwrite",
    "dry_run", "json",
    # Files may move. What is compared is their content, or the tokens that they give.
    "model", "revision", "data", "eval_data", "chat_template", "tokenizer",
}
# Saving a model again can change these keys of its config.json, and none changes its layers.
HARMLESS_CONFIG = {
    "_name_or_path", "architectures", "auto_map", "transformers_version", "use_cache", "dtype",
    "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config",
}
# fmt: on
WEIGHTS = ("adapter_model.safetensors", *names.MODEL_WEIGHTS)


def load_progress(folder: Folder) -> Progress:
    best = read_best_record(folder)
    if (folder.path / names.CHECKPOINT).is_file():
        progress = load_checkpoint(folder.path)
        if not folder.owns(names.CHECKPOINT):  # it came without its list, but it has loaded
            folder.adopt(names.CHECKPOINT)
    elif any(folder.owns(name) for name in WEIGHTS):
        raise InputError(
            f"{folder.path} has trained weights but no checkpoint to resume. "
            "Train further with --adapter and a new --output, or start again with --overwrite."
        )
    else:
        note(f"{folder.path} has no checkpoint yet, so the run starts from step 0.")
        progress = Progress(**best["origin"]) if best else Progress()
    if best:
        progress.kept = best["step"], best["loss"]
        if best["step"] > progress.step:
            note(f"best/ holds step {best['step']:,}, and stays until this run does as well.")
    return progress


def commit_to_resume(progress: Progress, config: Config) -> str | None:
    """The Hub commit that the run started on, unless the user now names another source."""
    source = progress.settings.get("model"), progress.settings.get("revision")
    return progress.base.get("commit") if source == (config.model, config.revision) else None


def check_settings(progress: Progress, config: Config) -> None:
    before, now = asdict(Config()) | progress.settings, asdict(config)
    changed = [name for name in now if name not in MAY_CHANGE and before[name] != now[name]]
    if "dtype" in changed and config.dtype in ("auto", progress.dtype):
        changed.remove("dtype")
    if "adapter" in changed and before["adapter"] and config.adapter:  # it may have moved
        changed.remove("adapter")
    if changed:
        listed = ", ".join(f"{flag(name)} {before[name]!r} -> {now[name]!r}" for name in changed)
        raise InputError(
            f"--resume needs the run's own settings, and these changed: {listed}. Drop them, "
            "start a new run from its weights with --adapter, or replace it with --overwrite."
        )
    if not progress.base:
        note(
            "Warning: this run has format version 1, with no fingerprint of its weights. So "
            f"nothing shows that {config.model}, and any --adapter, are the ones that it began on."
        )


def check_data(progress: Progress, fingerprints: dict[str, str]) -> None:
    for name, before in progress.data.items():
        if fingerprints[name] != before:
            raise InputError(
                f"The {name} data changed since the checkpoint: the files, the chat template or "
                "the tokenizer give other tokens. Restore them, or start a new run with --adapter."
            )


def check_adapter(progress: Progress, folder: str | None, fingerprints: dict[str, str]) -> None:
    """The adapter that the run started from.

    It may have been trained further in its own folder. That does no harm once there is a
    checkpoint, which replaces all of it that trains.
    """
    in_place = progress.step and folder == progress.settings.get("adapter")
    part = "fixed" if in_place else "whole"
    if progress.adapter and fingerprints[part] != progress.adapter[part]:
        raise InputError(
            f"The adapter in {folder} is not the one that this run started from. "
            "Give that one as --adapter, or start a new run."
        )


def check_base(progress: Progress, model: str, base: Json) -> None:
    if not progress.base:
        return
    before, now = progress.base["config"], base["config"]
    compared = sorted((before.keys() & now.keys()) - HARMLESS_CONFIG)
    changed = [key for key in compared if before[key] != now[key]]
    if base["fingerprint"] != progress.base["fingerprint"]:
        problem = f"The weights of {model} are not the ones that this run started on"
    elif changed:
        problem = f"{changed[0]} in the config.json of {model} has changed since this run started"
    else:
        return
    raise InputError(
        f"{problem}. Give the original as --model, or start a new run from what this one has "
        "learnt, with --adapter."
    )
