"""Flags and TOML into a Config; errors into messages. Torch is imported only to run a command."""

import argparse
import gc
import importlib
import io
import sys
from pathlib import Path
from typing import NoReturn

from minilora.config import OPTIONS, Names, checked, flag, kinds, read_toml
from minilora.console import ReaderGone, guarded_streams
from minilora.disk import Json
from minilora.folder import names
from minilora.folder.listing import read_listing
from minilora.folder.unlisted import is_marked
from minilora.messages import InputError, RunFailed, chose, nearest, note

COMMANDS = {
    "train": "Train a LoRA adapter.",
    "evaluate": "Measure the loss on a data file.",
    "generate": "Answer a prompt or a file of prompts, or chat.",
    "merge": "Fold an adapter into its model.",
    "preview": "Show the tokens that training would see and learn.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def parser_for(command: str) -> Parser:
    """It knows every command's flags, so that one command line or file can serve them all."""
    parser = Parser(
        prog=f"minilora {command}",
        usage="%(prog)s [FILE.toml] [flags]",
        description=COMMANDS[command],
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", help="TOML whose keys are the flags' names; flags win")
    for name, entry in OPTIONS.items():
        types, words = kinds(name)
        default = " ".join(entry.default) if isinstance(entry.default, tuple) else entry.default
        shown = "" if default is None or default is False or default == "" else f" ({default})"
        text = (entry.metadata["help"] + shown).replace("%", "%%")
        how: Json = {"help": text if command in entry.metadata["commands"] else argparse.SUPPRESS}
        if bool in types:
            how["action"] = "store_true"
        elif Names in types:
            how |= {"nargs": "+", "action": "extend"}
            how["metavar"] = "PATH" if "data" in name else "NAME"
        elif str in types:
            how["metavar"] = "TEXT"
        else:
            how["metavar"] = "|".join([*words, "N"] if int in types or float in types else words)
        parser.add_argument(flag(name), **how)
    return parser


def parse(command: str, arguments: list[str]) -> Json:
    """The settings that the user gave for this command, checked."""
    for argument in arguments:
        if any("\ud800" <= character <= "\udfff" for character in argument):
            raise InputError(f"The argument {argument!r} is not valid text. Use UTF-8.")
    found, rest = parser_for(command).parse_known_args(arguments)
    if unknown := [word.partition("=")[0] for word in rest if word.startswith("-")]:
        valid = [flag(name) for name in OPTIONS if command in OPTIONS[name].metadata["commands"]]
        raise InputError(f"{unknown[0]} is not a flag. Did you mean {nearest(unknown[0], valid)}?")
    flags = vars(found)
    file = flags.pop("file", None)
    if rest or (file and not file.endswith(".toml") and not Path(file).is_file()):
        raise InputError(
            f"{(rest or [file])[0]!r} follows no flag, and is no TOML file. Put its flag before "
            "it, and quotes around a value with spaces."
        )
    given = read_toml(Path(file).expanduser()) if file else {}
    if "epochs" in flags and "steps" in given and "steps" not in flags:  # flags win
        del given["steps"]
    given |= {name: checked(name, value, flag(name)) for name, value in flags.items()}
    if command != "train" and given.get("dry_run"):
        raise InputError(f"{command} has no --dry-run. Drop it.")
    if others := [name for name in given if command not in OPTIONS[name].metadata["commands"]]:
        note(f"Not used by {command}: {' '.join(map(flag, others))}")
    given = {name: value for name, value in given.items() if name not in others}
    if file and "output" in given and "output" not in flags:
        given["output"] = output_of(Path(file).expanduser(), given)
    return given


def output_of(file: Path, given: Json) -> str:
    """The --output that a file sets. A run.toml that was copied still names the original run."""
    own, named = file.parent, Path(given["output"]).expanduser()
    written_by_a_run = file.name == names.SETTINGS and is_marked(own, file.name)
    if not written_by_a_run or own.resolve() == named.resolve():
        return given["output"]
    if given.get("resume") and names.SETTINGS in read_listing(own).files:
        chose("output", own, f"the run that {file} lies in, though it names {named}")
        return str(own)
    if given.get("overwrite") and read_listing(named).files:
        raise InputError(
            f"{file} names {named} as its output, which is not its own folder. "
            "Add --output to say which folder --overwrite is to replace."
        )
    return given["output"]


def run(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:<10}{text}" for name, text in COMMANDS.items()]
        print("usage: minilora COMMAND [FILE.toml] [flags]\n", *lines, sep="\n")
        return
    if (command := arguments[0]) not in COMMANDS:
        raise InputError(
            f"{command!r} is not a command. Did you mean {nearest(command, COMMANDS)}?"
        )
    given = parse(command, arguments[1:])
    try:
        module = importlib.import_module(f"minilora.{command}")
        from minilora.device import out_of_memory
        from minilora.settings import settle
    except ModuleNotFoundError as error:
        raise RunFailed(
            f"{error.name} is not installed for {sys.executable}. In a checkout, "
            "`python scripts/quickstart.py` sets up .venv; then use .venv/bin/python."
        ) from None
    gc.freeze()  # or every full collection would walk all of torch's modules
    try:
        getattr(module, command)(settle(given, training=command == "train"))
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunFailed) or not out_of_memory(error):
            raise
        raise RunFailed("Out of memory. Try --quant nf4, or smaller batches or rows.") from None
    finally:
        gc.unfreeze()


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console that cannot show all text
    arguments = sys.argv[1:] if arguments is None else arguments
    with guarded_streams(writes_files=arguments[:1] in (["train"], ["merge"])):
        try:
            run(arguments)
            sys.stdout.flush()
        except (InputError, RunFailed) as error:
            print(f"minilora: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print("\nminilora: interrupted.", file=sys.stderr)
            return 1
        except ReaderGone:  # as after `| head`, which has all that it wanted
            pass
    return 0
