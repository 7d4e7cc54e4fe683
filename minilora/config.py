"""Every option, declared once: its type, default, range and help. Flags and TOML both end here."""

import json
import math
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from minilora.disk import Json, read_text
from minilora.messages import InputError, nearest

FORMAT_VERSION = 1  # of run.toml and minilora.json; a checkpoint and a file list have their own

ALL = "train evaluate generate preview merge"
DATA = "train evaluate generate preview"
RUNS = "train evaluate generate"
Names = tuple[str, ...]


def option(
    default: Any, commands: str, help: str, least: float = 0, most: float = 2**31, ends: str = "[]"
) -> Any:
    """A number lies between `least` and `most`; a round bracket in `ends` excludes that end."""
    about = {"commands": commands.split(), "help": help, "range": (least, most, ends)}
    return field(default=default, metadata=about)


# fmt: off
@dataclass(frozen=True)
class Config:
    model: str | None = option(
        None, ALL, "alias, Hub id or folder; may be left out when --adapter records it")
    revision: str | None = option(None, ALL, "branch, tag or commit of the model on the Hub")
    tokenizer: str | None = option(None, ALL, "use this folder's or repository's tokenizer")
    adapter: str | None = option(None, ALL, "a PEFT LoRA folder to use, or to start training from")
    quant: Literal["none", "int8", "nf4", "fp4"] | None = option(
        None, RUNS + " merge", "storage of the frozen linears (the adapter's, else none)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", RUNS + " merge", "type to compute in; for merge, to write")
    master_dtype: Literal["fp32", "bf16"] = option("fp32", "train", "type of all that trains")
    attention: Literal["auto", "flash", "efficient", "math"] = option(
        "auto", RUNS, "attention kernel")
    device: str = option(
        "auto", RUNS + " merge", "cpu, cuda, cuda:N or mps; with --dry-run also a card, such as t4")

    data: Names = option(
        (), DATA, "files, folders or hf://datasets/OWNER/NAME[/FILE] (the bundled sample)")
    eval_data: Names = option((), "train preview", "held-out files (a share of --data)")
    eval_fraction: float | None = option(
        None, "train preview", "share of --data to hold out; 0 turns evaluation off "
        "(0.05, at most 200 rows)", most=1, ends="[)")
    prompt_template: str | None = option(None, ALL, "{column} pattern of the prompt (detected)")
    response_template: str | None = option(None, DATA, "{column} pattern of the answer (detected)")
    text_template: str | None = option(None, DATA, "{column} pattern of a text trained whole")
    system: str | None = option(None, ALL, "a system turn for rows without one")
    chat_template: str | None = option(
        None, ALL, "model, none or a Jinja file (for detected shapes, the model's if it has one)")
    train_on: Literal["response", "all"] = option(
        "response", "train evaluate preview", "which tokens the loss falls on")
    max_length: int | None = option(
        None, "train evaluate preview", "most tokens in an example (1024 or the model's limit)", 4)
    max_rows: int | None = option(None, DATA, "use only the first N rows of --data", 1)
    no_shuffle: bool = option(False, "train", "train in file order")

    rank: int = option(16, "train", "rank of each LoRA update", 1, 4096)
    alpha: float = option(32, "train", "the update is scaled by alpha / rank", ends="(]")
    dropout: float = option(0, "train", "dropout on the input of each update", most=1, ends="[)")
    targets: Names = option(("all-linear",), "train", "linears to adapt, by name; none for no LoRA")
    unfreeze: Names = option((), "train", "modules to train whole, by name, or all")
    add_tokens: Names = option((), "train preview", "new tokens, whose rows are trained")

    batch_size: int = option(
        16, "train generate", "examples in an optimiser step, over all processes", 1)
    micro_tokens: int | Literal["auto"] = option(
        "auto", "train evaluate", "most tokens in a pass; a longer row goes alone", 1)
    checkpointing: Literal["auto", "on", "off"] = option(
        "auto", "train", "recompute each layer in backward, to save memory")
    max_memory: float | None = option(
        None, "train", "GiB to stay within; on CPU, peak resident size (what is free)", ends="(]")
    steps: int | None = option(None, "train", "optimiser steps; wins over --epochs", 1)
    epochs: float = option(1, "train", "passes over the data", ends="(]")
    lr: float = option(2e-4, "train", "peak learning rate")
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", "train", "how the rate falls after warm-up")
    warmup: float = option(0.03, "train", "warm-up steps, or a share of all steps if below 1")
    weight_decay: float = option(0, "train", "decoupled weight decay, on matrices only")
    clip: float = option(1, "train", "largest gradient norm; 0 turns clipping off")
    seed: int = option(0, "train generate preview", "seed of all that is random", most=2**32)
    optimizer: Literal["adamw", "adamw8bit", "paged-adamw8bit", "lion", "lion8bit"] = option(
        "adamw", "train", "optimiser")

    eval_every: int | None = option(
        None, "train", "steps between evaluations; 0 for first and last only "
        "(a tenth of the run, at least 50)")
    save_every: int | None = option(
        None, "train", "steps between checkpoints, beside the one every 10 minutes")
    patience: int | None = option(
        None, "train", "stop once held-out loss has not improved for this many steps", 1)
    output: str | None = option(None, "train merge", "folder to write (a new one under runs/)")
    resume: bool = option(False, "train", "continue the run in --output")
    overwrite: bool = option(False, "train merge", "replace earlier results in --output")
    dry_run: bool = option(False, "train", "print the plan and stop; reads no weights")
    compile: bool = option(False, "train", "fuse the norms and MLPs with torch.compile")
    shard: bool = option(False, "train", "under torchrun, spread the frozen layers over the ranks")
    report_to: Literal["tensorboard", "wandb"] | None = option(
        None, "train", "also send the metrics there")

    prompt: str | None = option(None, "generate", "text to answer (with no --data either, a chat)")
    temperature: float = option(0, "generate", "0 is greedy; above 0 samples")
    top_p: float = option(
        1, "generate", "sample from the likeliest tokens that hold this mass", most=1, ends="(]")
    max_new_tokens: int = option(256, "generate", "longest answer", 1)
    json: bool = option(False, DATA, "print results as JSON")
