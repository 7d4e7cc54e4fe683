"""hf://datasets/OWNER/NAME[@REVISION][/PATH] -> the files of one config and one split."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import yaml

from minilora.data.row import listed
from minilora.data.splits import (
    HELD_OUT,
    KINDS,
    TRAIN,
    Want,
    announce,
    is_named_for,
    kind_of,
    pick,
)
from minilora.errors import InputError
from minilora.system.hub import NoSuchRevision, Repo
from minilora.system.messages import note

HUB = "hf://datasets/"
SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")

Configs = dict[str, dict[str, list[str]]]  # for each config, the file patterns of each split


def from_hub(source: str, want: Want) -> dict[str, Path]:
    repo, path = open_repo(source)
    chosen = [path]
    if kind_of(path) not in KINDS:
        everything = repo.files()
        folder = f"{path}/" if path else ""
        names = [name for name in everything if name.startswith(folder)]
        chosen = [folder + name for name in pick([n.removeprefix(folder) for n in names], want)]
        # A name alone settles it only if it leaves one file, and says that this is the split.
        is_clear = len(chosen) == 1 and is_named_for(chosen[0], want.words)
        if not is_clear:
            declared = declared_files(repo, path, everything, source, want)
            chosen = checked_by_name(chosen, folder, source) if declared is None else declared
        announce(chosen, names, source, want)
        if repo.unreachable:
            check_cached(chosen, source)
    return {f"{HUB}{repo.name}/{name}": repo.need(name) for name in chosen}


def open_repo(source: str) -> tuple[Repo, str]:
    """The repository, and the path inside it."""
    found = re.fullmatch(HUB + r"([\w.-]+/[\w.-]+)(?:([@/])(.*?))?/*", source)
    if not found:
        raise InputError(f"{source} is not of the form {HUB}OWNER/NAME[@REVISION][/FILE].")
    name, separator, rest = found.groups("")
    if separator != "@":
        return Repo(name, None, "dataset"), rest

    # A revision may have slashes in it, as refs/convert/parquet has. Only the Hub knows where it
    # ends, and git lets no branch's name go on from another's, so the first that exists is it.
    parts = rest.split("/")
    for length in range(1, len(parts) + 1):
        repo = Repo(name, unquote("/".join(parts[:length])), "dataset")
        with suppress(NoSuchRevision):
            repo.files()
            return repo, "/".join(parts[length:])
    where = "in the cache, and the Hub is offline" if repo.unreachable else "on the Hub"
    raise InputError(f"{source}: {name} has no such revision {where}. Check what follows the @.")


def read_configs(repo: Repo, files: list[str]) -> Configs:
    """What the data set's card declares. Many have no card, or none with configs in it."""
    card = repo.find("README.md") if "README.md" in files else None
    text = card.read_text(encoding="utf-8", errors="replace") if card else ""
    header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    configs: Configs = {}
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        for config in yaml.safe_load(header[1] if header else "")["configs"]:
            splits = configs.setdefault(str(config["config_name"]), {})
            for entry in as_list(config.get("data_files", [])):
                split = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
                splits.setdefault(str(split["split"]), []).extend(map(str, as_list(split["path"])))
    return configs


def as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def declared_files(
    repo: Repo, path: str, files: list[str], source: str, want: Want
) -> list[str] | None:
    """The files that the card gives. `path` may be CONFIG or CONFIG/SPLIT, or else a folder."""
    configs = read_configs(repo, files)
    name, _, split = path.partition("/")
    if not path and len(configs) > 1:
        raise several_configs(list(configs), source)
    if not path and configs:
        (name,) = configs
    splits = configs.get(name)
    if not splits or (split and split not in splits):
        return None
    chosen = [split] if split else [other for other in splits if is_named_for(other, want.words)]
    if "train" in chosen:
        chosen = ["train"]
    if not chosen and want is not Want.HELD_OUT and len(splits) == 1:
        chosen = list(splits)
    if not chosen or (len(chosen) > 1 and want is Want.TRAINING):
        place = source.rstrip("/") if path else f"{source.rstrip('/')}/{name}"
        raise InputError(
            f"{source} has the splits {listed(splits)}, and not exactly one of them is named as "
            f"the {want.split} split. Choose one, as in {place}/SPLIT."
        )
    patterns = [pattern.replace("**/", "*") for split in chosen for pattern in splits[split]]
    matching = [file for file in files if any(fnmatchcase(file, glob) for glob in patterns)]
    return [file for file in sorted(matching) if kind_of(file) in KINDS and file != "README.md"]


def checked_by_name(chosen: list[str], folder: str, source: str) -> list[str]:
    """With no card, each folder that holds the split is a config of its own."""
    configs = set()
    for name in chosen:
        folders = PurePosixPath(name.removeprefix(folder)).parts[:-1]
        above_the_split = "/".join(takewhile(lambda part: not is_split(part), folders))
        configs.add(above_the_split)
    configs.discard("")
    if len(configs) > 1:
        raise several_configs(sorted(configs), source)
    return chosen


def is_split(folder: str) -> bool:
    return is_named_for(folder, f"{TRAIN}|{HELD_OUT}")


def several_configs(names: list[str], source: str) -> InputError:
    return InputError(
        f"{source} has several configs: {listed(names)}. Choose one, or give several paths, as in "
        f"{source.rstrip('/')}/CONFIG."
    )


def check_cached(chosen: list[str], source: str) -> None:
    """Offline, the list of files is only what was once fetched."""
    for name in chosen:
        shard = SHARD.match(name)
        if shard and sum(other.startswith(f"{shard[1]}-") for other in chosen) < int(shard[2]):
            raise InputError(
                f"Only some of the {int(shard[2])} files of {source} are in the cache, and the Hub "
                "is offline. Run this once with a connection."
            )
    note(f"Those are the files of {source} in the cache. The Hub may have more.")
