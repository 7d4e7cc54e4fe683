"""What --data names -> local files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from minilora.errors import InputError, nearest
from minilora.system.hub import Repo
from minilora.system.messages import note

SAMPLE = Path(__file__).with_name("sample.jsonl")
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".markdown", ".parquet")
HUB = "hf://datasets/"
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|contributing|sources|authors)\b"
    r"|(dataset_infos?|dataset_dict|state|metadata|requirements)\.(json|txt)",
    re.IGNORECASE,
)
TRAIN = "train|training"
HELD_OUT = "test|testing|dev|val|valid|validation|eval|evaluation|heldout"

FindResults = Callable[[list[Path]], set[Path]]  # Which of these files did minilora write?


def kind_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def is_named_for(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|[^a-z])({words})(set|data)?($|[^a-z])", name.lower()))


def may_be_data(name: str) -> bool:
    path = PurePosixPath(name)
    hidden = any(folder.startswith((".", "__")) for folder in path.parts)
    return kind_of(name) in KINDS and not NOT_DATA.match(path.name) and not hidden


def pick(names: list[str], source: str, held_out: bool) -> list[str]:
    """The training or the held-out files, among the relative paths of a folder or repository."""
    data = [name for name in sorted(names) if may_be_data(name)]
    # Beside tables, Markdown is documentation.
    if any(kind_of(name) not in (".txt", ".md", ".markdown") for name in data):
        data = [name for name in data if kind_of(name) not in (".md", ".markdown")]
    wanted = HELD_OUT if held_out else TRAIN
    unwanted = TRAIN if held_out else HELD_OUT
    data = [name for name in data if not is_named_for(name, unwanted)]
    chosen = [name for name in data if is_named_for(name, wanted)] or data
    if not chosen:
        raise InputError(
            f"{source} has no {'held-out' if held_out else 'training'} file of a known kind "
            f"({', '.join(KINDS)}). Name the file itself."
        )
    left = [name for name in sorted(names) if name not in chosen and kind_of(name) in KINDS]
    note(f"From {source}: {', '.join(chosen)}" + (f" (not {', '.join(left)})" if left else ""))
    return chosen


def from_hub(source: str, held_out: bool) -> dict[str, Path]:
    found = re.fullmatch(HUB + r"([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*?)/?", source)
    if not found:
        raise InputError(f"{source} is not of the form {HUB}OWNER/NAME[/FILE].")
    repo_name, revision, path = found.groups()
    repo = Repo(repo_name, revision, "dataset")
    names = [path]
    if kind_of(path) not in KINDS:
        folder = f"{path}/" if path else ""
        inside = [name.removeprefix(folder) for name in repo.files() if name.startswith(folder)]
        names = [folder + name for name in pick(inside, source, held_out)]
    return {f"{HUB}{repo.name}/{name}": repo.need(name) for name in names}


def from_folder(source: str, find_results: FindResults, held_out: bool) -> dict[str, Path]:
    folder = Path(source).expanduser()
    files = [file for file in folder.rglob("*") if file.is_file()]
    # A run inside its own data folder would otherwise find its metrics there when it resumes.
    results = find_results(files)
    if results:
        note(f"{len(results):,} files in {source} are minilora's own results, and not data.")
    names = [file.relative_to(folder).as_posix() for file in files if file not in results]
    return {str(folder / name): folder / name for name in pick(names, source, held_out)}


def find_files(
    sources: Sequence[str], find_results: FindResults, held_out: bool
) -> dict[str, Path]:
    """Each file, under the name that messages call it by."""
    files: dict[str, Path] = {}
    for source in sources or [str(SAMPLE)]:
        path = Path(source).expanduser()
        if source.startswith("hf://"):
            found = from_hub(source, held_out)
        elif path.is_dir():
            found = from_folder(source, find_results, held_out)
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
