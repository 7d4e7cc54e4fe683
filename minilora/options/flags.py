"""A command line, and the TOML file that it may name, into checked settings."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from minilora.errors import InputError, did_you_mean
from minilora.formats.run_folder import names
from minilora.formats.run_folder.listing import read_listing
from minilora.formats.run_folder.unlisted import is_marked
from minilora.options.checks import checked, checked_path
from minilora.options.config import (
    OPTIONS,
    STORED_ONLY,
    Names,
    Numbers,
    flag,
    options_of,
    shown_default,
    types_of,
    words_of,
)
from minilora.options.toml_file import read_toml
from minilora.system.disk import HALF, Json
from minilora.system.messages import chose, note

COMMANDS = {
    "train": "Train a LoRA adapter.",
    "evaluate": "Score a run's held-out rows or a data file, and show the worst rows.",
    "compare": "Put the settings, scores and curves of runs side by side.",
    "generate": "Answer a prompt or a file of prompts, or chat.",
    "merge": "Fold an adapter into its model.",
    "preview": "Show the tokens that training would see and learn.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def parser_for(program: str, command: str) -> Parser:
    """It knows every command's flags, so that one command line or file can serve them all."""
    parser = Parser(
        prog=f"{program} {command}",
        usage=f"%(prog)s {'RUN...' if command == 'compare' else '[FILE.toml]'} [flags]",
        description=COMMANDS[command],
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    if command == "compare":
        parser.add_argument("runs", nargs="*", metavar="RUN", help="a folder that train wrote")
    else:
        parser.add_argument("file", nargs="?", help="TOML with the flags' names as keys; flags win")
    own = set(options_of(command)).difference(STORED_ONLY)
    for name in OPTIONS:
        text = help_text(name) if name in own else argparse.SUPPRESS
        parser.add_argument(flag(name), help=text, **argument_kind(name))
    return parser


def help_text(name: str) -> str:
    text = OPTIONS[name].metadata["help"]
    if shown_default(name):
        text += f" ({shown_default(name)})"
    return text.replace("%", "%%")


def argument_kind(name: str) -> Json:
    types = types_of(name)
    if bool in types:
        return {"action": "store_true"}
    if Names in types:
        return {"nargs": "+", "action": "extend", "metavar": "PATH" if "data" in name else "NAME"}
    if Numbers in types:
        return {"nargs": "+", "action": "extend", "metavar": "N"}
    if str in types:
        return {"metavar": "TEXT"}
    choices = words_of(name)
    if int in types or float in types:
        choices.append("N")
    return {"metavar": "|".join(choices)}


def parse(program: str, command: str, arguments: list[str]) -> Json:
    """The settings that the user gave for this command."""
    for argument in arguments:
        if HALF.search(argument):
            raise InputError(f"The argument {argument!r} is not valid text. Use UTF-8.")
    found, rest = parser_for(program, command).parse_known_args(arguments)
    flags = vars(found)
    file = flags.pop("file", None)
    runs = flags.pop("runs", [])
    if command == "compare":  # A run may also stand after a flag.
        runs += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    check_leftovers(command, file, rest)

    given = read_toml(Path(checked_path(file, "The TOML file")).expanduser()) if file else {}
    if "epochs" in flags and "steps" not in flags:
        given.pop("steps", None)  # Flags win, but the file's steps would beat these epochs.
    if "data" in flags:  # With other data, this repeats no earlier run.
        given = {name: value for name, value in given.items() if name not in STORED_ONLY}
        if given.get("ignore_columns") == ("others",):
            del given["ignore_columns"]
    has_other_model = flags.get("model") not in (None, given.get("model"))
    if has_other_model and len(given.get("revision", "")) == 40:
        del given["revision"]  # It is a commit of the file's own model.
    given |= {name: checked(name, value, flag(name)) for name, value in flags.items()}
    holds_none_out = "eval_fraction" in flags and given["eval_fraction"] == 0
    if holds_none_out and "metric" not in flags and given.get("metric"):
        given["metric"] = ()
        note(f"The metric in {file} is not used, since --eval-fraction 0 holds no rows out.")
    if command != "train":
        given.pop("plugins", None)  # An adapter's own files say which ones it needs.
        if given.get("dry_run"):
            raise InputError(f"{command} has no --dry-run. Drop it.")
    unused = [name for name in given if name in OPTIONS and name not in options_of(command)]
    if unused:
        note(f"Not used by {command}: {' '.join(map(flag, unused))}")
    given = {name: value for name, value in given.items() if name not in unused}
    if file and "output" in given and "output" not in flags:
        given["output"] = output_of(Path(file).expanduser(), given)
    if command == "compare":
        given["runs"] = [checked_path(run, "A run") for run in runs]
    return given


def check_leftovers(command: str, file: str | None, rest: list[str]) -> None:
    for word in rest:
        if word.startswith("-"):
            unknown = word.partition("=")[0]
            guess = did_you_mean(unknown, map(flag, options_of(command)))
            raise InputError(f"{unknown} is not a flag. {guess}--help lists them.")
    if file and not file.endswith(".toml") and not os.path.isfile(file):
        rest = [*rest, file]
    if rest:
        raise InputError(
            f"{rest[0]!r} follows no flag, and is no TOML file. Put its flag before it, and quotes "
            "around a value with spaces."
        )


def output_of(file: Path, given: Json) -> str:
    """The --output that a file sets. A run.toml that was copied still names the original run."""
    own_folder = file.parent
    named = Path(given["output"]).expanduser()
    written_by_a_run = file.name == names.SETTINGS and is_marked(own_folder, file.name)
    if not written_by_a_run or own_folder.resolve() == named.resolve():
        return given["output"]
    if given.get("resume") and names.SETTINGS in read_listing(own_folder).files:
        chose("output", own_folder, f"the run that {file} lies in, though it names {named}")
        return str(own_folder)
    if given.get("overwrite") and read_listing(named).files:
        raise InputError(
            f"{file} names {named} as its output, which is not its own folder. "
            "Add --output to say which folder --overwrite is to replace."
        )
    return given["output"]
