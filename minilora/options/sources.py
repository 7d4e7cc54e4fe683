"""Where a setting comes from. Later wins: defaults, the sample, an adapter, a resumed run, you."""

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from minilora.chat.built_in import NAMED_FORMATS
from minilora.errors import InputError
from minilora.files import names
from minilora.files.folder import finish_last_save, unfinished_run
from minilora.files.peft_config import read_adapter_config
from minilora.files.record import read_record
from minilora.options.config import TEMPLATES, Config, check_all, flag
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json, as_list
from minilora.system.hub import HUB_ID, commit_of, download, locate
from minilora.system.terminal import chose

SAMPLE_SETTINGS = {"epochs": 1, "batch_size": 8, "warmup": 0.1}
# fmt: off
BESIDE_AN_ADAPTER = (
    names.RECORD, names.FORMAT, names.TEMPLATE, *names.TOKENIZER_FILES,
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
)
# An adapter may come from anyone. So its record says how its model is loaded and prompted, and
# never what a command trains on, writes or reports to.
LOADING_OPTIONS = (
    "model", "revision", "tokenizer", "quant", "dtype", "attention", *TEMPLATES, "system",
    "chat_template", "train_on", "max_length", "answer_after", "trust_special_tokens",
    "ignore_columns",
)
# fmt: on


def resolve(given: Json, training: bool = False, objective: object = None) -> Config:
    """`given` holds the checked flags and TOML keys. The result's `model` is located."""
    stored_run = from_run(given) if given.get("resume") else {}
    given = stored_run | given
    # If a run's base or its starting adapter has moved, so has what lay in that folder.
    for source, name in product(("model", "adapter"), ("tokenizer", "chat_template")):
        with suppress(KeyError, ValueError):  # One of them is not set, or it lay elsewhere.
            moved = Path(given[source], Path(given[name]).relative_to(stored_run[source]))
            if moved.exists():
                given[name] = str(moved.resolve())
    if given.get("adapter"):
        folder = locate_adapter(given["adapter"])
        finish_last_save(folder)
        if not stored_run:  # A run has stored what its adapter brought, which may have changed.
            given = from_adapter(folder, given, training) | given
        given["adapter"] = str(folder)
    if training and not given.get("data"):
        given |= from_sample(given, objective)
    if not given.get("model"):
        raise InputError("No model is given. Add --model, for example --model smollm2-135m.")
    for name in ("model", "tokenizer"):
        if given.get(name):
            given[name] = locate(given[name])
            finish_last_save(given[name])
    return Config(**given)


def not_given(settings: Json, given: Json) -> str:
    """Those of the settings that the user has left to us, as flags."""
    unset = [name for name in settings if name not in given]
    return " ".join(
        f"{flag(name)} {shlex.join(map(str, as_list(settings[name])))}" for name in unset
    )


def from_sample(given: Json, objective: object) -> Json:
    settings: Json = dict(SAMPLE_SETTINGS)
    # A run that is resumed or repeated keeps what it had, and other rows may have no answers.
    decided = given.keys() & {"eval_data", "max_rows", "text_template"}
    if not decided and not objective and given.get("eval_fraction") != 0:
        settings["metric"] = ("exact",)
    if not_given(settings, given):
        chose("settings", not_given(settings, given), "the bundled sample's own")
    return settings | given


def locate_adapter(name: str) -> Path:
    """Its folder, which for one on the Hub lies in the cache."""
    path = Path(name).expanduser()
    if not HUB_ID.fullmatch(name) or path.parent.exists():
        return path.resolve()
    patterns = ["adapter_model.safetensors", *BESIDE_AN_ADAPTER]
    folder = download(name, None, patterns, needed=["adapter_config.json"])
    if not (folder / patterns[0]).is_file():
        download(name, commit_of(folder), [], needed=["adapter_model.bin"])
    return folder


def from_adapter(folder: Path, given: Json, training: bool) -> Json:
    peft = read_adapter_config(folder)
    record = read_record(folder)
    settings = {}
    if record:
        recorded = record["settings"] | {"chat_template": folder / names.FORMAT}
        settings = check_all(recorded, folder / names.RECORD, LOADING_OPTIONS)
    if given.keys() & TEMPLATES:  # A new format replaces the whole of the old one.
        for name in (*TEMPLATES, "answer_after", "chat_template"):
            settings.pop(name, None)

    base = peft.get("base_model_name_or_path") or None
    of_peft = {"model": base}
    is_same_base = "model" not in given or locate(given["model"]) == base
    if is_same_base and not os.path.isdir(os.path.expanduser(str(base))):  # A folder has none.
        is_old = record.get("format_version") in (1, 2)  # These gave PEFT a branch, which can move.
        of_peft["revision"] = record.get("base_commit") if is_old else peft.get("revision")
    settings |= check_all(of_peft, folder / "adapter_config.json")
    if training:
        settings |= lora_settings(folder, peft, record, given)
    chose("adapter", folder, f"it brings {not_given(settings, given) or 'no other setting'}")
    return settings | {"base_is_implied": not given.keys() & {"model", "revision"}}


def lora_settings(folder: Path, peft: Json, record: Json, given: Json) -> Json:
    """A run that starts from an adapter has that adapter's shape."""
    stored = {"rank": peft["r"], "alpha": peft["lora_alpha"]}
    for name in stored:
        if record.get("start_subtracted"):  # Half of what is stored is the start, which is frozen.
            stored[name] /= 2
        if given.get(name, stored[name]) != stored[name]:
            raise InputError(
                f"{flag(name)} is {given[name]}, but the adapter in {folder} has {stored[name]:g}, "
                f"and training starts from it. Drop {flag(name)}."
            )
    stored |= {"dropout": peft.get("lora_dropout"), "targets": peft.get("target_modules")}
    return check_all(stored, folder / "adapter_config.json")


def from_run(given: Json) -> Json:
    """The settings of the run that --resume takes up, if there is one yet."""
    if not given.get("output"):
        raise InputError("--resume continues the run in --output. Give that folder.")
    if given.get("overwrite"):
        raise InputError("--resume keeps a run and --overwrite replaces it. Give only one.")
    output = Path(given["output"]).expanduser()
    finish_last_save(output)
    file = unfinished_run(output) / names.SETTINGS
    if not file.is_file():
        return {}
    stored = read_toml(file)
    chose("settings", file, "if a file that they name has moved, add its flag with the new place")
    if "model" in given and locate(given["model"]) != stored.get("model"):
        stored.pop("revision", None)  # It is a name within the other repository.
    if os.getenv("WORLD_SIZE", "1") == "1":
        stored["shard"] = False  # One process has nobody to share the layers with.
    return stored


def absolute(path: str) -> str:
    return path if path.startswith("hf://") else str(Path(path).expanduser().resolve())


def with_absolute_paths(config: Config) -> Config:
    """The same settings, in a form that means the same from any folder."""
    template = config.chat_template
    if template and template not in NAMED_FORMATS:
        template = absolute(template)
    return replace(
        config,
        chat_template=template,
        data=tuple(map(absolute, config.data)),
        eval_data=tuple(map(absolute, config.eval_data)),
    )
