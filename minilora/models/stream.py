"""A skeleton gets its weights a tensor at a time, each cast or quantised as it arrives.

They come out of safetensors or .bin files, single or sharded.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator
from itertools import groupby, permutations
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..core.adapt import layer_number, linear_paths, trainable
from ..core.lora import LoRALinear
from ..core.quant import FourBitLinear, Int8Linear, QuantLinear, quantize
from ..errors import InputError, reading
from .decoder import Decoder, unwrapped
from .tokens import TrainedTokens
from .vision import other_half, own_name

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
        self.open: dict[Path, Any] = {}  # at most one file, since a .bin may be whole in memory
        self.where: dict[str, Path] = {}
        self.checksums: dict[str, bytes] = {}  # taken while each tensor is in memory anyway
        for path in files:
            with reading(path):
                self.where |= dict.fromkeys(self.opened(path).keys(), path)

    def opened(self, path: Path) -> Any:
        if path not in self.open:
            self.open.clear()
            if path.suffix == ".safetensors":
                self.open[path] = safe_open(path, "pt", backend="pread")
            else:
                mapped = zipfile.is_zipfile(path)  # The format of 2020 and before cannot be mapped.
                self.open[path] = torch.load(path, "cpu", weights_only=True, mmap=mapped)
        return self.open[path]

    def __getitem__(self, name: str) -> Tensor:
        """A tensor with memory of its own: one that is mapped keeps its whole file resident."""
        path = self.where[name]
        with reading(path):
            file = self.opened(path)
            tensor = file[name].clone() if isinstance(file, dict) else file.get_tensor(name)
        self.checksums[name] = checksum(tensor)
        return tensor

    def fingerprint(self, keys: dict[str, str]) -> str:
        """`keys` maps each name in the model to its key here. Sharding does not matter."""
        hasher = hashlib.sha256()
        for name, key in sorted(keys.items()):
            hasher.update(name.encode() + (self.checksums.get(key) or checksum(self[key])))
        return hasher.hexdigest()


def weight_files(folder: Path) -> list[str]:
    """One set of weights. A folder often holds a second copy in another format, so never glob."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return [name]
        if index.is_file():
            with reading(index):
                shards = json.loads(index.read_bytes())["weight_map"].values()
                return sorted(set(map(str, shards)))
    return []


# What bitsandbytes stores beside a quantised weight: the linear's path, and then the part's name.
QUANT_STATE = re.compile(r"(.+?)\.(?:weight\.(.+)|(SCB|weight_format))")


