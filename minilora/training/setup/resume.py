"""Where a resumed run goes on from, and the checks that it is still the same run."""

from dataclasses import asdict, replace

from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.formats.run_folder.best import read_best_record
from minilora.formats.run_folder.owner import Folder
from minilora.options.checks import check_stored
from minilora.options.config import OPTIONS, STORED_ONLY, Config, flag
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json
from minilora.system.messages import chose, note
from minilora.training.checkpoint import CORRECTED, Origin, Progress, load_checkpoint, origin_in
from minilora.training.history import Evaluation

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
}
# fmt: on
DECIDED = ("lr", "epochs", "metric", "ignore_columns", "split_seed", *STORED_ONLY)
WEIGHTS = ("adapter_model.safetensors", *names.MODEL_WEIGHTS)


def load_progress(folder: Folder) -> tuple[Progress, Json]:
    """The progress so far, and the saved train state. That is empty if there is no checkpoint."""
    best = read_best_record(folder)
    saved_state: Json = {}
    if (folder.path / names.CHECKPOINT).is_file():
        progress, saved_state = load_checkpoint(folder.path)
        if not folder.owns(names.CHECKPOINT):  # It came without its list, but it has loaded.
            folder.adopt(names.CHECKPOINT)
    elif any(folder.owns(name) for name in WEIGHTS):
        raise InputError(
            f"{folder.path} has trained weights but no checkpoint to resume. "
            "Train further with --adapter and a new --output, or start again with --overwrite."
        )
    else:
        note(f"{folder.path} has no checkpoint yet, so the run starts from step 0.")
        progress = Progress(origin_of_best(folder, best) if best else Origin())
    if best:
        progress.kept = Evaluation(best["step"], best["loss"], best.get("score"))
        if best["step"] > saved_state.get("step", 0):
            note(f"best/ holds step {best['step']:,}, and stays until this run does as well.")
    return progress, saved_state


def origin_of_best(folder: Folder, best: Json) -> Origin:
    if "origin" not in best:
        return Origin(settings=read_toml(folder.path / names.SETTINGS))
    origin = origin_in(best["origin"])
    origin.settings |= check_stored(origin.settings, folder.path / names.BEST_RECORD)
    return origin


def as_decided(config: Config, origin: Origin) -> Config:
    """What the run chose for itself when it began, it does not choose again."""
    unset = [name for name in DECIDED if getattr(config, name) == OPTIONS[name].default]
    stored = {name: origin.settings[name] for name in unset if name in origin.settings}
    return replace(config, **stored)


def commit_to_resume(origin: Origin, config: Config) -> str | None:
    """The Hub commit that the run started on, unless the user now names another source."""
    same_model = origin.settings.get("model") == config.model
    same_revision = origin.settings.get("revision") == config.revision
    commit = origin.base.get("commit")
    if not (same_model and same_revision and commit):
        return None
    chose("commit", commit, "the run started on it, wherever its branch is now")
    return commit


def check_plugins(origin: Origin, config: Config, given: dict[str, str]) -> None:
    """A resumed run needs exactly its plug-ins. A new run from a run.toml needs at least those."""
    recorded = config.plugins or {}
    kinds = set(recorded)
    remedy = "Use the script that passes them, or take the plugins lines out of the TOML file."
    if origin.settings:
        recorded = origin.settings.get("plugins") or {}
        kinds = recorded.keys() | given.keys()
    if config.resume:
        remedy = "Resume it with the script or the call that started it."
    for kind in sorted(kinds):
        if recorded.get(kind) != given.get(kind):
            before = f"the {kind} {recorded[kind]!r}" if kind in recorded else f"no {kind} plug-in"
            now = repr(given[kind]) if kind in given else "none"
            raise InputError(f"This run was made with {before}, and now has {now}. {remedy}")


def check_settings(origin: Origin, config: Config) -> None:
    if not origin.settings:
        return
    before = asdict(Config()) | origin.settings
    now = asdict(config)
    changed = [name for name in OPTIONS if name not in MAY_CHANGE and before[name] != now[name]]
    if "dtype" in changed and config.dtype in ("auto", origin.dtype):
        changed.remove("dtype")
    if "adapter" in changed and before["adapter"] and config.adapter:  # It may have moved.
        changed.remove("adapter")
    has_metric = config.metric or "metric" in (config.plugins or {})
    if "max_new_tokens" in changed and not has_metric:  # A recipe may hold it for `generate`.
        changed.remove("max_new_tokens")
    if changed:
        listed = ", ".join(f"{flag(name)} {before[name]!r} -> {now[name]!r}" for name in changed)
        raise InputError(
            f"--resume needs the run's own settings, and these changed: {listed}. Drop them, "
            "start a new run from its weights with --adapter, or replace it with --overwrite."
        )
    if not origin.base:
        note(
            "Warning: this run has format version 1, with no fingerprint of its weights. So "
            f"nothing shows that {config.model}, and any --adapter, are the ones that it began on."
        )


def check_data(origin: Origin, data: dict[str, str], held_out: Examples) -> None:
    changed = [name for name, before in origin.data.items() if data[name] != before]
    if changed and origin.may_be_corrected(held_out):
        note(CORRECTED)
    elif changed:
        raise InputError(
            f"The {changed[0]} data changed since the checkpoint: the files, the chat template or "
            "the tokenizer give other tokens. Restore them, or start a new run with --adapter."
        )


def check_adapter(
    origin: Origin, folder: str | None, fingerprints: dict[str, str], has_checkpoint: bool
) -> None:
    """The adapter that the run started from.

    It may have been trained further in its own folder. That does no harm once there is a
    checkpoint, which replaces all of it that trains.
    """
    if not origin.adapter:
        return
    in_its_old_place = folder == origin.settings.get("adapter")
    compared = "fixed" if has_checkpoint and in_its_old_place else "whole"
    if fingerprints[compared] != origin.adapter[compared]:
        raise InputError(
            f"The adapter in {folder} is not the one that this run started from. "
            "Put that one back, give it as --adapter to --resume, or start a new run."
        )


def check_base(origin: Origin, model: str, base: Json) -> None:
    if not origin.base:
        return
    before = origin.base["config"]
    now = base["config"]
    compared = sorted((before.keys() & now.keys()) - HARMLESS_CONFIG)
    changed = [key for key in compared if before[key] != now[key]]
    if base["fingerprint"] != origin.base["fingerprint"]:
        problem = f"The weights of {model} are not the ones that this run started on"
    elif changed:
        problem = f"{changed[0]} in the config.json of {model} has changed since this run started"
    else:
        return
    raise InputError(
        f"{problem}. Give the original as --model, or start a new run from what this one has "
        "learnt, with --adapter."
    )
