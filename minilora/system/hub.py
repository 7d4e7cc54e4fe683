"""A model or a data set as a local folder. One from the Hugging Face Hub lies in its cache."""

import glob
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download
from tqdm import tqdm

from minilora.errors import InputError
from minilora.models.stream import weight_files
from minilora.system.terminal import did_you_mean, note

# fmt: off
PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
)
SMALL_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
    "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json",
    *PROCESSOR_FILES,
)
# fmt: on
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
CAUSES: dict[type, str] = {
    errors.GatedRepoError: f"it is gated. Accept its terms on its Hub page, then {LOG_IN}",
    errors.RepositoryNotFoundError: f"it does not exist or is private. Check the name, or {LOG_IN}",
    errors.RevisionNotFoundError: "it has no such revision. Give another --revision",
}
OTHER_REMEDY = (
    f"Check the connection, HF_HUB_OFFLINE, any proxy and the free disk space, or {LOG_IN}"
)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
ALIASES = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B",
    "smollm2-135m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m-instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b-instruct": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "llama-3-8b": "meta-llama/Meta-Llama-3-8B",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B",
    "llama-3-8b-instruct": "meta-llama/Meta-Llama-3-8B-Instruct",
    "llama-3.1-8b-instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.2-1b-instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.2-3b-instruct": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-2-7b": "meta-llama/Llama-2-7b-hf",
    "llama-2-7b-chat": "meta-llama/Llama-2-7b-chat-hf",
    "llama-2-13b": "meta-llama/Llama-2-13b-hf",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "mistral-7b-v0.1": "mistralai/Mistral-7B-v0.1",
    "mistral-7b-v0.2": "mistralai/Mistral-7B-Instruct-v0.2",  # v0.2 has no base repository
    "mistral-7b-v0.3": "mistralai/Mistral-7B-v0.3",
    "mistral-7b-v0.3-instruct": "mistralai/Mistral-7B-Instruct-v0.3",
    "mistral-nemo": "mistralai/Mistral-Nemo-Base-2407",
    "mistral-nemo-instruct": "mistralai/Mistral-Nemo-Instruct-2407",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B",
    "qwen2.5-0.5b-instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B",
    "qwen2.5-1.5b-instruct": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-3b": "Qwen/Qwen2.5-3B",
    "qwen2.5-3b-instruct": "Qwen/Qwen2.5-3B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B",
    "qwen2.5-7b-instruct": "Qwen/Qwen2.5-7B-Instruct",
    "qwen2.5-14b": "Qwen/Qwen2.5-14B",
    "qwen2.5-14b-instruct": "Qwen/Qwen2.5-14B-Instruct",
    "qwen2.5-32b": "Qwen/Qwen2.5-32B",
    "qwen2.5-32b-instruct": "Qwen/Qwen2.5-32B-Instruct",
    "qwen2.5-72b": "Qwen/Qwen2.5-72B",
    "qwen2.5-72b-instruct": "Qwen/Qwen2.5-72B-Instruct",
    "qwen3-0.6b": "Qwen/Qwen3-0.6B",  # A Qwen 3 with no suffix is the tuned one.
    "qwen3-0.6b-base": "Qwen/Qwen3-0.6B-Base",
    "qwen3-1.7b": "Qwen/Qwen3-1.7B",
    "qwen3-1.7b-base": "Qwen/Qwen3-1.7B-Base",
    "qwen3-4b": "Qwen/Qwen3-4B",
    "qwen3-4b-base": "Qwen/Qwen3-4B-Base",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "qwen3-8b-base": "Qwen/Qwen3-8B-Base",
    "qwen3-14b": "Qwen/Qwen3-14B",
    "qwen3-14b-base": "Qwen/Qwen3-14B-Base",
    "qwen3-32b": "Qwen/Qwen3-32B",  # It has no base repository.
    "qwen3-4b-instruct-2507": "Qwen/Qwen3-4B-Instruct-2507",
    "qwen3.5-0.8b": "Qwen/Qwen3.5-0.8B",
    "qwen3.5-0.8b-base": "Qwen/Qwen3.5-0.8B-Base",
    "qwen3.5-2b": "Qwen/Qwen3.5-2B",
    "qwen3.5-2b-base": "Qwen/Qwen3.5-2B-Base",
    "qwen3.5-4b": "Qwen/Qwen3.5-4B",
    "qwen3.5-4b-base": "Qwen/Qwen3.5-4B-Base",
    "qwen3.5-9b": "Qwen/Qwen3.5-9B",
    "qwen3.5-9b-base": "Qwen/Qwen3.5-9B-Base",
    "qwen3.5-27b": "Qwen/Qwen3.5-27B",
    "falcon-7b": "tiiuae/falcon-7b",
    "falcon-7b-instruct": "tiiuae/falcon-7b-instruct",
    "falcon-40b": "tiiuae/falcon-40b",
    "falcon-40b-instruct": "tiiuae/falcon-40b-instruct",
    "falcon-rw-1b": "tiiuae/falcon-rw-1b",
    "falcon3-1b-base": "tiiuae/Falcon3-1B-Base",
    "falcon3-1b-instruct": "tiiuae/Falcon3-1B-Instruct",
    "falcon3-3b-base": "tiiuae/Falcon3-3B-Base",
    "falcon3-3b-instruct": "tiiuae/Falcon3-3B-Instruct",
    "falcon3-7b-base": "tiiuae/Falcon3-7B-Base",
    "falcon3-7b-instruct": "tiiuae/Falcon3-7B-Instruct",
    "falcon3-10b-base": "tiiuae/Falcon3-10B-Base",
    "falcon3-10b-instruct": "tiiuae/Falcon3-10B-Instruct",
    "falcon3-1b": "tiiuae/Falcon3-1B-Base",
    "falcon3-3b": "tiiuae/Falcon3-3B-Base",
    "falcon3-7b": "tiiuae/Falcon3-7B-Base",
    "falcon3-10b": "tiiuae/Falcon3-10B-Base",
    "opt-125m": "facebook/opt-125m",
    "opt-350m": "facebook/opt-350m",
    "opt-1.3b": "facebook/opt-1.3b",
    "opt-2.7b": "facebook/opt-2.7b",
    "opt-6.7b": "facebook/opt-6.7b",
    "opt-13b": "facebook/opt-13b",
}


