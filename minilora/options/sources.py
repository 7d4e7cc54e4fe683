"""Where a setting comes from. Later wins: defaults, the sample, an adapter, a resumed run, you."""

import os
from dataclasses import replace
from pathlib import Path

from minilora.data.built_in import NAMED_FORMATS
from minilora.errors import InputError
from minilora.formats.peft.config import read_adapter_config
from minilora.formats.record import read_record, recorded_settings
from minilora.formats.run_folder import names
from minilora.options.checks import check_all
from minilora.options.config import FILE_OPTIONS, ONE_OFF, TEMPLATES, Config, flag
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json
from minilora.system.hub import HUB_ID, Repo, locate
from minilora.system.messages import chose, note

SAMPLE_SETTINGS = {"epochs": 1, "batch_size": 8, "warmup": 0.1}
BESIDE_AN_ADAPTER = (
    *(names.RECORD, names.FORMAT, names.TEMPLATE, *names.TOKENIZER_FILES),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
)


def resolve(given: Json, training: bool = False, own_objective: bool = False) -> Config:
    """`given` holds the checked flags and TOML keys. The result's `model` is located."""
    stored_run = from_run(given) if given.get("resume") else {}
    given = stored_run or given
    if given.get("adapter"):
        folder = locate_adapter(given["adapter"])
        if not stored_run:  # A run has stored what its adapter brought, which may have changed.
            given = from_adapter(folder, given, training) | given
        given = given | {"adapter": str(folder)}
    if training and not given.get("data"):
        given = from_sample(given, own_objective) | given
    if not given.get("model"):
        raise InputError("No model is given. Add --model, for example --model smollm2-135m.")
    config = Config(**given)
    tokenizer = locate(config.tokenizer) if config.tokenizer else None
    return replace(config, model=locate(given["model"]), tokenizer=tokenizer)


def from_sample(given: Json, own_objective: bool) -> Json:
    settings: Json = {name: value for name, value in SAMPLE_SETTINGS.items() if name not in given}
    shown = [f"{flag(name)} {value}" for name, value in settings.items()]
    # A run that is resumed or repeated keeps what it had, and other rows may have no answers.
    decided = given.keys() & {"metric", "eval_data", "max_rows", "text_template"}
    if not decided and not own_objective and given.get("eval_fraction") != 0:
        settings["metric"] = ("exact",)
        shown.append("--metric exact")
    if settings:
        chose("settings", " ".join(shown), "the bundled sample's own")
    return settings


def locate_adapter(name: str) -> Path:
    """Its folder, which for one on the Hub lies in the cache."""
    path = Path(name).expanduser()
    if not HUB_ID.fullmatch(name) or path.parent.exists():
        return path.resolve()
    repo = Repo(name)
    folder = repo.need("adapter_config.json").parent
    if not repo.find("adapter_model.safetensors"):
        repo.need("adapter_model.bin")
    for file in BESIDE_AN_ADAPTER:
        repo.find(file)
    return folder


def from_adapter(folder: Path, given: Json, training: bool) -> Json:
    peft = read_adapter_config(folder)
    record = read_record(str(folder))
    settings = check_all(recorded_settings(record, folder), folder / names.RECORD)
    if record:
        settings["chat_template"] = str(folder / names.FORMAT)
    if given.keys() & set(TEMPLATES):  # A new format replaces the whole of the old one.
        for name in (*TEMPLATES, "answer_after", "chat_template"):
            settings.pop(name, None)

    base = peft.get("base_model_name_or_path") or None
    if "model" not in given:
        settings["model"] = base
    if "model" not in given or locate(given["model"]) == base:
        settings["revision"] = peft.get("revision")
        if record.get("format_version") in (1, 2):  # These gave PEFT the branch, which can move.
            settings["revision"] = record.get("base_commit")
        if Path(str(base)).expanduser().is_dir():  # The user has pointed it at a local copy.
            del settings["revision"]
    settings = check_all(settings, folder / "adapter_config.json")
    lora = lora_settings(folder, peft, record)
    if training:
        for name in ("rank", "alpha"):
            if given.get(name, lora[name]) != lora[name]:
                raise InputError(
                    f"{flag(name)} is {given[name]}, but the adapter in {folder} has {lora[name]}, "
                    f"and training starts from it. Drop {flag(name)}."
                )
        settings |= lora
    used = [f"{flag(name)} {value!r}" for name, value in settings.items() if name not in given]
    chose("adapter", folder, "it brings " + (", ".join(used) or "no other setting"))
    return settings | {"base_is_implied": given.keys().isdisjoint(("model", "revision"))}


