"""Where a setting comes from. Later wins: defaults, the sample, an adapter, a resumed run, you."""

from dataclasses import replace
from pathlib import Path

from minilora.adapter import adapter_config
from minilora.config import ONE_OFF, TEMPLATES, Config, check_all, flag, read_toml
from minilora.disk import Json
from minilora.folder import names
from minilora.hub import locate
from minilora.messages import InputError, chose, note
from minilora.record import read_record, recorded_settings

SAMPLE_SETTINGS = {"lr": 1e-3, "batch_size": 8, "warmup": 0.1}
SOURCES = ("model", "adapter", "tokenizer", "chat_template", "data", "eval_data")


def from_adapter(folder: Path, given: Json, training: bool) -> Json:
    peft, record = adapter_config(folder), read_record(str(folder))
    found = recorded_settings(record, folder)
    if record:
        found["chat_template"] = str(folder / names.FORMAT)
    if given.keys() & set(TEMPLATES):  # a new format replaces the old one whole
        found = {k: v for k, v in found.items() if k not in (*TEMPLATES, "chat_template")}
    if "model" not in given:
        found |= {"model": peft.get("base_model_name_or_path") or None}
    if "model" not in given or locate(given["model"]) == peft.get("base_model_name_or_path"):
        found |= {"revision": peft.get("revision")}
    shape = {"rank": peft["r"], "alpha": peft["lora_alpha"], "dropout": peft.get("lora_dropout")}
    shape["targets"] = peft.get("target_modules")
    shape = check_all(shape, folder / "adapter_config.json")
    for name in ("rank", "alpha") if training else ():
        if given.get(name, shape[name]) != shape[name]:
            raise InputError(
                f"{flag(name)} is {given[name]}, but the adapter in {folder} has {shape[name]}, "
                f"and training starts from it. Drop {flag(name)}."
            )
    found = check_all(found, folder / "adapter_config.json") | (shape if training else {})
    used = [f"{flag(name)} {value!r}" for name, value in found.items() if name not in given]
    chose("adapter", folder, "it brings " + (", ".join(used) or "no other setting"))
    return found


def absolute(path: str) -> str:
    return path if path.startswith("hf://") else str(Path(path).expanduser().resolve())


def with_absolute_paths(settings: Json) -> Json:
    """The same settings, in a form that means the same from any folder."""
    result = dict(settings)
    for name, value in settings.items():
        if not value or (name == "chat_template" and value in ("model", "none")):
            continue
        if name in ("model", "tokenizer"):
            result[name] = locate(value)
        elif name in ("adapter", "chat_template", "output"):
            result[name] = absolute(value)
        elif name in ("data", "eval_data"):
            result[name] = tuple(map(absolute, value))
    return result


def run_to_resume(output: Path, given: Json) -> Path | None:
    """The folder of the run in `output`, or of the one that was to replace it and was cut short.

    With both there, it is the one that has more of the given settings, or else the one saved last.
    """
    asked = with_absolute_paths(given)

    def preference(folder: Path) -> tuple[int, float]:
        stored = read_toml(folder / names.SETTINGS)
        shared = sum(stored.get(name) == value for name, value in asked.items())
        checkpoint = folder / names.CHECKPOINT
        return shared, checkpoint.stat().st_mtime if checkpoint.is_file() else 0

    runs = [run for run in (output / names.NEXT, output) if (run / names.SETTINGS).is_file()]
    chosen = max(runs, key=preference, default=None)
    if len(runs) == 2 and chosen == output:
        note(f"The run in {runs[0]} was to replace this one. It is not resumed, and stays there.")
    elif len(runs) == 2:
        note(f"This resumes a run with --overwrite. To resume the earlier one, delete {chosen}.")
    return chosen


def from_run(given: Json) -> Json:
    """`given` on top of the settings of the run that it resumes."""
    if not given.get("output"):
        raise InputError("--resume continues the run in --output. Give that folder.")
    if given.get("overwrite"):
        raise InputError("--resume keeps a run and --overwrite replaces it. Give only one.")
    output = Path(given["output"]).expanduser()
    folder = run_to_resume(output, given)
    if folder is None:
        return given
    stored = read_toml(folder / names.SETTINGS)
    stored = {name: value for name, value in stored.items() if name not in ONE_OFF}
    settings = follow_moves(stored, given)
    for name in SOURCES:
        value = settings.get(name, ())
        for path in map(Path, [value] if isinstance(value, str) else value):
            if value == stored.get(name) and path.is_absolute() and not path.exists():
                raise InputError(
                    f"The run's {flag(name)}, {path}, is gone. If it has moved, add {flag(name)} "
                    "with its new place."
                )
    return settings | {"overwrite": folder != output}  # a replacement goes on replacing


def follow_moves(stored: Json, given: Json) -> Json:
    """`given` on top of `stored`. What belongs to a model or an adapter moves along with it."""
    settings = stored | given
    now = with_absolute_paths(given)
    for source in ("model", "adapter"):
        if source not in stored or now.get(source, stored[source]) == stored[source]:
            continue
        old, new = Path(stored[source]), Path(now[source])
        for name in ("chat_template", "tokenizer"):
            if name in settings and Path(settings[name]).is_relative_to(old):
                moved = new / Path(settings[name]).relative_to(old)
                if moved.exists():
                    settings[name] = str(moved)
        # A revision is a name within one repository, and a folder has none.
        inherited = settings.get("revision") == stored.get("revision")
        if source == "model" and inherited and (new.is_absolute() or "revision" not in given):
            settings.pop("revision", None)
    return settings


def settle(given: Json, training: bool = False) -> Config:
    """`given` holds the checked flags and TOML keys. The result's `model` is located."""
    if given.get("resume"):
        given = from_run(given)
    if given.get("adapter"):
        folder = Path(given["adapter"]).expanduser().resolve()
        given = from_adapter(folder, given, training) | given | {"adapter": str(folder)}
    if training and not given.get("data"):
        extra = {name: value for name, value in SAMPLE_SETTINGS.items() if name not in given}
        if extra:
            shown = " ".join(f"{flag(name)} {value}" for name, value in extra.items())
            chose("settings", shown, "the bundled sample's own")
        given = extra | given
    if not given.get("model"):
        raise InputError("No model is given. Add --model, for example --model smollm2-135m.")
    config = Config(**given)
    tokenizer = locate(config.tokenizer) if config.tokenizer else None
    return replace(config, model=locate(given["model"]), tokenizer=tokenizer)
