"""Tensors out of safetensors and .bin files, single or sharded, one at a time."""

import hashlib
import json
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError, reading

BLOCK_WORDS = 512  # a checksum sums a tensor's bytes in blocks of this many 64-bit words


def checksum(tensor: Tensor) -> bytes:
    """Every byte counts. Runs store fingerprints made of these, so the method must never change.

    Hashing all of a model would take about as long as reading it. So its bytes are laid out as a
    table of integers, and only the sums of that table's rows and columns are hashed.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)  # [bytes]
    in_blocks = len(data) - len(data) % (8 * BLOCK_WORDS)
    table = data[:in_blocks].view(torch.int64).view(-1, BLOCK_WORDS)  # [blocks, BLOCK_WORDS]
    hasher = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for summary in (table.sum(0), table.sum(1), data[in_blocks:]):
        hasher.update(summary.numpy().tobytes())
    return hasher.digest()


class Weights:
    """The tensors of some files, by name. Only the one asked for is read."""

    def __init__(self, files: list[Path]) -> None:
        self.open: dict[Path, dict[str, Tensor]] = {}  # at most one .bin file
        self.where: dict[str, Path] = {}
        self.checksums: dict[str, bytes] = {}  # taken while each tensor is in memory anyway
        for path in files:
            with reading(path):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        self.where |= dict.fromkeys(file.keys(), path)
                else:
                    self.where |= dict.fromkeys(self.unpickled(path), path)

    def unpickled(self, path: Path) -> dict[str, Tensor]:
        if path not in self.open:
            self.open.clear()
            mapped = zipfile.is_zipfile(path)  # The format of 2020 and before cannot be mapped.
            self.open[path] = torch.load(path, "cpu", weights_only=True, mmap=mapped)
        return self.open[path]

    def __getitem__(self, name: str) -> Tensor:
        """A tensor with memory of its own: one that is mapped keeps its whole file resident."""
        path = self.where[name]
        with reading(path):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt", backend="pread") as file:
                    tensor = file.get_tensor(name)
            else:
                tensor = self.unpickled(path)[name].clone()
        if name not in self.checksums:
            self.checksums[name] = checksum(tensor)
        return tensor

    def fingerprint(self, keys: dict[str, str]) -> str:
        """`keys` maps each name in the model to its key here. Sharding does not matter."""
        hasher = hashlib.sha256()
        for name, key in sorted(keys.items()):
            if key not in self.checksums:
                _ = self[key]  # Reading a tensor takes its checksum.
            hasher.update(name.encode() + self.checksums[key])
        return hasher.hexdigest()


def weight_files(folder: Path) -> list[Path]:
    """One set of weights. A folder often holds a second copy in another format, so never glob."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return [folder / name]
        if index.is_file():
            with reading(index):
                shards = json.loads(index.read_bytes())["weight_map"].values()
                return [folder / shard for shard in sorted(set(shards))]
    raise InputError(
        f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of shards. "
        "Give a complete model folder; GGUF files cannot be trained."
    )