def lora_settings(folder: Path, peft: Json, record: Json) -> Json:
    stored = {
        "rank": peft["r"],
        "alpha": peft["lora_alpha"],
        "dropout": peft.get("lora_dropout"),
        "targets": peft.get("target_modules"),
    }
    if record.get("start_subtracted"):  # Half of the stored rank is the start, which never trains.
        stored["rank"] //= 2
        stored["alpha"] /= 2
    return check_all(stored, folder / "adapter_config.json")


def absolute(path: str) -> str:
    if path.startswith("hf://"):
        return path
    return str(Path(path).expanduser().resolve())


def with_absolute_paths(settings: Json) -> Json:
    """The same settings, in a form that means the same from any folder."""
    result = dict(settings)
    for name, value in settings.items():
        if not value or (name == "chat_template" and value in NAMED_FORMATS):
            continue
        if name in ("model", "tokenizer"):
            result[name] = locate(value)
        elif name == "adapter":
            result[name] = str(locate_adapter(value))
        elif name in ("chat_template", "output"):
            result[name] = absolute(value)
        elif name in ("data", "eval_data"):
            result[name] = tuple(absolute(path) for path in value)
    return result


def from_run(given: Json) -> Json:
    """`given` on top of the settings of the run that it resumes, if there is one yet."""
    if not given.get("output"):
        raise InputError("--resume continues the run in --output. Give that folder.")
    if given.get("overwrite"):
        raise InputError("--resume keeps a run and --overwrite replaces it. Give only one.")
    output = Path(given["output"]).expanduser()
    folder = run_to_resume(output, given)
    if folder is None:
        return {}
    stored = read_toml(folder / names.SETTINGS)
    stored = {name: value for name, value in stored.items() if name not in ONE_OFF}
    settings = follow_moves(stored, given)
    for name in FILE_OPTIONS:
        if name in stored and settings[name] == stored[name]:
            check_still_there(flag(name), stored[name], f"add {flag(name)} with its new place")
    # A run that was to replace another goes on to replace it.
    settings["overwrite"] = folder != output
    if os.environ.get("WORLD_SIZE", "1") == "1":
        settings["shard"] = False  # One process has nobody to share the layers with.
    return settings


def check_still_there(what: str, value: str | tuple[str, ...] | None, if_moved: str) -> None:
    paths = [value] if isinstance(value, str) else value or ()
    for path in map(Path, paths):
        if path.is_absolute() and not path.exists():
            raise InputError(f"The run's {what}, {path}, is gone. If it has moved, {if_moved}.")


def run_to_resume(output: Path, given: Json) -> Path | None:
    """The folder of the run in `output`, or of the one that was to replace it and was cut short.

    With both there, it is the one that has more of the given settings, or else the one saved last.
    """
    asked = with_absolute_paths(given)

    def preference(folder: Path) -> tuple[int, float]:
        stored = read_toml(folder / names.SETTINGS)
        shared = sum(stored.get(name) == value for name, value in asked.items())
        checkpoint = folder / names.CHECKPOINT
        saved_at = checkpoint.stat().st_mtime if checkpoint.is_file() else 0
        return shared, saved_at

    runs = [run for run in (output / names.NEXT, output) if (run / names.SETTINGS).is_file()]
    chosen = max(runs, key=preference, default=None)
    if len(runs) == 2 and chosen == output:
        note(f"The run in {runs[0]} was to replace this one. It is not resumed, and stays there.")
    elif len(runs) == 2:
        note(f"This resumes a run with --overwrite. To resume the earlier one, delete {chosen}.")
    return chosen


def follow_moves(stored: Json, given: Json) -> Json:
    """`given` on top of `stored`. What belongs to a model or an adapter moves along with it."""
    settings = stored | given
    now = with_absolute_paths(given)
    for source in ("model", "adapter"):
        if source not in stored or now.get(source, stored[source]) == stored[source]:
            continue
        old_place = Path(stored[source])
        new_place = Path(now[source])
        for name in ("chat_template", "tokenizer"):
            if name in settings and Path(settings[name]).is_relative_to(old_place):
                moved = new_place / Path(settings[name]).relative_to(old_place)
                if moved.exists():
                    settings[name] = str(moved)
        # A revision is a name within one repository, and a folder has none.
        inherited = settings.get("revision") == stored.get("revision")
        is_folder = new_place.is_absolute()
        if source == "model" and inherited and (is_folder or "revision" not in given):
            settings.pop("revision", None)
    return settings
