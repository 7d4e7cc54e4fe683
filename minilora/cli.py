"""The command line. Errors become messages here, and torch is imported only to run a command."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from minilora.errors import InputError, RunFailed
from minilora.options import config
from minilora.options.config import (
    OPTIONS,
    STORED_ONLY,
    Config,
    check_all,
    flag,
    options_of,
    parsed,
    shown_default,
    words_of,
)
from minilora.options.toml_file import with_flags
from minilora.system.disk import Json
from minilora.system.terminal import did_you_mean, guarded_streams, note, printable, script_flags

# What each command does, an example, and the options that --help lists first.
COMMANDS = {
    "train": (
        "Train a LoRA adapter.",
        "--model smollm2-135m --data rows.jsonl --output runs/demo",
        "model data output quant epochs lr batch_size rank resume dry_run",
    ),
    "evaluate": (
        "Score a run's held-out rows or a data file, and show the worst rows.",
        "--adapter runs/demo --metric exact",
        "adapter model data metric predictions",
    ),
    "compare": (
        "Put the settings, scores and curves of runs side by side.",
        "runs/demo runs/other --output curves.svg",
        "output overwrite json",
    ),
    "generate": (
        "Answer a prompt or a file of prompts, or chat.",
        "--adapter runs/demo --prompt 'Hello.'",
        "adapter model prompt data max_new_tokens temperature",
    ),
    "merge": (
        "Fold an adapter into its model.",
        "--adapter runs/demo --output runs/merged",
        "adapter output dtype",
    ),
    "preview": (
        "Show the tokens that training would see and learn.",
        "--model smollm2-135m --data rows.jsonl",
        "model data max_rows prompt_template response_template",
    ),
}
# The headings of --help, each under the name of the first option in Config that it covers.
HEADINGS = {
    "model": "model and device",
    "data": "data and its format",
    "rank": "what is trained",
    "objective": "objective, batches and optimiser",
    "metric": "evaluation",
    "eval_every": "the run and its output",
    "prompt": "answers",
}
OUT_OF_MEMORY_ADVICE = {
    "train": "In a new run, try a lower --max-memory or --max-length, or a smaller model.",
    "evaluate": "Lower --micro-tokens, --max-length or --batch-size, or use a smaller model.",
    "generate": "Lower --batch-size or --max-new-tokens, or use a smaller model.",
    "merge": "Use --device cpu, or a machine with more memory.",
}


def main(arguments: Sequence[str] | None = None, **plugins: Any) -> int:
    """Runs the command in `arguments`, or else in sys.argv. It returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console may not show all text.
    words = sys.argv[1:] if arguments is None else list(map(str, arguments))
    command, *rest = words or ["--help"]
    program = sys.argv[0] if plugins else "minilora"
    script_flags.set(flags_of_the_script(words) if plugins else None)
    with guarded_streams(writes_files=command in ("train", "merge")):
        try:
            if command in ("-h", "--help"):
                print(f"usage: {program} COMMAND [FILE.toml] [flags]\n")
                for name in COMMANDS:
                    print(f"  {name:<10}{COMMANDS[name][0]}")
            else:
                run(command, parse(program, command, rest), plugins)
        except (InputError, RunFailed) as error:
            print(printable(f"minilora: {error}"), file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print("\nminilora: interrupted.", file=sys.stderr)
            return 1
        finally:
            script_flags.set(None)
    return 0


def flags_of_the_script(words: list[str]) -> list[str]:
    """What a script took out of its command line before it passed the rest on as `words`."""
    remaining = list(words)
    own = []
    for word in sys.argv[1:]:
        if remaining[:1] == [word]:
            del remaining[0]
        else:
            own.append(word)
    return [] if remaining else own


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def parser_for(program: str, command: str) -> FlagParser:
    """It knows every command's flags, so that one command line or file can serve them all."""
    about, example, usual = COMMANDS[command]
    first = "RUN..." if command == "compare" else "[FILE.toml]"
    parser = FlagParser(
        prog=f"{program} {command}",
        usage=f"%(prog)s {first} [flags]\n\nexample: %(prog)s {example}",
        description=about,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    group = parser.add_argument_group("the usual flags")
    for name in usual.split():
        add_flag(group, name, is_listed=True)
    for name in OPTIONS:
        if name in HEADINGS:
            group = parser.add_argument_group(HEADINGS[name])
        if name not in usual.split():
            add_flag(group, name, is_listed=name in options_of(command) and name not in STORED_ONLY)
    return parser


def add_flag(group: argparse._ArgumentGroup, name: str, is_listed: bool) -> None:
    declared = OPTIONS[name].metadata
    parse = declared["parse"]
    words = words_of(name)
    if parse is not config.word:
        words.append(parse.__name__.upper())
    kind: Json = {"metavar": "|".join(words)}
    if parse is config.switch:
        kind = {"action": "store_true"}
    elif parse in (config.names, config.paths, config.spans):
        kind |= {"nargs": "+", "action": "extend"}
    default = shown_default(name)
    text = f"{declared['help']} ({default})" if default else declared["help"]
    group.add_argument(flag(name), help=text if is_listed else argparse.SUPPRESS, **kind)


def parse(program: str, command: str, arguments: list[str]) -> Json:
    """The checked settings that the user gave for this command."""
    if command not in COMMANDS:
        raise InputError(
            f"{command!r} is not a command. A command comes first: {', '.join(COMMANDS)}."
        )
    found, rest = parser_for(program, command).parse_known_args(arguments)
    own = options_of(command)
    for word in rest:
        if word.startswith("-"):
            unknown = word.partition("=")[0]
            guess = did_you_mean(unknown, map(flag, own))
            raise InputError(f"{unknown} is not a flag. {guess}--help lists them.")
        parsed("output", word, "An argument")  # It must be a path.
    given = {name: parsed(name, value, flag(name)) for name, value in vars(found).items()}
    if command == "compare":
        given["runs"] = rest
    elif rest:
        file, *others = rest
        if others or not (file.endswith(".toml") or os.path.isfile(file)):
            raise InputError(
                f"{rest[-1]!r} follows no flag, and is no TOML file. Put its flag before it, and "
                "quotes around a value with spaces."
            )
        given = with_flags(Path(file).expanduser(), given)

    if command != "train":
        given.pop("plugins", None)  # An adapter's own files say which ones it needs.
        if given.get("dry_run"):
            raise InputError(f"{command} has no --dry-run. Drop it.")
    unused = [name for name in given if name in OPTIONS and name not in own]
    if unused:
        note(f"Not used by {command}: {' '.join(map(flag, unused))}")
    return {name: given[name] for name in given if name not in unused}


def run(command: str, given: Json, arguments: Json) -> None:
    """`arguments` are the keyword arguments of `main`."""
    try:
        module = importlib.import_module(f"minilora.commands.{command}")
        from minilora.options.plugins import take_plugins
        from minilora.options.sources import resolve
        from minilora.run.processes import using_tf32
        from minilora.system.memory import is_out_of_memory
    except ModuleNotFoundError as error:
        raise RunFailed(
            f"{error.name} is not installed for {sys.executable}. In a checkout, "
            "`python scripts/quickstart.py` sets up .venv; then use .venv/bin/python."
        ) from None
    plugins, named = take_plugins(arguments)
    named = check_all(named, "main")
    given = {name: named[name] for name in named.keys() & options_of(command)} | given

    gc.freeze()  # Otherwise every full collection would walk all of torch's modules.
    try:
        if command == "compare":
            module.compare(given.pop("runs"), Config(**given))
        elif command == "train":
            module.train(resolve(given, training=True, objective=plugins.objective), plugins)
        else:
            with using_tf32(given.get("tf32", False)):
                # `evaluate` takes some of its settings from the run that it scores.
                settings = given if command == "evaluate" else resolve(given)
                getattr(module, command)(settings, plugins)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunFailed) or not is_out_of_memory(error):
            raise
        advice = OUT_OF_MEMORY_ADVICE.get(command, "Use less data, as with --max-rows.")
        raise RunFailed(f"Out of memory. {advice}") from None
    finally:
        gc.unfreeze()
