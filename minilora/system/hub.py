"""A model's files, one at a time, from a folder or the Hugging Face Hub."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)

from minilora.errors import InputError, did_you_mean
from minilora.system.disk import Json, read_json
from minilora.system.messages import note

# Each of these also has a tuned twin, under the same two names with -instruct and -Instruct added.
BASE_MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B",
    "llama-3-8b": "meta-llama/Meta-Llama-3-8B",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B",
}
OPT_SIZES = ("125m", "350m", "1.3b", "2.7b", "6.7b", "13b")
FALCON_SIZES = ("7b", "7b-instruct", "40b", "40b-instruct", "rw-1b")
FALCON3_SIZES = ("1B", "3B", "7B", "10B")
QWEN2_5_SIZES = ("0.5B", "1.5B", "3B", "7B", "14B", "32B", "72B")
QWEN3_SIZES = ("0.6B", "1.7B", "4B", "8B", "14B")
# These have their own names as aliases, in lower case. A Qwen 3 with no suffix is the tuned one.
NAMED_MODELS = [
    *(f"Qwen/Qwen2.5-{size}{kind}" for size in QWEN2_5_SIZES for kind in ("", "-Instruct")),
    *(f"Qwen/Qwen3-{size}{kind}" for size in QWEN3_SIZES for kind in ("", "-Base")),
    "Qwen/Qwen3-32B",  # It has no base repository.
    "Qwen/Qwen3-4B-Instruct-2507",
    *(f"tiiuae/Falcon3-{size}{kind}" for size in FALCON3_SIZES for kind in ("-Base", "-Instruct")),
]
ALIASES = {
    **BASE_MODELS,
    **{f"{alias}-instruct": f"{repo}-Instruct" for alias, repo in BASE_MODELS.items()},
    **{f"opt-{size}": f"facebook/opt-{size}" for size in OPT_SIZES},
    **{f"falcon-{size}": f"tiiuae/falcon-{size}" for size in FALCON_SIZES},
    **{repo.partition("/")[2].lower(): repo for repo in NAMED_MODELS},
    **{f"falcon3-{size.lower()}": f"tiiuae/Falcon3-{size}-Base" for size in FALCON3_SIZES},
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
}


class NoSuchRevision(InputError):
    """The repository exists, but not under this branch, tag or commit."""


def locate(name: str) -> str:
    """An alias, Hub id or folder, as a Hub id or an absolute path."""
    path = Path(name).expanduser()
    if name.lower() in ALIASES and not (path / "config.json").is_file():
        return ALIASES[name.lower()]
    if "gguf" in name.lower() and not path.is_dir():
        raise InputError(f"{name} is GGUF, which cannot be trained. Use the model it came from.")
    if name and path.is_dir():
        return str(path.resolve())
    if path.is_file():
        raise InputError(f"{name} is a file. Give the folder that holds config.json.")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return name
    if re.search(r"[/\\]", name):
        raise InputError(f"There is no folder {name}. Check the path, or give a Hub id.")
    raise InputError(
        f"{name!r} is not an alias, a folder or a Hub id (OWNER/NAME). "
        f"{did_you_mean(name, ALIASES)}docs/models.md lists the aliases."
    )


def status(error: BaseException) -> int | None:
    """The Hub's answer, if it gave one. Its client reports most of them as a lost connection."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code


@dataclass
class Repo:
    name: str  # as `locate` gives it
    revision: str | None = None
    kind: str = "model"
    # Set by the first download, so that all files are of one commit even if the branch moves.
    commit: str | None = None

    @property
    def local(self) -> bool:
        return Path(self.name).is_absolute()

    @cached_property
    def unreachable(self) -> Exception | None:
        """We ask once, since the client retries for half a minute on each uncached file."""
        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json", repo_type=self.kind))
        except Exception as error:
            if status(error) is None:
                note(f"The Hub is offline or out of reach, so {self.name} comes from the cache.")
                return error
        return None

    def find(self, file: str, required: bool = False) -> Path | None:
        if self.local:
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            found = hf_hub_download(
                self.name,
                file,
                repo_type=self.kind,
                revision=self.commit or self.revision,
                local_files_only=self.unreachable is not None,
            )
        except errors.EntryNotFoundError as error:
            if required or not (status(error) == 404 or self.unreachable):
                raise self.refusal(file, error) from None
            return None
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise self.refusal(file, error) from None
        snapshot = re.search(r"/snapshots/([0-9a-f]{40})/", Path(found).as_posix())
        if snapshot:
            self.commit = snapshot[1]
        return Path(found)

    def need(self, file: str) -> Path:
        path = self.find(file, required=True)
        if path:
            return path
        if any(Path(self.name).glob("*.gguf")):
            raise InputError(f"{self.name} holds GGUF, which cannot be trained. Use the original.")
        hint = " An adapter goes after --adapter." if self.find("adapter_config.json") else ""
        raise InputError(f"{self.name} has no {file}. Give a complete model folder.{hint}")

    def json(self, file: str) -> Json:
        """An optional JSON file: empty when absent."""
        path = self.find(file)
        return read_json(path) if path else {}

    def files(self) -> list[str]:
        if self.unreachable:
            return self.cached_files()
        try:
            return HfApi().list_repo_files(self.name, repo_type=self.kind, revision=self.revision)
        except Exception as error:
            raise self.refusal("the list of files", error) from None

    def cached_files(self) -> list[str]:
        cache = Path(constants.HF_HUB_CACHE, "--".join([f"{self.kind}s", *self.name.split("/")]))
        revision = self.revision or "main"
        branch = cache / "refs" / revision
        snapshot = cache / "snapshots" / (branch.read_text() if branch.is_file() else revision)
        if not snapshot.is_dir():
            refusal = self.refusal("the list of files", errors.LocalEntryNotFoundError("offline"))
            raise NoSuchRevision(refusal) if self.revision else refusal
        files = [file for file in snapshot.rglob("*") if file.is_file()]
        return [file.relative_to(snapshot).as_posix() for file in files]

    def refusal(self, file: str, error: Exception) -> InputError:
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            cause = f"it is gated. Accept its terms on its Hub page, then {log_in}"
        elif isinstance(error, errors.RevisionNotFoundError) and self.commit:
            cause = f"its commit {self.commit} is gone. Give a --revision with the same weights"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"it has no revision {self.revision!r}. Check --revision"
        elif isinstance(error, errors.RepositoryNotFoundError) or status(error) == 401:
            cause = f"it does not exist or is private. Check the name, or {log_in}"
        elif status(error) == 403:
            cause = f"the server refused (403 Forbidden). Check your proxy or mirror, or {log_in}"
        elif status(error) == 404:
            cause = "there is no such file (404). Check the name and the revision"
        elif status(error):
            cause = f"the server answered {status(error)}. Try again later"
        elif constants.HF_HUB_OFFLINE:
            cause = "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that to download it"
        else:
            first_error = self.unreachable or error.__cause__ or error
            cause = f"{first_error}. Check the connection and the free disk space"
        kind = NoSuchRevision if isinstance(error, errors.RevisionNotFoundError) else InputError
        return kind(f"Cannot get {file} of {self.name}: {cause}. A local copy works too.")