# fmt: on


OPTIONS = {entry.name: entry for entry in fields(Config)}
TEMPLATES = ("prompt_template", "response_template", "text_template")
ONE_OFF = ("resume", "overwrite", "dry_run", "json")  # these steer one command, and not the run


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(name: str) -> tuple[list[Any], list[str]]:
    """The types that an option takes, and the fixed words."""
    hint: Any = OPTIONS[name].type
    members = [hint] if get_origin(hint) in (None, tuple, Literal) else list(get_args(hint))
    return members, [word for m in members if get_origin(m) is Literal for word in get_args(m)]


def checked(name: str, value: Any, where: str) -> Any:
    """`value`, from a flag or from TOML, as the option's type and within its range."""
    types, words = kinds(name)
    if value in words or (bool in types and isinstance(value, bool)):
        return value
    if str in types and isinstance(value, str | Path):
        return str(value)
    if Names in types:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str | Path) and item != "" for item in items):
            return tuple(map(str, items))
    if int in types or float in types:
        return number(name, value, where)
    if words:
        guess = nearest(str(value), words)
        raise InputError(f"{where} is {value!r}. Did you mean {guess}? Valid: {', '.join(words)}.")
    wanted = "true or false" if bool in types else "text" if str in types else "a list of names"
    raise InputError(f"{where} is {value!r}, but must be {wanted}.")


def number(name: str, value: Any, where: str) -> float:
    (least, most, ends), (types, words) = OPTIONS[name].metadata["range"], kinds(name)
    try:
        x = float(str(value))
    except ValueError:
        x = math.nan
    above = x >= least if ends[0] == "[" else x > least
    below = x <= most if ends[1] == "]" else x < most
    whole = int in types or (name == "warmup" and x >= 1)
    if above and below and (x.is_integer() or not whole):
        return int(x) if x.is_integer() else x
    wanted = "a whole number" if whole else "a number"
    wanted += f" {'at least' if ends[0] == '[' else 'above'} {least}"
    if most < 2**31 or x > most:
        wanted += f" and {'at most' if ends[1] == ']' else 'below'} {most}"
    raise InputError(f"{where} is {value}, but must be {' or '.join([wanted, *words])}.")


def check_all(values: Json, source: object) -> Json:
    result = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in OPTIONS:
            guess = nearest(name, OPTIONS)
            raise InputError(f"{source}: unknown setting {key!r}. Did you mean {guess}?")
        if value is not None:
            result[name] = checked(name, value, f"{source}: {key}")
    return result


def check_version(version: object, path: Path, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this minilora reads up to version "
            f"{newest}. Upgrade minilora."
        )


def read_toml(path: Path) -> Json:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write `key = value` lines.") from None
    check_version(values.pop("format_version", FORMAT_VERSION), path)
    return check_all(values, path)


def to_toml(config: Config) -> str:
    """Every setting of a training run. TOML has no null, so an unset one is a comment."""
    lines = [f"format_version = {FORMAT_VERSION}"]
    for name, entry in OPTIONS.items():
        if "train" in entry.metadata["commands"] and name not in ONE_OFF:
            value = getattr(config, name)
            text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"# {name} is not set" if value is None else f"{name} = {text}")
    return "\n".join(lines) + "\n"
