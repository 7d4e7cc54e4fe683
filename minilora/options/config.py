"""Every option, declared once: its default, its commands, its help, and what parses its value.

A value from a flag, from a TOML file and from Python goes through the same parser.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from minilora.errors import InputError
from minilora.system.disk import HALF, Json, as_list
from minilora.system.terminal import did_you_mean

# The commands that an option belongs to. ALL are those that take a model.
ALL = "train evaluate generate preview merge"
DATA = "train evaluate generate preview"
RUNS = "train evaluate generate"

Names = tuple[str, ...]
Parser = Callable[[Any], Any]


class MustBe(Exception):
    """A parser's refusal. It says what would have been right."""


def word(value: Any) -> str:
    """For an option that takes only the words in its type. Those never reach a parser."""
    raise MustBe


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise MustBe("true or false")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str | Path) or HALF.search(str(value)):
        raise MustBe("text, in UTF-8")
    return str(value)


def codec(value: Any) -> str:
    try:
        "a".encode(text(value))
    except (LookupError, ValueError):
        raise MustBe("an encoding, such as utf-8 or cp1252") from None
    return text(value)


def path(value: Any) -> str:
    """Even asking whether a bad path exists would raise an error of the system's."""
    try:
        place = Path(text(value)).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            place.stat()
    except (OSError, ValueError, RuntimeError) as error:
        raise MustBe(
            f"another, as this is no usable path ({getattr(error, 'strerror', error)})"
        ) from None
    return text(value)


def names(value: Any) -> Names:
    if "" in as_list(value):
        raise MustBe("a list of names, none of them empty")
    return tuple(map(text, as_list(value)))


def paths(value: Any) -> Names:
    return tuple(map(path, names(value)))


def in_range(kind: type, least: int = 0, most: int = 2**31, but: int | None = None) -> Parser:
    """A parser of the ints or floats from `least` to `most`. `but` is an end that is left out."""

    def number(value: Any) -> float:
        with suppress(ValueError):
            found = float(str(value))
            if least <= found <= most and found != but and kind(found) == found:
                return int(found) if found.is_integer() else found
        noun = "a whole number" if kind is int else "a number"
        exception = "" if but is None else f", but not {but}"
        raise MustBe(f"{noun} from {least} to {most:,}{exception}")

    return number


WHOLE = in_range(int)
COUNT = in_range(int, 1)
SEED = in_range(int, 0, 2**32)
AMOUNT = in_range(float)
POSITIVE = in_range(float, but=0)
SHARE = in_range(float, 0, 1, but=1)


def share_or_whole(value: Any) -> float:
    return AMOUNT(value) if AMOUNT(value) < 1 else WHOLE(value)


def spans(value: Any) -> tuple[int, ...]:
    """Whole numbers and ranges that include both ends, such as `0 4-7` or `0,4-7`."""
    items = value if isinstance(value, list | tuple | range | set) else [value]
    numbers: set[int] = set()
    for part in re.findall(r"[^\s,]+", " ".join(map(str, items))) or [""]:
        found = re.fullmatch(r"(\d{1,4})(?:[-–](\d{1,4}))?", part)
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1)
        if not span:
            raise MustBe("whole numbers below 10,000 and rising ranges, as in 0 4-7")
        numbers.update(span)
    return tuple(sorted(numbers))


