"""What a run will need, counted on a model that has no weights yet."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minilora.core.adapt import linear_paths, lora_layers, trainable
from minilora.core.attention import QUERY_CHUNK, AttentionPattern
from minilora.core.batch import Example, input_ids, share_prefixes
from minilora.core.lora import LoRALinear
from minilora.core.loss import chunk_size
from minilora.core.quant import BITS
from minilora.models.decoder import Decoder, Sizes, unwrapped
from minilora.system.memory import GIB
from minilora.system.precision import Precision
from minilora.training.distributed import World
from minilora.training.optim import state_bytes

# The code and buffers that the first step brings in. On a GPU the context is there already.
LIBRARIES = {"cpu": 0.15 * GIB, "cuda": 0.6 * GIB, "mps": 0.6 * GIB}


@dataclass(frozen=True)
class Kept:
    """The bytes that something keeps for backward."""

    per_token: float = 0
    per_pass: float = 0

    def __add__(self, other: "Kept") -> "Kept":
        return Kept(self.per_token + other.per_token, self.per_pass + other.per_pass)


@dataclass(frozen=True)
class Generation:
    """What a metric has the model answer at each evaluation."""

    prompts: int
    longest_prompt: int
    max_new_tokens: int


@dataclass(frozen=True)
class Footprint:
    fixed: dict[str, float]  # the bytes that do not depend on how a step is split
    layers: list[Kept]  # what each layer keeps outside attention
    first_trained_layer: int  # Backward stops there, so the layers before it keep nothing.
    sizes: Sizes
    pattern: AttentionPattern
    vocab: int
    device_kind: str
    itemsize: int  # of the compute dtype
    generation: Generation | None = None

    def pass_bytes(self, examples: list[Example], checkpointing: bool) -> float:
        """What one pass keeps for backward, plus what is in flight."""
        sizes = self.sizes
        pattern = self.pattern
        ids, paths = share_prefixes([input_ids(example) for example in examples])
        slots = len(ids)
        tokens = sum(len(path) for path in paths)  # Attention lays the shared slots out again.
        longest = max(len(path) for path in paths)

        repeats_kv = pattern.kernel not in ("tiled", "flash") or pattern.needs_mask(longest)
        kv_heads = sizes.heads if repeats_kv else sizes.kv_heads
        attention = self.itemsize * tokens * (sizes.heads + 2 * kv_heads) * sizes.head_dim
        if pattern.kernel == "math":
            attention += 4 * sizes.heads * tokens * longest
        masks = 0
        if pattern.needs_mask(longest):
            keys = min(longest // 2, pattern.window or longest) + QUERY_CHUNK
            masks = self.itemsize * max(1, len(pattern.slopes)) * longest * keys

        targets = sum(sum(example.trained) for example in examples)
        chunk = min(targets, chunk_size(self.vocab, self.device_kind))
        logits = chunk * self.vocab * (8 + self.itemsize)  # two in fp32, and one in compute

        by_layer = [slots * kept.per_token + kept.per_pass + attention for kept in self.layers]
        in_flight = max(by_layer)
        trained = by_layer[self.first_trained_layer :]
        if checkpointing:
            inputs = len(trained) * self.itemsize * slots * sizes.hidden
            return inputs + 2 * in_flight + masks + logits
        return sum(trained) + in_flight + masks + logits

    def generation_bytes(self, rows: int) -> float:
        """What answering `rows` prompts at once takes. No layer keeps anything but its cache."""
        if self.generation is None:
            return 0
        sizes = self.sizes
        prompt = self.generation.longest_prompt
        capacity = min(prompt + self.generation.max_new_tokens, sizes.positions)
        cache_of_layer = self.itemsize * rows * capacity * 2 * sizes.kv_heads * sizes.head_dim
        cache = cache_of_layer * (len(self.layers) + 1)  # A layer's is copied when a row ends.
        per_token = max(kept.per_token for kept in self.layers)
        per_token += self.itemsize * 3 * sizes.heads * sizes.head_dim  # q, k and v, laid out again
        if self.pattern.kernel == "math":
            per_token += 2 * 4 * sizes.heads * prompt  # the scores and their softmax, in fp32
        logits = 2 * self.itemsize * rows * self.vocab
        return cache + rows * prompt * per_token + logits


def measure(
    model: Decoder,
    device_kind: str,
    precision: Precision,
    quant: str,
    optimizer: str,
    world: World,
    in_use: float,
) -> Footprint:
    """`in_use` is what the process holds before any weights."""
    compute = precision.compute.itemsize
    master = precision.master.itemsize
    frozen = frozen_bytes(model, compute, quant, world)
    trained = sum(param.numel() for param in trainable(model).values())
    per_trained = 2 * master  # the parameter and its gradient
    if compute != master:
        per_trained += compute  # the copy that forward casts
    if world.size > 1:
        per_trained += 4  # the fp32 buffer in which gradients are summed

    largest = max(weight.numel() for weight in linear_weights(model))
    scratch = 0.0
    if quant != "none":
        scratch += 2 * compute * largest  # one linear, dequantised
    if any(type(layer) is not LoRALinear for layer in lora_layers(model).values()):
        scratch += 2 * 4 * largest  # one linear and its merged weight, in fp32
    if world.sharded:
        scratch += 2 * frozen * world.size / len(model.layers)  # one layer, gathered and unpacked
    return Footprint(
        fixed={
            "weights": frozen,
            "adapters": trained * per_trained,
            "optimiser": trained * state_bytes(optimizer, precision.master),
            "overhead": in_use + LIBRARIES[device_kind] + scratch,
        },
        layers=kept_by_layers(model, precision.compute),
        first_trained_layer=first_trained_layer(model),
        sizes=model.sizes,
        pattern=model.pattern,
        vocab=model.vocab,
        device_kind=device_kind,
        itemsize=compute,
    )


def linear_weights(model: Decoder) -> list[Tensor]:
    return [unwrapped(model.get_submodule(path)).weight for path in linear_paths(model)]


def frozen_bytes(model: Decoder, compute: int, quant: str, world: World) -> float:
    quantised = set()
    if quant != "none":
        quantised = {id(weight) for weight in linear_weights(model)}
    total = 0.0
    for name, param in model.named_parameters():
        if param.requires_grad:
            continue
        size = param.numel() * (BITS[quant] / 8 if id(param) in quantised else compute)
        if world.sharded and name.startswith(model.LAYERS):
            size /= world.size
        total += size
    return total


def first_trained_layer(model: Decoder) -> int:
    """The number of the first layer that has anything in it, or before it, that trains."""
    layers = model.layers
    seen = 0
    for module in model.modules():
        if seen < len(layers) and module is layers[seen]:
            seen += 1
        if any(param.requires_grad for param in module.parameters(recurse=False)):
            return max(0, seen - 1)
    return 0


def kept_by_layers(model: Decoder, dtype: torch.dtype) -> list[Kept]:
    sizes = model.sizes
    by_shape: dict[tuple, Kept] = {}  # Measuring takes time, and most layers are alike.
    result = []
    for layer in model.layers:
        paths = linear_paths(layer)
        gated = any(path.endswith("gate_proj") for path in paths)
        width = 2 * sizes.hidden + sizes.mlp * (2 if gated else 1)  # the norms and the activation
        # A linear that trains keeps its input. Several read one tensor, so there are at most four.
        linears: list = [layer.get_submodule(path) for path in paths]
        inputs = sum(linear.in_features for linear in linears if trainable(linear))
        width += min(inputs, 3 * sizes.hidden + sizes.mlp)
        kept = Kept(per_token=width * dtype.itemsize)
        for lora in lora_layers(layer).values():
            shape = (type(lora), lora.in_features, lora.out_features, lora.rank)
            if shape not in by_shape:
                by_shape[shape] = kept_by_lora(lora, dtype)
            kept += by_shape[shape]
        result.append(kept)
    return result


def kept_by_lora(layer: LoRALinear, dtype: torch.dtype) -> Kept:
    """What it keeps beside its input. For a custom layer, we run it on the meta device and look."""
    width = layer.rank
    if layer.dropout:
        width += 2 * layer.in_features  # Dropout gives it an input of its own, and a mask.
    plain = Kept(per_token=width * dtype.itemsize)
    if type(layer) is LoRALinear:
        return plain
    try:
        few = saved_bytes(layer, layer.in_features, 8, dtype)
        more = saved_bytes(layer, layer.in_features, 16, dtype)
    except (RuntimeError, TypeError):  # Its forward needs real values, as .item() does.
        return plain
    per_token = (more - few) / 8
    return Kept(per_token, per_pass=few - 8 * per_token)


def saved_bytes(layer: nn.Module, width: int, tokens: int, dtype: torch.dtype) -> int:
    x = torch.empty(tokens, width, dtype=dtype, device="meta", requires_grad=True)
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: x):
        layer.train()(x)
    storages = {tensor.untyped_storage() for tensor in saved}
    storages -= {tensor.untyped_storage() for tensor in (x, *layer.parameters())}
    return sum(storage.nbytes() for storage in storages)
