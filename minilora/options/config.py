"""Every option, declared once: its type, default, range and help. Flags and TOML both end here."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

# The commands that an option belongs to. ALL are those that take a model.
ALL = "train evaluate generate preview merge"
DATA = "train evaluate generate preview"
RUNS = "train evaluate generate"

Names = tuple[str, ...]
Numbers = tuple[int, ...]


def option(
    default: Any, commands: str, help: str, least: float = 0, most: float = 2**31, ends: str = "[]"
) -> Any:
    """A number lies between `least` and `most`; a round bracket in `ends` excludes that end."""
    metadata = {"commands": commands.split(), "help": help, "range": (least, most, ends)}
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Config:
    model: str | None = option(
        None, ALL, "alias, Hub id or folder; may be left out when --adapter records it")
    revision: str | None = option(None, ALL, "branch, tag or commit of the model on the Hub")
    tokenizer: str | None = option(None, ALL, "use this folder's or repository's tokenizer")
    adapter: str | None = option(None, ALL, "a PEFT LoRA folder or Hub id, to use or to train from")
    quant: Literal["none", "int8", "w8a8", "nf4", "fp4"] | None = option(
        None, RUNS + " merge", "storage of the frozen linears (the adapter's, else none)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", RUNS + " merge", "type to compute in; for merge, to write")
    tf32: bool = option(False, RUNS, "let fp32 products use TF32 on cards that have it")
    master_dtype: Literal["fp32", "bf16"] = option("fp32", "train", "type of all that trains")
    attention: Literal["auto", "tiled", "flash", "efficient", "math"] = option(
        "auto", RUNS, "attention kernel")
    device: str = option(
        "auto", RUNS + " merge", "cpu, cuda, cuda:N or mps; with --dry-run also a card, such as t4")

    data: Names = option(
        (), DATA, "files, folders or hf://datasets/OWNER/NAME[/FILE] (the bundled sample)")
    eval_data: Names = option((), "train preview", "held-out files (a share of --data)")
    eval_fraction: float | None = option(
        None, "train preview", "share of --data to hold out; 0 turns evaluation off "
        "(about 0.05, at most 200 rows)", most=1, ends="[)")
    split_seed: int | None = option(
        None, "train preview", "seed of which rows are held out (--seed)", most=2**32)
    encoding: str | None = option(None, DATA, "of the data files, such as cp1251 (detected)")
    ignore_columns: Names = option(
        (), DATA, "columns to leave out; others means all that the rows' shape does not use")
    prompt_template: str | None = option(None, ALL, "{column} pattern of the prompt (detected)")
    response_template: str | None = option(None, DATA, "{column} pattern of the answer (detected)")
    text_template: str | None = option(None, DATA, "{column} pattern of a text trained whole")
    answer_after: str | None = option(
        None, DATA, "in a text row, train only what follows the last TEXT")
    system: str | None = option(None, ALL, "a system turn for rows without one")
    chat_template: str | None = option(
        None, ALL, "model, none, tools or a Jinja file "
        "(for detected shapes, the model's if it has one)")
    trust_special_tokens: bool = option(
        False, ALL, "the spelling of a special token is that token inside turns too")
    train_on: Literal["response", "last", "all"] = option(
        "response", "train evaluate preview", "every answer, a chat's last one, or all tokens")
    max_length: int | None = option(
        None, "train evaluate preview", "cut examples at this many tokens "
        "(answers stay whole; plain text is divided at 1024)", 4)
    max_rows: int | None = option(None, DATA, "use only the first N rows of --data", 1)
    no_shuffle: bool = option(False, "train", "train in file order")

    rank: int = option(16, "train", "rank of each LoRA update", 1, 4096)
    alpha: float = option(32, "train", "the update is scaled by alpha / rank", ends="(]")
    dropout: float = option(0, "train", "dropout on the input of each update", most=1, ends="[)")
    targets: Names = option(("all-linear",), "train", "linears to adapt, by name; none for no LoRA")
    layers: Numbers | None = option(
        None, "train", "adapt only these layers, counted from 0, as in 0 4-7 (all)", most=4095)
    unfreeze: Names = option((), "train", "modules to train whole, by name, or all")
    add_tokens: Names = option((), "train preview", "new tokens, whose rows are trained")

    objective: Literal["sft", "dpo"] = option(
        "sft", "train evaluate preview", "learn the answers, or to prefer chosen to rejected")
    beta: float = option(
        0.1, "train evaluate", "for dpo; a higher one stays nearer the start", ends="(]")
    batch_size: int = option(
        16, RUNS, "examples or pairs in a step, over all processes; rows answered at once", 1)
    micro_tokens: int | Literal["auto"] = option(
        "auto", "train evaluate", "most tokens in a pass, a shared prefix counted once", 1)
    checkpointing: Literal["auto", "on", "off"] = option(
        "auto", "train", "recompute layers in backward, as many as memory demands")
    max_memory: float | None = option(
        None, "train", "GiB to stay within; on CPU, peak resident size (what is free)", ends="(]")
    steps: int | None = option(None, "train", "optimiser steps; wins over --epochs", 1)
    epochs: float | None = option(
        None, "train", "passes over the data (the fewest that make 60 steps, up to 3)", ends="(]")
    lr: float | Literal["auto"] = option(
        "auto", "train", "peak learning rate; auto follows the model's width and what trains")
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", "train", "how the rate falls after warm-up")
    warmup: float = option(0.03, "train", "warm-up steps, or a share of all steps if below 1")
    weight_decay: float = option(0, "train", "decoupled weight decay, on matrices only")
    clip: float = option(1, "train", "largest gradient norm; 0 turns clipping off")
    seed: int = option(0, "train generate preview", "seed of all that is random", most=2**32)
    optimizer: Literal["adamw", "adamw8bit", "paged-adamw8bit", "lion", "lion8bit"] = option(
        "adamw", "train", "optimiser")

    metric: Names | None = option(
        None, "train evaluate", "score answers by exact, number or bleu; the first picks best/ "
        "(exact for labelled text)")
    predictions: str | None = option(
        None, "evaluate", "file to write, with each row's loss, answer and scores")
    eval_every: int | None = option(
        None, "train", "steps between evaluations; 0 for first and last only "
        "(a tenth of the run, at least 50)")
    save_every: int | None = option(
        None, "train", "steps between checkpoints, beside the one every 10 minutes")
    patience: int | None = option(
        None, "train", "stop once best/ has not improved for this many steps", 1)
    output: str | None = option(
        None, "train merge compare", "folder to write (a new one under runs/); compare's picture")
    resume: bool = option(False, "train", "continue the run in --output")
    overwrite: bool = option(
        False, "train evaluate merge compare", "replace what is at --output or --predictions")
    dry_run: bool = option(False, "train", "print the plan and stop; reads no weights")
    compile: bool = option(False, "train", "fuse the norms and MLPs with torch.compile")
    shard: bool = option(False, "train", "under torchrun, spread the frozen layers over the ranks")
    report_to: Literal["tensorboard", "wandb"] | None = option(
        None, "train", "also send the metrics there")

    prompt: str | None = option(None, "generate", "text to answer (with no --data either, a chat)")
    temperature: float = option(0, "generate", "0 is greedy; above 0 samples")
    top_p: float = option(
        1, "generate", "sample from the likeliest tokens that hold this mass", most=1, ends="(]")
    max_new_tokens: int | None = option(
        None, RUNS, "longest answer (256; for a metric, it may follow the references)", 1)
    json: bool = option(False, DATA + " compare", "print results as JSON")

    # A run stores these for itself, so that it can be repeated. --help does not list them.
    row_limit: int | None = option(
        None, "train preview", "with no --max-length, longer rows are skipped", 1)
    old_split: int | None = option(
        None, "train preview", "hold rows out as this format version did", 1, 2)
    old_tokens: bool = option(
        False, "train preview", "as in version 1: no space after BOS, and new tokens at --lr")
    # This is no option. A run records the names of its plug-ins here, so that none is forgotten.
    plugins: dict[str, str] | None = None
    # Nor is this. It says that the adapter named the model, and the user did not.
    base_is_implied: bool = False
# fmt: on


OPTIONS = {entry.name: entry for entry in fields(Config) if entry.metadata}
TEMPLATES = ("prompt_template", "response_template", "text_template")
FILE_OPTIONS = ("model", "adapter", "tokenizer", "chat_template", "data", "eval_data")
STORED_ONLY = ("row_limit", "old_split", "old_tokens")
ONE_OFF = ("resume", "overwrite", "dry_run", "json")  # These steer one command, and not the run.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(command: str) -> list[str]:
    return [name for name, entry in OPTIONS.items() if command in entry.metadata["commands"]]


def types_of(name: str) -> list[Any]:
    """The members of an option's type, if that is a union, or else the type alone."""
    hint: Any = OPTIONS[name].type
    if get_origin(hint) in (None, tuple, Literal):
        return [hint]
    return list(get_args(hint))


def words_of(name: str) -> list[str]:
    """The fixed words that an option takes, such as auto."""
    words: list[str] = []
    for member in types_of(name):
        if get_origin(member) is Literal:
            words += get_args(member)
    return words


def shown_default(name: str) -> str:
    """It is empty for a switch, and for an option that is unset or depends on the run."""
    default = OPTIONS[name].default
    if default is None or default is False:
        return ""
    if isinstance(default, tuple):
        return " ".join(default)
    return str(default)
