"""What --data names -> the local files of one split, from paths, folders and the Hub."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import filterfalse, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from huggingface_hub import list_repo_files, metadata_load

from minilora.data.rows import listed
from minilora.errors import InputError
from minilora.system.disk import as_list
from minilora.system.hub import download
from minilora.system.terminal import note

SAMPLE = str(Path(__file__).with_name("sample.jsonl"))
HUB = "hf://datasets/"
PROSE = (".txt", ".md", ".markdown")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".markdown", ".parquet")
HIDDEN = re.compile(r"(^|/)(\.|__)")
NOT_DATA = re.compile(
    r"""(^|/) (\. | __ | (
        (readme|licen[cs]e|copying|notice|changelog|citation|contributing|sources|authors)\b
        | (dataset_infos?|dataset_dict|state|metadata|requirements)\.(json|txt)
    )[^/]*$)""",
    re.IGNORECASE | re.VERBOSE,
)
TRAIN = "train|training"
TEST = "test|testing|dev|val|valid|validation|eval|evaluation|heldout"

FindResults = Callable[[list[Path]], set[Path]]  # Which of these files did minilora write?


class Split(NamedTuple):
    name: str
    words: str  # that name it
    other_words: str  # that name the other split


TRAINING = Split("training", TRAIN, TEST)
HELD_OUT = Split("held-out", TEST, TRAIN)  # for --eval-data, which must never be the training rows
TO_SCORE = Split("held-out or only", TEST, TRAIN)  # for `evaluate`


def kind_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def is_data(name: str) -> bool:
    return kind_of(name) in SUFFIXES


def is_named_for(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|[^a-z])({words})(set|data)?($|[^a-z])", name.lower()))


def is_split(name: str) -> bool:
    return is_named_for(name, f"{TRAIN}|{TEST}")


def choose_splits(names: list[str], split: Split, source: str) -> list[str]:
    """Among the lists of a JSON file, or the splits that a data set's card declares."""
    chosen = [name for name in names if is_named_for(name, split.words)]
    if "train" in chosen:
        return ["train"]
    if len(names) == 1 and split is not HELD_OUT:
        return names
    if not chosen or (len(chosen) > 1 and split is TRAINING):
        raise InputError(
            f"{source} has the splits {listed(names)}, and not exactly one of them is named as the "
            f"{split.name} split. Give it its own file, or on the Hub name it as /CONFIG/SPLIT."
        )
    return chosen


def choose_files(names: list[str], split: Split) -> list[str]:
    """Among the relative paths of a folder or a repository."""
    data = list(filter(is_data, filterfalse(NOT_DATA.search, sorted(names))))
    if any(kind_of(name) not in PROSE for name in data):  # Then Markdown is documentation.
        data = [name for name in data if kind_of(name) not in (".md", ".markdown")]
    data = [name for name in data if not is_named_for(name, split.other_words)]
    return [name for name in data if is_named_for(name, split.words)] or data


def announce(chosen: list[str], names: list[str], source: str, split: Split) -> None:
    """Name the files that are read, and those that are not."""
    left = sorted(filterfalse(HIDDEN.search, set(names) - set(chosen)))
    if not chosen:
        raise InputError(
            f"{source} has no {split.name} file of a known kind {SUFFIXES}. It holds "
            f"{listed(left)}. Name the file itself, or convert it."
        )
    note(f"From {source}: {', '.join(chosen)}" + (f" (not {listed(left)})" if left else ""))


def find_files(sources: Sequence[str], split: Split, find_results: FindResults) -> dict[str, Path]:
    """Each file once, under the name that messages call it by."""
    files: dict[str, Path] = {}
    for source in sources or [SAMPLE]:
        path = Path(source).expanduser()
        if source.startswith("hf://"):
            files |= from_hub(source, split)
        elif path.is_dir():
            files |= from_folder(path, split, find_results)
        elif not path.exists():
            raise InputError(
                f"{source} does not exist. Check the path. For a data set on the Hub, write "
                f"{HUB}OWNER/NAME"
            )
        elif is_data(source):
            files[source] = path
        else:
            raise InputError(f"{source} is not a known kind of file. Use one of {SUFFIXES}.")
    return files


def files_in(folder: Path) -> dict[str, Path]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file for file in files}


def from_folder(folder: Path, split: Split, find_results: FindResults) -> dict[str, Path]:
    files = files_in(folder)
    # A run inside its own data folder would otherwise find its metrics there when it resumes.
    results = find_results(list(files.values()))
    names = [name for name in files if files[name] not in results]
    chosen = choose_files(names, split)
    announce(chosen, list(files), str(folder), split)
    return {str(files[name]): files[name] for name in chosen}


