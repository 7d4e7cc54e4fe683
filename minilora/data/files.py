"""What --data names -> local files."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from minilora.folder.listing import results_among
from minilora.hub import Repo
from minilora.messages import InputError, nearest, note

SAMPLE = Path(__file__).with_name("sample.jsonl")
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".markdown", ".parquet")
HUB = "hf://datasets/"
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|contributing|sources|authors)\b"
    r"|(dataset_infos?|dataset_dict|state|metadata|requirements)\.(json|txt)",
    re.IGNORECASE,
)
TRAIN, HELD_OUT = "train|training", "test|testing|dev|val|valid|validation|eval|evaluation|heldout"


def kind_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def in_split(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|[^a-z])({words})(set|data)?($|[^a-z])", name.lower()))


def pick(names: list[str], source: str, held_out: bool) -> list[str]:
    """The data files of one split, among the relative paths of a folder or repository."""
    data = [
        name
        for name in sorted(names)
        if kind_of(name) in KINDS
        and not NOT_DATA.match(PurePosixPath(name).name)
        and not any(part.startswith((".", "__")) for part in name.split("/"))
    ]
    # Beside tables, Markdown is documentation.
    if any(kind_of(name) not in (".txt", ".md", ".markdown") for name in data):
        data = [name for name in data if kind_of(name) not in (".md", ".markdown")]
    ours, other = (HELD_OUT, TRAIN) if held_out else (TRAIN, HELD_OUT)
    rest = [name for name in data if not in_split(name, other)]
    chosen = [name for name in rest if in_split(name, ours)] or rest
    if not chosen:
        raise InputError(
            f"{source} has no {'held-out' if held_out else 'training'} file of a known kind "
            f"({', '.join(KINDS)}). Name the file itself."
        )
    left = [name for name in sorted(names) if name not in chosen and kind_of(name) in KINDS]
    note(f"From {source}: {', '.join(chosen)}" + (f" (not {', '.join(left)})" if left else ""))
    return chosen


def from_hub(source: str, held_out: bool) -> dict[str, Path]:
    parts = re.fullmatch(HUB + r"([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*?)/?", source)
    if not parts:
        raise InputError(f"{source} is not of the form {HUB}OWNER/NAME[/FILE].")
    repo, names = Repo(parts[1], parts[2], "dataset"), [parts[3]]
    if kind_of(parts[3]) not in KINDS:
        folder = f"{parts[3]}/" if parts[3] else ""
        inside = [name.removeprefix(folder) for name in repo.files() if name.startswith(folder)]
        names = [folder + name for name in pick(inside, source, held_out)]
    return {f"{HUB}{repo.name}/{name}": repo.need(name) for name in names}


def from_folder(source: str, held_out: bool) -> dict[str, Path]:
    folder = Path(source).expanduser()
    files = [file for file in folder.rglob("*") if file.is_file()]
    # A run inside its own data folder would otherwise find its metrics there when it resumes.
    if results := results_among(files):
        note(f"{len(results):,} files in {source} are minilora's own results, and not data.")
    names = [file.relative_to(folder).as_posix() for file in files if file not in results]
    return {str(folder / name): folder / name for name in pick(names, source, held_out)}


def find_files(sources: Sequence[str], held_out: bool = False) -> dict[str, Path]:
    """Each file, under the name that messages call it by."""
    files: dict[str, Path] = {}
    for source in sources or [str(SAMPLE)]:
        path = Path(source).expanduser()
        if source.startswith("hf://"):
            found = from_hub(source, held_out)
        elif path.is_dir():
            found = from_folder(source, held_out)
        elif not path.exists():
            beside = [str(file) for file in path.parent.glob("*") if kind_of(file.name) in KINDS]
            guess = f"Did you mean {nearest(source, beside)}?" if beside else "Check the path."
            raise InputError(f"{source} does not exist. {guess}")
        elif kind_of(source) not in KINDS:
            raise InputError(f"{source} is not a known kind of file. Use {', '.join(KINDS)}.")
        else:
            found = {source: path}
        for name in files.keys() & found.keys():
            note(f"{name} is named twice, and read once.")
        files |= found
    return files