def locate(name: str) -> str:
    """An alias, Hub id or folder, as a Hub id or an absolute path."""
    path = Path(name).expanduser()
    if name.lower() in ALIASES and not (path / "config.json").is_file():
        return ALIASES[name.lower()]
    if name and path.is_dir():
        return str(path.resolve())
    if HUB_ID.fullmatch(name) and not path.is_file():
        return name
    raise InputError(
        f"There is no folder {name!r}, and it is not an alias or a Hub id (OWNER/NAME). "
        f"{did_you_mean(name, ALIASES)}Give the folder that holds config.json, or one of the "
        "aliases in docs/models.md. GGUF cannot be trained."
    )


def download(
    name: str,
    revision: str | None,
    patterns: Sequence[str],
    kind: str = "model",
    needed: Sequence[str] = (),
) -> Path:
    """A folder with the `needed` files, and any that match `patterns`. `name` is from `locate`."""
    folder = Path(name)
    if not folder.is_absolute():
        try:
            found = snapshot_download(
                name,
                repo_type=kind,
                revision=revision,
                allow_patterns=[*patterns, *map(glob.escape, needed)],
                local_files_only=constants.HF_HUB_OFFLINE,
                tqdm_class=partial(tqdm, delay=1, disable=None),  # type: ignore[call-overload]
            )
        except errors.IncompleteSnapshotError as error:
            note(f"Warning: the Hub is out of reach, and the cache has only some files of {name}.")
            found = error.snapshot_path
        except Exception as error:  # The client lets its HTTP library's own errors through.
            its_words = " ".join(str(error.__cause__ or error).split())
            cause = CAUSES.get(type(error), f"{its_words} {OTHER_REMEDY}")
            raise InputError(
                f"Cannot get {name} at {revision or 'main'}: {cause}. A local copy works too."
            ) from None
        folder = Path(found)
    for file in needed:
        if not (folder / file).is_file():
            raise InputError(
                f"{name} has no {file}. Check the name, and offline, that it is in the cache. "
                "An adapter goes after --adapter, and GGUF cannot be trained."
            )
    return folder


def download_model(name: str, revision: str | None) -> Path:
    """All but the weights, so that a mistake costs no long download."""
    return download(name, revision, SMALL_FILES, needed=["config.json"])


def download_weights(name: str, revision: str | None) -> Path:
    """One set of weights. Repositories often hold a second copy, so this never takes a pattern."""
    for weights in ("model.safetensors", "pytorch_model.bin"):
        folder = download(name, revision, ["config.json", weights, f"{weights}.index.json"])
        if files := weight_files(folder):
            return download(name, revision, [], needed=files)
    return folder  # Whoever reads it says what it lacks.


def commit_of(folder: Path) -> str | None:
    """The cache names each folder for its commit. Any other folder has none."""
    return folder.name if folder.parent.name == "snapshots" else None