def option(default: Any, parse: Parser, commands: str, help: str) -> Any:
    metadata = {"parse": parse, "commands": commands.split(), "help": help}
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Config:
    model: str = option(
        None, path, ALL, "alias, Hub id or folder; may be left out when --adapter records it")
    revision: str | None = option(None, text, ALL, "branch, tag or commit of the model on the Hub")
    tokenizer: str | None = option(None, path, ALL, "use this folder's or repository's tokenizer")
    adapter: str | None = option(
        None, path, ALL, "a PEFT LoRA folder or Hub id, to use or to train from")
    quant: Literal["none", "int8", "w8a8", "nf4", "fp4"] | None = option(
        None, word, RUNS + " merge", "storage of the frozen linears (the adapter's, else none)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", word, RUNS + " merge", "type to compute in; for merge, to write")
    tf32: bool = option(False, switch, RUNS, "let fp32 products use TF32 on cards that have it")
    master_dtype: Literal["fp32", "bf16"] = option("fp32", word, "train", "type of all that trains")
    attention: Literal["auto", "tiled", "flash", "efficient", "math"] = option(
        "auto", word, RUNS, "attention kernel")
    device: str = option(
        "auto", text, RUNS + " merge",
        "cpu, cuda, cuda:N or mps; with --dry-run also a card, such as t4")

    data: Names = option(
        (), paths, DATA, "files, folders or hf://datasets/OWNER/NAME[/FILE] (the bundled sample)")
    eval_data: Names = option((), paths, "train preview", "held-out files (a share of --data)")
    eval_fraction: float | None = option(
        None, SHARE, "train preview",
        "share of --data to hold out; 0 turns evaluation off (about 0.05, at most 200 rows)")
    split_seed: int | None = option(
        None, SEED, "train preview", "seed of which rows are held out (--seed)")
    encoding: str | None = option(None, codec, DATA, "of the data files, such as cp1251 (detected)")
    ignore_columns: Names = option(
        (), names, DATA, "columns to leave out; others means all that the rows' shape does not use")
    prompt_template: str | None = option(
        None, text, ALL, "{column} pattern of the prompt (detected)")
    response_template: str | None = option(
        None, text, DATA, "{column} pattern of the answer (detected)")
    text_template: str | None = option(None, text, DATA, "{column} pattern of a text trained whole")
    answer_after: str | None = option(
        None, text, DATA, "in a text row, train only what follows the last TEXT")
    system: str | None = option(None, text, ALL, "a system turn for rows without one")
    chat_template: str | None = option(
        None, path, ALL,
        "model, none, tools or a Jinja file (for detected shapes, the model's if it has one)")
    trust_special_tokens: bool = option(
        False, switch, ALL, "the spelling of a special token is that token inside turns too")
    train_on: Literal["response", "last", "all"] = option(
        "response", word, "train evaluate preview",
        "every answer, a chat's last one, or all tokens")
    max_length: int | None = option(
        None, in_range(int, 4), "train evaluate preview",
        "cut examples at this many tokens (answers stay whole; plain text is divided at 1024)")
    max_rows: int | None = option(None, COUNT, DATA, "use only the first N rows of --data")
    no_shuffle: bool = option(False, switch, "train", "train in file order")

    rank: int = option(16, in_range(int, 1, 4096), "train", "rank of each LoRA update")
    alpha: float = option(32, POSITIVE, "train", "the update is scaled by alpha / rank")
    dropout: float = option(0, SHARE, "train", "dropout on the input of each update")
    targets: Names = option(
        ("all-linear",), names, "train", "linears to adapt, by name; none for no LoRA")
    layers: tuple[int, ...] | None = option(
        None, spans, "train", "adapt only these layers, counted from 0, as in 0 4-7 (all)")
    unfreeze: Names = option((), names, "train", "modules to train whole, by name, or all")
    add_tokens: Names = option((), names, "train preview", "new tokens, whose rows are trained")

    objective: Literal["sft", "dpo", "grpo"] = option(
        "sft", word, "train evaluate preview",
        "learn the answers, to prefer chosen to rejected, or from a reward")
    beta: float = option(
        0.1, POSITIVE, "train evaluate", "for dpo; a higher one stays nearer the start")
    reward: Literal["exact", "number"] | None = option(
        None, word, "train evaluate preview",
        "for grpo, 1 if an answer ends and matches the row's")
    # Once a run has begun, this is set just if its objective samples its own examples.
    samples: int | None = option(
        None, in_range(int, 2, 1024), "train", "for grpo, answers to each prompt (8)")
    batch_size: int = option(
        16, COUNT, RUNS,
        "examples, pairs or prompts in a step, over all processes; rows answered at once")
    micro_tokens: int | Literal["auto"] = option(
        "auto", COUNT, "train evaluate", "most tokens in a pass, a shared prefix counted once")
    checkpointing: Literal["auto", "on", "off"] = option(
        "auto", word, "train", "recompute layers in backward, as many as memory demands")
    max_memory: float | None = option(
        None, POSITIVE, "train", "GiB to stay within; on CPU, peak resident size (what is free)")
    steps: int | None = option(None, COUNT, "train", "optimiser steps; wins over --epochs")
    epochs: float | None = option(
        None, POSITIVE, "train", "passes over the data (the fewest that make 60 steps, up to 3)")
    lr: float | Literal["auto"] = option(
        "auto", AMOUNT, "train",
        "peak learning rate; auto follows the model's width and what trains")
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", word, "train", "how the rate falls after warm-up")
    warmup: float = option(
        0.03, share_or_whole, "train", "warm-up steps, or a share of all steps if below 1")
    weight_decay: float = option(0, AMOUNT, "train", "decoupled weight decay, on matrices only")
    clip: float = option(1, AMOUNT, "train", "largest gradient norm; 0 turns clipping off")
    seed: int = option(0, SEED, "train generate preview", "seed of all that is random")
    optimizer: Literal["adamw", "adamw8bit", "paged-adamw8bit", "lion", "lion8bit"] = option(
        "adamw", word, "train", "optimiser")

    metric: Names | None = option(
        None, names, "train evaluate",
        "score answers by exact, number or bleu; the first picks best/ (exact for labelled text)")
    predictions: str | None = option(
        None, path, "evaluate", "file to write, with each row's loss, answer and scores")
    eval_every: int | None = option(
        None, WHOLE, "train",
        "steps between evaluations; 0 for first and last only (a tenth of the run, at least 50)")
    save_every: int | None = option(
        None, WHOLE, "train", "steps between checkpoints, beside the one every 10 minutes")
    patience: int | None = option(
        None, COUNT, "train", "stop once best/ has not improved for this many steps")
    output: str | None = option(
        None, path, "train merge compare",
        "folder to write (a new one under runs/); compare's picture")
    resume: bool = option(False, switch, "train", "continue the run in --output")
    overwrite: bool = option(
        False, switch, "train evaluate merge compare",
        "replace what is at --output or --predictions")
    dry_run: bool = option(False, switch, "train", "print the plan and stop; reads no weights")
    compile: bool = option(False, switch, "train", "fuse the norms and MLPs with torch.compile")
    shard: bool = option(
        False, switch, "train", "under torchrun, spread the frozen layers over the ranks")
    report_to: Literal["tensorboard", "wandb"] | None = option(
        None, word, "train", "also send the metrics there")

    prompt: str | None = option(
        None, text, "generate", "text to answer (with no --data either, a chat)")
    temperature: float | None = option(
        None, AMOUNT, "train generate", "0 is greedy; above 0 samples (0; for grpo, 1)")
    top_p: float = option(
        1, in_range(float, 0, 1, but=0), "generate",
        "sample from the likeliest tokens that hold this mass")
    max_new_tokens: int | None = option(
        None, COUNT, RUNS, "longest answer (256; for a metric, it may follow the references)")
    json: bool = option(False, switch, DATA + " compare", "print results as JSON")

    # A run stores these for itself, so that it can be repeated. --help does not list them.
    row_limit: int | None = option(
        None, COUNT, "train preview", "with no --max-length, longer rows are skipped")
    old_split: int | None = option(
        None, in_range(int, 1, 2), "train preview", "hold rows out as this format version did")
    old_tokens: bool = option(
        False, switch, "train preview",
        "as in version 1: no space after BOS, and new tokens at --lr")
    # This is no option. A run records the names of its plug-ins here, so that none is forgotten.
    plugins: dict[str, str] | None = None
    # Nor is this. It says that the adapter named the model, and the user did not.
    base_is_implied: bool = False
