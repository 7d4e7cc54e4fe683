"""A model's files, one at a time, from a folder or the Hugging Face Hub."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import (
    _CACHED_NO_EXIST,
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from minilora.errors import InputError, did_you_mean
from minilora.system.disk import Json, read_json
from minilora.system.messages import note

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
    if HUB_ID.fullmatch(name):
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
        revision = self.commit or self.revision
        cached = try_to_load_from_cache(self.name, file, revision=revision, repo_type=self.kind)
        if cached is _CACHED_NO_EXIST and not required:  # So the Hub need not answer again.
            return None
        try:
            found = hf_hub_download(
                self.name,
                file,
                repo_type=self.kind,
                revision=revision,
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
            cause = f"the server answered {status(error)}. Try again later, or set HF_HUB_OFFLINE=1"
        elif constants.HF_HUB_OFFLINE:
            cause = "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that to download it"
        else:
            first_error = self.unreachable or error.__cause__ or error
            cause = f"{first_error}. Check the connection and the free disk space"
        kind = NoSuchRevision if isinstance(error, errors.RevisionNotFoundError) else InputError
        return kind(f"Cannot get {file} of {self.name}: {cause}. A local copy works too.")
