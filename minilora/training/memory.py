"""What a run will need, counted on a model that has no weights yet."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minilora.core.adapt import linear_paths, lora_layers, trainable
from minilora.core.attention import AttentionPattern
from minilora.core.batch import Example, input_ids, share_prefixes
from minilora.core.frozen_head import BLOCKS
from minilora.core.int8 import cpu_has_int8
from minilora.core.lora import LoRALinear
from minilora.core.loss import chunk_size, is_frozen_linear
from minilora.core.quant import BITS
from minilora.core.round_shapes import rounded_up
from minilora.models.decoder import Decoder, Sizes, unwrapped
from minilora.system.memory import GIB
from minilora.system.precision import Precision
from minilora.training.activations import Kept, kept_by_attention, kept_by_layers
from minilora.training.distributed import World
from minilora.training.optim import state_bytes

# The code and buffers that the first step brings in. On a GPU the context is there already.
LIBRARIES = {"cpu": 0.07 * GIB, "cuda": 0.6 * GIB, "mps": 0.6 * GIB}
HOLES_OF_INT8 = 0.15 * GIB  # A whole run with integer products peaked this much above its plan.
# glibc can seldom put a rebuilt weight where the last one was, so each layer leaves holes in a heap
# that keeps freed memory. These are fits to measured peaks, in units of the largest weight.
HOLES_PER_LAYER = {"nf4": 2, "fp4": 2, "int8": 1, "w8a8": 1}


@dataclass(frozen=True)
class PassMemory:
    """The bytes of one pass."""

    by_layer: list[float]  # what each layer keeps for backward, unless it is recomputed
    layer_input: float  # what it keeps if it is
    in_flight: float
    holes: float = 0  # what each layer's spent scores leave unused in a heap

    def total(self, recomputed: int) -> float:
        """With the first `recomputed` layers checkpointed."""
        inputs = sum(self.layer_input for kept in self.by_layer[:recomputed] if kept)
        rest = sum(self.by_layer[recomputed:])
        # A recomputed layer comes back only once the rest has been freed.
        return inputs + max(rest, *self.by_layer) + self.in_flight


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
    patterns: list[AttentionPattern]  # one for each layer
    vocab: int
    device_kind: str
    dtype: torch.dtype  # the one that is computed in
    generation: Generation | None = None
    whole_logits: bool = False  # whether the loss sees a chunk's logits for the whole vocabulary
    extra_holes: float = 0  # what rebuilt weights and integer products leave unused in a heap

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def pass_memory(self, examples: list[Example]) -> PassMemory:
        ids, paths = share_prefixes([input_ids(example) for example in examples])
        slots = rounded_up(len(ids), self.device_kind)
        attention = {}
        for pattern in set(self.patterns):
            attention[pattern] = kept_by_attention(paths, self.sizes, pattern, self.dtype)
        masks = sum(each.masks for each in attention.values())
        scores = max(each.scores for each in attention.values())
        by_layer = []
        for kept, pattern in zip(self.layers, self.patterns, strict=True):
            by_layer.append(slots * kept.per_slot + kept.per_pass + attention[pattern].kept)
        layer_at_work = max(by_layer)
        by_layer[: self.first_trained_layer] = [0] * self.first_trained_layer

        targets = sum(sum(example.trained) for example in examples)
        tokens, words = BLOCKS[self.device_kind]
        if self.whole_logits:
            tokens = chunk_size(self.vocab, self.device_kind)
            words = self.vocab
        logits = min(targets, tokens) * min(words, self.vocab)
        of_head = logits * (8 + self.itemsize)  # two in fp32, and one in compute
        layer_input = self.itemsize * slots * self.sizes.hidden
        # Backward holds the gradients of the scores and of their softmax.
        in_flight = layer_at_work + masks + max(of_head, 2 * scores)
        return PassMemory(by_layer, layer_input, in_flight, scores * len(self.layers))

    def generation_bytes(self, rows: int) -> float:
        """What answering `rows` prompts at once takes. No layer keeps anything but its cache."""
        if self.generation is None:
            return 0
        sizes = self.sizes
        prompt = self.generation.longest_prompt
        capacity = min(prompt + self.generation.max_new_tokens, sizes.positions)
        cache_of_layer = self.itemsize * rows * capacity * 2 * sizes.kv_heads * sizes.head_dim
        cache = cache_of_layer * (len(self.layers) + 1)  # A layer's is copied when a row ends.
        per_token = max(kept.per_slot for kept in self.layers)
        per_token += self.itemsize * 3 * sizes.heads * sizes.head_dim  # q, k and v, laid out again
        if self.patterns[0].kernel == "math":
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
    if world.size > 1:
        per_trained += 4  # the fp32 buffer in which gradients are summed

    largest = max(weight.numel() for weight in linear_weights(model))
    scratch = 0.0
    if quant != "none":
        scratch += 2 * compute * largest  # one linear, dequantised
    extra_holes: float = HOLES_PER_LAYER.get(quant, 0) * compute * largest * len(model.layers)
    if quant == "w8a8" and device_kind == "cpu" and cpu_has_int8():
        extra_holes = HOLES_OF_INT8  # No weight is rebuilt.
    if any(type(layer) is not LoRALinear for layer in lora_layers(model).values()):
        scratch += 2 * 4 * largest  # one linear and its merged weight, in fp32
        if quant != "none":
            extra_holes = 3 * 4 * largest * len(model.layers)
    head = model.lm_head
    if compute != master:  # Forward casts a head that trains. The layers' casts are measured.
        scratch += compute * sum(param.numel() for param in trainable(head).values())
    if world.sharded:
        # One layer is gathered and unpacked, and the next is on its way.
        scratch += 3 * frozen * world.size / len(model.layers)
    return Footprint(
        fixed={
            "weights": frozen,
            "adapters": trained * per_trained,
            "optimiser": trained * state_bytes(optimizer, precision.master),
            "overhead": in_use + LIBRARIES[device_kind] + scratch,
        },
        layers=kept_by_layers(model, precision),
        first_trained_layer=first_trained_layer(model),
        sizes=model.sizes,
        patterns=model.layer_patterns(),
        vocab=model.vocab,
        device_kind=device_kind,
        dtype=precision.compute,
        whole_logits=not is_frozen_linear(head),
        extra_holes=extra_holes,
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