def from_hub(source: str, split: Split) -> dict[str, Path]:
    """hf://datasets/OWNER/NAME[@REVISION][/PATH], where PATH may also be CONFIG[/SPLIT]."""
    found = re.fullmatch(HUB + r"([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/*", source)
    if not found:
        raise InputError(f"{source} is not of the form {HUB}OWNER/NAME[@REVISION][/FILE].")
    repo, revision, path = found.groups("")
    # A revision may have slashes in it, as refs/convert/parquet has. Only the Hub knows where it
    # ends, and git lets no branch's name go on from another's, so the first that exists is it.
    revision = unquote(revision or "main")
    while True:
        try:
            everything, is_whole = list_files(repo, revision)
            break
        except InputError:
            if not (found[2] and path):
                raise
            part, _, path = path.partition("/")
            revision += f"/{part}"

    chosen = [path]
    if not is_data(path):
        folder = f"{path}/".lstrip("/")
        names = [name for name in everything if name.startswith(folder)]
        inside = choose_files([name.removeprefix(folder) for name in names], split)
        chosen = [folder + name for name in inside]
        # A name alone settles it only if it leaves one file, and says that this is the split.
        if len(chosen) != 1 or not is_named_for(chosen[0], split.words):
            configs = read_configs(repo, revision) if "README.md" in everything else {}
            declared = declared_files(configs, path, everything, source, split)
            if declared is None:  # Then each folder that holds the split is a config of its own.
                check_one_config(set(filter(None, map(above_the_split, inside))), source)
            else:
                chosen = declared
        announce(chosen, names, source, split)
        if not is_whole:
            check_shards(chosen, source)
    local = download(repo, revision, [], "dataset", needed=chosen)
    return {f"{HUB}{repo}/{name}": local / name for name in chosen}


def list_files(repo: str, revision: str) -> tuple[list[str], bool]:
    """The data set's files, and whether that is surely all. Offline it is what was once fetched."""
    with suppress(Exception):  # If the cache cannot stand in, download() names the cause.
        return list_repo_files(repo, repo_type="dataset", revision=revision), True
    return list(files_in(download(repo, revision, [], "dataset"))), False


def read_configs(repo: str, revision: str) -> dict[str, dict[str, list[str]]]:
    """For each config that the card declares, the file patterns of each split."""
    configs: dict[str, dict[str, list[str]]] = {}
    folder = download(repo, revision, ["README.md"], "dataset")
    with suppress(Exception):  # Many cards declare none, and any part of one may be malformed.
        for config in (metadata_load(folder / "README.md") or {})["configs"]:
            splits = configs.setdefault(str(config["config_name"]), {})
            for entry in as_list(config.get("data_files", [])):
                entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
                splits.setdefault(str(entry["split"]), []).extend(map(str, as_list(entry["path"])))
    return configs


def declared_files(
    configs: dict[str, dict[str, list[str]]], path: str, files: list[str], source: str, split: Split
) -> list[str] | None:
    """It is None if the card does not know `path`."""
    if not path:
        check_one_config(configs, source)
        path = "".join(configs)
    config, _, named = path.partition("/")
    splits = configs.get(config)
    if not splits or (named and named not in splits):
        return None
    chosen = [named] if named else choose_splits(list(splits), split, source)
    patterns = [pattern.replace("**/", "*") for name in chosen for pattern in splits[name]]
    matching = [file for file in files if any(fnmatchcase(file, glob) for glob in patterns)]
    return sorted(filter(is_data, set(matching) - {"README.md"}))


def above_the_split(name: str) -> str:
    return "/".join(takewhile(lambda folder: not is_split(folder), name.split("/")[:-1]))


def check_one_config(configs: Collection[str], source: str) -> None:
    if len(configs) > 1:
        raise InputError(
            f"{source} has several configs: {listed(sorted(configs))}. Choose one, or give several "
            f"paths, as in {HUB}OWNER/NAME/CONFIG."
        )


def check_shards(cached: list[str], source: str) -> None:
    shards = Counter(re.findall(r"(.*)-\d{5}-of-(\d{5})", "\n".join(cached)))
    for (_, total), found in shards.items():
        if found < int(total):
            raise InputError(
                f"Only some of the {int(total)} files of {source} are in the cache, and the Hub is "
                "out of reach. Run this once with a connection."
            )
    note(f"Those are the files of {source} in the cache. The Hub may have more.")
