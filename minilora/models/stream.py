"""A skeleton gets its weights a tensor at a time, each cast or quantised as it arrives."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.adapt import linear_paths, outer_modules, trainable
from ..core.lora import LoRALinear
from ..core.quant import FourBitLinear, Int8Linear, QuantLinear, quantize
from ..errors import InputError
from .decoder import Decoder, unwrapped
from .tokens import TrainedTokens
from .weights import Weights, weight_files

# What bitsandbytes stores beside a quantised weight.
QUANT_STATE = ("weight.", "weight_format", "SCB")


class BaseWeights(Weights):
    """The weights in a model's folder, matched to the skeleton that they are to fill."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        super().__init__(weight_files(folder))
        self.folder = folder
        # The stored key of each of a module's tensors, as {path: {"weight": key, ...}}.
        self.keys: dict[str, dict[str, str]] = {
            name.rpartition(".")[0]: {} for name in model.stored_shapes
        }
        root = model.EMBEDDING.partition(".")[0] + "."  # Some checkpoints leave this prefix out.
        linears = set(linear_paths(model))
        unexpected = []
        for key in self.where:
            full_name = key if key.startswith((root, "lm_head.")) else root + key
            path = full_name.partition(".weight.")[0]
            if path == full_name:
                path = full_name.rpartition(".")[0]
            name = full_name.removeprefix(f"{path}.")
            if full_name in model.stored_shapes or (
                path in linears and name.startswith(QUANT_STATE)
            ):
                self.keys[path][name] = key
            elif not key.endswith("rotary_emb.inv_freq"):
                unexpected.append(f"an unexpected {key}")
        if model.stored_tied:  # Either of the two may stand for both.
            for table, other in (("lm_head", model.EMBEDDING), (model.EMBEDDING, "lm_head")):
                if "weight" in self.keys[other]:
                    self.keys[table].setdefault("weight", self.keys[other]["weight"])
        self.key_of = {
            f"{path}.{name}": key for path in self.keys for name, key in self.keys[path].items()
        }
        missing = [f"no {name}" for name in model.stored_shapes if name not in self.key_of]
        if missing or unexpected:
            raise self.misfit((missing + unexpected)[0])

    def misfit(self, problem: str) -> InputError:
        return InputError(
            f"The weights in {self.folder} do not fit its config.json: they have {problem}. "
            "Fetch the model again."
        )

    def is_quantised(self, path: str) -> bool:
        return any(name.startswith(QUANT_STATE) for name in self.keys[path])

    def read(self, name: str, shape: torch.Size) -> Tensor:
        value = self[self.key_of[name]]
        if value.shape != shape or not value.is_floating_point():
            raise self.misfit(
                f"{name} as {value.dtype} {list(value.shape)}, not floats of shape {list(shape)}"
            )
        return value

    def read_quantised(self, path: str) -> QuantLinear:
        tensors = {name: self[key] for name, key in self.keys[path].items()}
        if "SCB" in tensors:
            return Int8Linear(tensors["weight"], absmax=tensors["SCB"])
        stats = {name.removeprefix("weight."): tensors[name] for name in tensors if "." in name}
        return FourBitLinear(tensors["weight"], stats)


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
    embedding, head = (weights.keys[path]["weight"] for path in tables)
    if model.tied and embedding != head and not torch.equal(weights[embedding], weights[head]):
        model.untie()  # config.json ties them, but they differ.
    to_quantise = set(linear_paths(model))
    # A checkpoint that is quantised already has chosen which of its linears stay dense.
    if quant == "none" or any(map(weights.is_quantised, weights.keys)):
        to_quantise = set()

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
            elif name == "weight" and weights.is_quantised(path):
                quantised = weights.read_quantised(path).to(device)
            elif name == "weight":
                weight = read(path, name)
                if path in to_quantise:
                    quantised = quantize(weight.to(device), quant)
                else:
                    place(param, weight)
            else:
                place(param, read(path, name))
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
    layer_of: dict[str, nn.Module] = {}
    for index, layer in enumerate(model.layers):
        layer_of |= {path: layer for path, _ in outer_modules(layer, f"{model.LAYERS}.{index}")}
    # The rest come in the model's own order, so a seed gives the same A as in a whole model.
    others = [path for path in weights.keys if path not in tables]
    for whole_layer, paths in groupby(others, key=layer_of.get):
        for path in paths:
            fill(path)
        if whole_layer is not None:
            yield whole_layer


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
