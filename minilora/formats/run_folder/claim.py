"""Which folder a command writes, and whether it may replace what is there."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.formats.run_folder.owner import Folder, hold
from minilora.system.messages import chose, note

Writer = Literal["train", "merge", "save"]
# transformers would put an adapter that it finds in a model's folder on top of that model.
MODEL_NEEDS = (*names.MODEL_FILES, "adapter_config.json")
WEIGHTS_OF_A_MODEL = (*names.MODEL_WEIGHTS, "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Request:
    """Where a command is to write, and what it reads, which it must not replace."""

    output: str | None
    model: str
    adapter: str | None = None
    tokenizer: str | None = None
    resume: bool = False
    overwrite: bool = False


@contextmanager
def claim(request: Request, writer: Writer = "train") -> Iterator[Folder]:
    """Hold the folder that --output names, or a new one. Yields the folder to write in."""
    if request.output:
        path = Path(request.output).expanduser()
    else:
        model = Path(request.model).name.lower()
        path = Path("runs", f"{model}-{time.strftime('%Y%m%d-%H%M%S')}")
    check_sources(request, path)
    with hold(path, new=not request.output) as folder:
        check_earlier_results(request, folder, writer)
        if writer == "train":
            yield folder_for_run(request, folder)
        else:
            yield folder


def check_sources(request: Request, path: Path) -> None:
    root = path.resolve()
    replaced = (root, root / names.BEST, root / names.NEXT, root / names.NEXT / names.BEST)
    for source in (request.model, request.adapter, request.tokenizer):
        if source and Path(source) in replaced:
            raise InputError(f"--output {path} would replace {source}. Choose another folder.")


def check_earlier_results(request: Request, folder: Folder, writer: Writer) -> None:
    unfinished = [f"{names.NEXT}/{name}" for name in folder.replacement().results()]
    earlier = folder.results() + unfinished
    if not earlier:
        check_no_model(folder.path)
    elif writer == "merge" and (unfinished or not is_merge(folder)):
        raise InputError(
            f"{folder.path} holds a run or an adapter ({earlier[0]}), and a merge replaces only "
            "an earlier merge. Choose another --output."
        )
    elif not (request.resume or request.overwrite):
        resume = "--resume to go on, or " if writer == "train" else ""
        raise InputError(
            f"{folder.path} holds earlier results ({earlier[0]}). Choose another --output, "
            f"or add {resume}--overwrite to replace them."
        )
    elif not request.resume:
        # If the user has put other weights in place of ours, they still need the files around them.
        folder.require(name for name in folder.listing.files if name.endswith(".safetensors"))
        if unfinished:
            note(f"The unfinished run in {folder.path / names.NEXT} is replaced too.")


def is_merge(folder: Folder) -> bool:
    """The best/ of a full fine-tune is a model too, but it has no list of its own."""
    listed = folder.listing.files
    has_list = (folder.path / names.LIST).is_file()
    return has_list and "config.json" in listed and names.SETTINGS not in listed


def check_no_model(path: Path) -> None:
    weights = [name for name in WEIGHTS_OF_A_MODEL if (path / name).exists()]
    if weights and (path / "config.json").exists():
        raise InputError(
            f"{path} holds a model (config.json, {weights[0]}) with no list to show that minilora "
            "wrote it, so it is never replaced. Choose another --output, or remove it yourself."
        )


def folder_for_run(request: Request, folder: Folder) -> Folder:
    """A run that is to replace a result works beside it, so that a failed one costs nothing."""
    replacement = folder.replacement()
    if request.resume and not (request.overwrite and replacement.owns(names.SETTINGS)):
        return folder  # `overwrite` beside `resume` says that the run to resume is a replacement
    if not request.resume and not folder.results():
        return folder
    reason = f"the result in {folder.path} is replaced only when this run has finished"
    chose("writing in", replacement.path, reason)
    return replacement


def weight_names(lora: bool, tokenizer: bool) -> tuple[str, ...]:
    """The names that an adapter needs, with or without a tokenizer, or that a model needs."""
    if not lora:
        return MODEL_NEEDS
    return names.ADAPTER_FILES + (names.TOKENIZER_FILES if tokenizer else ())


def check_run_names(folder: Folder, weights: tuple[str, ...], best: bool, events: bool) -> None:
    """Refuse now, and not after hours of training, if a name that the run needs is taken."""
    moved = list(weights)
    if best:
        moved += [f"{names.BEST}/{name}" for name in weights]
    working = [*names.WORKING_FILES, *([names.EVENTS] if events else [])]
    folder.require(moved)
    folder.require(working, follow_links=True)
    if folder.replaces:
        folder.replaces.require(moved + working)


@contextmanager
def replacing_result(request: Request, writer: Writer, needs: tuple[str, ...]) -> Iterator[Path]:
    """Yields an empty folder, whose files then become the one result in --output."""
    with claim(request, writer) as folder:
        folder.require(needs)
        with folder.staged(replacing=folder.listing.files) as staging:
            yield staging
        folder.replacement().clear()  # A later --resume would let it replace this result.