class BaseWeights(Weights):
    """The weights in a model's folder, matched to the skeleton that they are to fill."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        super().__init__([folder / name for name in weight_files(folder)])
        if not self.where:
            raise InputError(
                f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of shards. "
                "Give a complete model, and offline, one that is in the cache. GGUF cannot be "
                "trained."
            )
        self.folder = folder
        self.key_of: dict[str, str] = {}  # the stored key for each name in the model
        root = model.EMBEDDING.partition(".")[0] + "."  # Some checkpoints leave this prefix out.
        self.others = other_half(self.where)  # Only a merge reads these.
        self.dtypes: dict[str, torch.dtype] = {}  # of the floats that have been read, by key
        for key in sorted(self.where.keys() - self.others):
            name = own_name(key)
            if not key.endswith("rotary_emb.inv_freq"):  # Older ones store what we compute.
                self.key_of[name if name.startswith((root, "lm_head.")) else root + name] = key
        if model.stored_tied:  # Either of the two may stand for both.
            for name, other in permutations([f"{model.EMBEDDING}.weight", "lm_head.weight"]):
                if other in self.key_of:
                    self.key_of.setdefault(name, self.key_of[other])
        for name in model.stored_shapes:
            if name not in self.key_of:
                raise self.misfit(f"no {name}")

        # The further keys of each linear that is stored quantised, as {path: {part: key}}.
        self.quantised: dict[str, dict[str, str]] = {}
        linears = linear_paths(model)
        for name, key in self.key_of.items():
            found = QUANT_STATE.fullmatch(name)
            if found and found[1] in linears:
                self.quantised.setdefault(found[1], {})[found[2] or found[3]] = key
            elif name not in model.stored_shapes:
                raise self.misfit(f"an unexpected {key}")

    def misfit(self, problem: str) -> InputError:
        return InputError(
            f"The weights in {self.folder} do not fit its config.json: they have {problem}. "
            "Fetch the model again."
        )

    def read(self, name: str, shape: torch.Size) -> Tensor:
        value = self[self.key_of[name]]
        if value.shape != shape or not value.is_floating_point():
            raise self.misfit(
                f"{name} as {value.dtype} {list(value.shape)}, not floats of shape {list(shape)}"
            )
        self.dtypes[self.key_of[name]] = value.dtype
        return value

    def read_quantised(self, path: str) -> QuantLinear:
        codes = self[self.key_of[f"{path}.weight"]]
        stats = {part: self[key] for part, key in self.quantised[path].items()}
        if "SCB" in stats:
            return Int8Linear(codes, absmax=stats["SCB"])
        return FourBitLinear(codes, stats)


def load_weights(model: Decoder, folder: Path, device: str, quant: str = "none") -> None:
    """Fill a skeleton whose .dtype is set. With a `quant`, its linears are quantised."""
    for _ in stream_weights(model, BaseWeights(folder, model), device, quant):
        pass


def stream_weights(
    model: Decoder,
    weights: BaseWeights,
    device: str,
    quant: str,
    master: torch.dtype = torch.float32,
    new_ids: range = range(0),
) -> Iterator[nn.Module]:
    """Read what is still on meta, and build the LoRA layers. Yields each layer once it is whole.

    At most one unquantised linear exists at a time. The base has no rows for the `new_ids`.
    """
    tables = (model.EMBEDDING, "lm_head")
    embedding, head = (weights.key_of[f"{path}.weight"] for path in tables)
    if model.tied and embedding != head and not torch.equal(weights[embedding], weights[head]):
        model.untie()  # config.json ties them, but they differ.
        model.stored_tied = False
    # A checkpoint that is quantised already has chosen which of its linears stay dense.
    to_quantise = [] if quant == "none" or weights.quantised else linear_paths(model)

    def read(path: str, name: str) -> Tensor:
        value = weights.read(f"{path}.{name}", model.stored_shapes[f"{path}.{name}"])
        return with_new_tokens(value, model.vocab, new_ids) if path in tables else value

    def place(param: nn.Parameter, value: Tensor) -> None:
        dtype = master if param.requires_grad else model.dtype
        placed = nn.Parameter(value.detach().to(device, dtype), param.requires_grad)
        torch.utils.swap_tensors(param, placed)  # This is in place, so a tied weight stays tied.

    def fill(path: str) -> None:
        wrapper: Any = model.get_submodule(path)
        module = unwrapped(wrapper)
        quantised = weight = None
        for name, param in module.named_parameters(recurse=False):
            if not param.is_meta:  # An adapter brought it, or it is tied to one that was read.
                place(param, param)
            elif name != "weight":
                place(param, read(path, name))
            elif path in weights.quantised:
                quantised = weights.read_quantised(path).to(device)
            else:
                weight = read(path, name)
                if path in to_quantise:
                    quantised = quantize(weight.to(device), quant)
                else:
                    place(param, weight)
        if quantised is not None:
            quantised.bias = module.bias
            module = quantised.train(model.training)

        if isinstance(wrapper, TrainedTokens):
            place(wrapper.rows, wrapper.rows)
            return
        if isinstance(wrapper, LoRALinear):
            module = wrapper.build(module, weight)  # type: ignore[operator]
            for param in trainable(module).values():
                # An SVD, for one, gives views that optimisers misread.
                param.data = param.data.to(master).contiguous()
        model.set_submodule(path, module)

    # The two tables are the largest tensors, so they are read while the least is in memory.
    for path in tables:
        fill(path)
    # The rest come in the model's own order, so a seed gives the same A as in a whole model.
    modules = dict.fromkeys(name.rpartition(".")[0] for name in model.stored_shapes)
    layer_of = {path: layer_number(path) for path in modules if path.startswith(model.LAYERS)}
    for number, paths in groupby(modules, key=layer_of.get):
        for path in paths:
            if path not in tables:
                fill(path)
        if number is not None:
            yield model.layers[number]


def with_new_tokens(table: Tensor, vocab: int, new_ids: range) -> Tensor:
    """A new token starts as the mean of the known ones, so that it takes little probability."""
    if vocab == len(table) and not new_ids:
        return table
    known = table[: new_ids.start] if new_ids else table
    mean = known.mean(dim=0, dtype=torch.float32).to(table.dtype)
    added = mean.expand(max(0, vocab - len(table)), *mean.shape)
    table = torch.cat([table[:vocab], added])
    table[new_ids.start : new_ids.stop] = mean
    return table
