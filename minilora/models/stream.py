"""A skeleton gets its weights a tensor at a time, each cast or quantised as it arrives."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from minilora.core.adapt import linear_paths, outer_modules
from minilora.core.quant import FourBitLinear, Int8Linear, QuantLinear, quantize
from minilora.errors import InputError
from minilora.models.blueprint import Blueprint
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.load import untie
from minilora.models.tokens import TrainedTokens
from minilora.models.weights import Weights, weight_files
from minilora.system.hub import Repo
from minilora.system.messages import note

# What bitsandbytes stores beside a quantised weight.
QUANT_STATE = ("weight.", "weight_format", "SCB")


class Base:
    """The checkpoint of a base model, matched to the skeleton that it is to fill."""

    def __init__(self, repo: Repo, stored: Decoder, new_ids: range) -> None:
        """`stored` is a skeleton as the checkpoint has it: not resized, untied or adapted."""
        self.name = repo.name
        self.weights = Weights(weight_files(repo))
        self.keys = match_keys(stored, repo.name, self.weights)
        self.shapes = {name: p.shape for name, p in stored.named_parameters(remove_duplicate=False)}
        self.token_tables = (stored.EMBEDDING, "lm_head")
        self.new_ids = new_ids

    def is_quantised(self, path: str) -> bool:
        return any(name.startswith(QUANT_STATE) for name in self.keys[path])

    def read(self, path: str, name: str, shape: torch.Size) -> Tensor:
        value = self.weights[self.keys[path][name]]
        expected = self.shapes[f"{path}.{name}"]
        if value.shape != expected or not value.is_floating_point():
            raise InputError(
                f"{path}.{name} of {self.name} is {value.dtype} {list(value.shape)}, but its "
                f"config.json asks for floats of shape {list(expected)}. Fetch the model again."
            )
        if path in self.token_tables:
            return with_new_tokens(value, shape[0], self.new_ids)
        return value

    def read_quantised(self, path: str) -> QuantLinear:
        tensors = {name: self.weights[key] for name, key in self.keys[path].items()}
        if "SCB" in tensors:
            return Int8Linear(tensors["weight"], absmax=tensors["SCB"])
        stats = {name.removeprefix("weight."): tensors[name] for name in tensors if "." in name}
        return FourBitLinear(tensors["weight"], stats)

    def tables_differ(self) -> bool:
        embedding, head = (self.keys[path]["weight"] for path in self.token_tables)
        return embedding != head and not torch.equal(self.weights[embedding], self.weights[head])

    def fingerprint(self) -> str:
        """This is quick once the weights have been read."""
        keys = {}
        for path, names in self.keys.items():
            for name, key in names.items():
                keys[f"{path}.{name}"] = key
        return self.weights.fingerprint(keys)


def match_keys(model: Decoder, model_name: str, weights: Weights) -> dict[str, dict[str, str]]:
    """The checkpoint's keys for each module, as {path: {"weight": key, ...}}. None may be left."""
    wanted = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    keys: dict[str, dict[str, str]] = {name.rpartition(".")[0]: {} for name in wanted}
    root = model.EMBEDDING.partition(".")[0] + "."  # Some checkpoints leave this prefix out.
    linears = set(linear_paths(model))
    unexpected = []
    for key in weights.where:
        full_name = key if key.startswith((root, "lm_head.")) else root + key
        path = full_name.partition(".weight.")[0]
        if path == full_name:
            path = full_name.rpartition(".")[0]
        name = full_name.removeprefix(f"{path}.")
        if full_name in wanted or (path in linears and name.startswith(QUANT_STATE)):
            keys[path][name] = key
        elif not key.endswith("rotary_emb.inv_freq"):
            unexpected.append(f"an unexpected {key}")

    if model.tied:  # Either of the two may stand for both.
        for table, other in (("lm_head", model.EMBEDDING), (model.EMBEDDING, "lm_head")):
            if "weight" in keys[other]:
                keys[table].setdefault("weight", keys[other]["weight"])
    found = {f"{path}.{name}" for path in keys for name in keys[path]}
    problems = [f"no {name}" for name in sorted(set(wanted) - found)] + unexpected
    if problems:
        raise InputError(
            f"The weights of {model_name} do not fit its config.json: they have {problems[0]} "
            f"({len(problems)} keys differ in all). Fetch the model again."
        )
    return keys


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


def stream_weights(
    model: Decoder,
    base: Base,
    blueprints: dict[str, Blueprint],
    device: str,
    quant: str,
    master: torch.dtype,
) -> Iterator[nn.Module]:
    """Read what is still on meta, and build the LoRA layers. Yields each layer once it is whole.

    At most one unquantised linear exists at a time. `blueprints` is emptied along the way.
    """
    if model.tied and base.tables_differ():
        note("config.json ties the head to the embedding, but they differ, so both are kept.")
        untie(model)
    to_quantise = set(linear_paths(model))
    # A checkpoint that is quantised already has chosen which of its linears stay dense.
    if quant == "none" or any(base.is_quantised(path) for path in base.keys):
        to_quantise = set()

    def place(param: nn.Parameter, value: Tensor) -> None:
        dtype = master if param.requires_grad else model.dtype
        placed = nn.Parameter(value.detach().to(device, dtype), param.requires_grad)
        torch.utils.swap_tensors(param, placed)  # This is in place, so a tied weight stays tied.

    def fill(path: str) -> None:
        wrapper = model.get_submodule(path)
        module: Any = unwrapped(wrapper)
        unread = {name for name, param in module.named_parameters(recurse=False) if param.is_meta}
        quantised = None
        weight = None
        if "weight" in unread and base.is_quantised(path):
            quantised = base.read_quantised(path).to(device)
        elif "weight" in unread:
            weight = base.read(path, "weight", module.weight.shape)
            if path in to_quantise:
                quantised = quantize(weight.to(device), quant)
            else:
                place(module.weight, weight)
        for name, param in module.named_parameters(recurse=False):
            if name not in unread:  # An adapter brought it, or it is tied to one that was read.
                place(param, param)
            elif name != "weight":
                place(param, base.read(path, name, param.shape))
        if quantised is not None:
            quantised.bias = module.bias
            module = quantised.train(model.training)

        if path in blueprints:
            lora = blueprints.pop(path).build(path, module, weight)
            for param in lora.parameters():
                if param.requires_grad:  # An SVD, for one, gives views that optimisers misread.
                    param.data = param.data.to(master).contiguous()
            model.set_submodule(path, lora)
        elif isinstance(wrapper, TrainedTokens):
            place(wrapper.rows, wrapper.rows)
        elif quantised is not None:
            model.set_submodule(path, quantised)

    # The two tables are the largest tensors, so they are read while the least is in memory.
    for path in base.token_tables:
        fill(path)
    layer_of: dict[str, nn.Module] = {}
    for layer_path, layer in outer_modules(model):
        if layer_path.rpartition(".")[0] == model.LAYERS:
            layer_of |= {path: layer for path, _ in outer_modules(layer, layer_path)}
    # The rest come in the model's own order, so a seed gives the same A as add_lora() does.
    others = [path for path in base.keys if path not in base.token_tables]
    for whole_layer, paths in groupby(others, key=layer_of.get):
        for path in paths:
            fill(path)
        if whole_layer is not None:
            yield whole_layer
