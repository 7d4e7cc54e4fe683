"""What --data names -> local files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from minilora.data.hub_files import HUB, from_hub
from minilora.data.splits import KINDS, Want, announce, kind_of, pick
from minilora.errors import InputError, did_you_mean
from minilora.system.messages import note

SAMPLE = Path(__file__).with_name("sample.jsonl")

FindResults = Callable[[list[Path]], set[Path]]  # Which of these files did minilora write?


def from_folder(source: str, find_results: FindResults, want: Want) -> dict[str, Path]:
    folder = Path(source).expanduser()
    files = [file for file in folder.rglob("*") if file.is_file()]
    # A run inside its own data folder would otherwise find its metrics there when it resumes.
    results = find_results(files)
    if results:
        note(f"{len(results):,} files in {source} are minilora's own results, and not data.")
    names = [file.relative_to(folder).as_posix() for file in files if file not in results]
    chosen = pick(names, want)
    announce(chosen, names, source, want)
    return {str(folder / name): folder / name for name in chosen}


def find_files(sources: Sequence[str], find_results: FindResults, want: Want) -> dict[str, Path]:
    """Each file, under the name that messages call it by."""
    files: dict[str, Path] = {}
    for source in sources or [str(SAMPLE)]:
        path = Path(source).expanduser()
        if source.startswith("hf://"):
            found = from_hub(source, want)
        elif path.is_dir():
            found = from_folder(source, find_results, want)
        elif not path.exists():
            guess = did_you_mean(path.name, [file.name for file in path.parent.glob("*")])
            raise InputError(
                f"{source} does not exist. {guess}Check the path. For a data set on the Hub, write "
                f"{HUB}OWNER/NAME"
            )
        elif kind_of(source) not in KINDS:
            raise InputError(f"{source} is not a known kind of file. Use {', '.join(KINDS)}.")
        else:
            found = {source: path}
        for name in files.keys() & found.keys():
            note(f"{name} is named twice, and read once.")
        files |= found
    return files
