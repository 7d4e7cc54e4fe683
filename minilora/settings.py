"""Where a setting comes from. Later wins: defaults, the sample, an adapter, a resumed run, you."""

from dataclasses import replace
from pathlib import Path

from minilora.adapter import adapter_config
from minilora.config import (
    FORMAT_VERSION,
    TEMPLATES,
    Config,
    check_all,
    check_version,
    flag,
    read_toml,
)
from minilora.data.chat import Format
from minilora.disk import Json, read_json, write_json, write_text
from minilora.hub import locate
from minilora.messages import InputError, chose

SAMPLE_SETTINGS = {"lr": 1e-3, "batch_size": 8, "warmup": 0.1}
RECORD, FORMAT = "minilora.json", "format.jinja"  # beside an adapter; PEFT ignores both


def write_record(folder: Path, form: Format, base_vocab: int) -> None:
    """What it takes to use an adapter as it was trained, beyond what PEFT stores."""
    settings = {name: getattr(form.config, name) for name in ("quant", "system", *TEMPLATES)}
    facts = {"base_vocab": base_vocab, "date": form.today.date().isoformat()}
    write_text(folder / FORMAT, form.source)
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "settings": settings, **facts})


def read_record(adapter: str | None) -> Json:
    if adapter is None or not (path := Path(adapter, RECORD)).is_file():
        return {}
    check_version((record := read_json(path)).get("format_version"), path)
    return record


def from_adapter(folder: Path, given: Json, training: bool) -> Json:
    peft, record = adapter_config(folder), read_record(str(folder))
    found = dict(record.get("settings", {}))
    if record:
        found["chat_template"] = str(folder / FORMAT)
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
    found = check_all(found, folder / RECORD) | (shape if training else {})
    used = [f"{flag(name)} {value!r}" for name, value in found.items() if name not in given]
    chose("adapter", folder, "it brings " + (", ".join(used) or "no other setting"))
    return found


def settle(given: Json, training: bool = False) -> Config:
    """`given` holds the checked flags and TOML keys. The result's `model` is located."""
    if given.get("resume"):
        if not given.get("output"):
            raise InputError("--resume continues the run in --output. Give that folder.")
        if given.get("overwrite"):
            raise InputError("--resume keeps a run and --overwrite replaces it. Give only one.")
        if (stored := Path(given["output"], "run.toml").expanduser()).is_file():
            given = read_toml(stored) | given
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