# fmt: on


OPTIONS = {entry.name: entry for entry in fields(Config) if entry.metadata}
TEMPLATES = ("prompt_template", "response_template", "text_template")
STORED_ONLY = ("row_limit", "old_split", "old_tokens")
ONE_OFF = ("resume", "overwrite", "dry_run", "json")  # These steer one command, and not the run.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(command: str) -> list[str]:
    return [name for name in OPTIONS if command in OPTIONS[name].metadata["commands"]]


def words_of(name: str) -> list[str]:
    """The fixed words that an option takes, such as auto. They stand in a Literal in its type."""
    hint = OPTIONS[name].type
    members = [hint, *get_args(hint)]
    return [one for member in members for one in get_args(member) if isinstance(one, str)]


def shown_default(name: str) -> str:
    """It is empty for a switch, and for an option that is unset or depends on the run."""
    default = OPTIONS[name].default
    return "" if default is None or default is False else " ".join(map(str, as_list(default)))


def parsed(name: str, value: Any, where: str) -> Any:
    words = words_of(name)
    try:
        return value if value in words else OPTIONS[name].metadata["parse"](value)
    except MustBe as refusal:
        wanted = " or ".join([*refusal.args, *words])
        raise InputError(f"{where} is {value!r:.300}. It must be {wanted}.") from None


def check_all(values: Json, source: object, allowed: Sequence[str] = tuple(OPTIONS)) -> Json:
    """Settings from a file or a call, each as its option's type. None counts as not given."""
    settings = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in allowed:
            guess = did_you_mean(name, allowed)
            raise InputError(f"{source} does not take {key}. {guess}It takes {', '.join(allowed)}.")
        if value is not None:
            settings[name] = parsed(name, value, f"{source}: {key}")
    return settings
