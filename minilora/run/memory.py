"""What a run will need, counted on a model that has no weights yet."""

import math
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from minilora.core.adapt import layer_number, linear_paths, trainable
from minilora.core.attention import QUERY_CHUNK, AttentionPattern
from minilora.core.batch import Example, input_ids, share_prefixes
from minilora.core.device import DTYPES, rounded_up
from minilora.core.loss import chunk_size
from minilora.core.recurrence import CHUNK, Chunks
from minilora.fast.attention import (
    FEW_KEYS,
    TiledPattern,
    cut_tiles,
    mostly_shared,
    suits_own_kernel,
)
from minilora.fast.head import BLOCKS, FEW_ROWS, is_frozen_linear
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.rope import angles
from minilora.models.vision import is_inside
from minilora.run.describe import Description
from minilora.system.disk import as_list
from minilora.system.memory import GIB, resident
from minilora.system.terminal import note
from minilora.training.distributed import World

# The bits of one weight, with its share of the scales.
BITS = {"nf4": 4.127, "fp4": 4.127, "int8": 8.0, "w8a8": 8.0}
# The bytes for each parameter. Adam keeps two running averages, and Lion keeps one.
STATE_BYTES = {"adamw8bit": 2, "paged-adamw8bit": 2, "lion": 4, "lion8bit": 1}
# The code and buffers that the first step brings in. On a GPU the context is there already.
LIBRARIES = {"cpu": 0.07 * GIB, "cuda": 0.6 * GIB, "mps": 0.6 * GIB}


class Footprint:
    """The bytes that do not depend on how a step is split, and what each pass adds to them."""

    def __init__(self, model: Decoder, kind: str, description: Description, world: World) -> None:
        config = description.config
        master = DTYPES[config.master_dtype]
        quant = str(config.quant)
        self.model = model
        self.kind = kind  # of the device
        # This comes first, since measuring the layers imports code that LIBRARIES counts.
        in_use = max(world.gather(resident())) if kind == "cpu" else 0
        self.kept = kept_by_layers(model, master)
        # Backward stops at the first layer that trains, so the layers before it keep nothing.
        self.first_trained = first_trained_layer(model)
        # whether the loss sees a chunk's logits for the whole vocabulary
        self.whole_logits = not is_frozen_linear(model.lm_head)
        if config.add_tokens or config.tokenizer:
            self.train_tokens(len(description.new_ids))

        compute = model.dtype.itemsize

        # A checkpoint that is quantised already may name modules that it has left whole.
        stored = description.architecture.get("quantization_config") or {}
        whole = as_list(stored.get("llm_int8_skip_modules"))
        linears = {
            unwrapped(model.get_submodule(path)).weight
            for path in linear_paths(model)
            if not is_inside(path, whole)
        }
        frozen = 0.0
        trained = 0
        for name, param in model.named_parameters():
            if param.requires_grad:
                trained += param.numel()
                continue
            itemsize = BITS[quant] / 8 if quant in BITS and param in linears else compute
            is_sliced = world.sharded and name.startswith(model.LAYERS)
            frozen += param.numel() * itemsize / (world.size if is_sliced else 1)

        largest = max(map(Tensor.numel, linears), default=0)
        # One linear is dequantised. A GPU may make the next before it frees the last.
        scratch: float = compute * largest * (1 if kind == "cpu" else 2) if quant in BITS else 0
        if description.plugins.layer:
            scratch += 8 * largest  # one linear and its merged weight, in fp32
        if model.dtype != master:  # A head that trains is cast. The layers' casts are measured.
            scratch += compute * sum(param.numel() for param in trainable(model.lm_head).values())
        if world.sharded:  # One layer is gathered and unpacked, and the next is on its way.
            scratch += 3 * frozen * world.size / len(model.layers)
        self.fixed = {
            "weights": frozen,
            # the parameter, its gradient, and the fp32 buffer in which processes sum gradients
            "adapters": trained * (2 * master.itemsize + 4 * (world.size > 1)),
            "optimiser": trained * STATE_BYTES.get(config.optimizer, 2 * master.itemsize),
            "overhead": in_use + LIBRARIES[kind] + scratch,
        }

    def train_tokens(self, count: int) -> None:
        """If some tokens' rows train, backward goes all the way down to the embedding."""
        self.first_trained = 0
        self.whole_logits |= count > FEW_ROWS

    def of_pass(self, examples: list[Example]) -> list[float]:
        """Its bytes with 0, 1, 2, ... layers recomputed."""
        model = self.model
        ids, paths = share_prefixes(list(map(input_ids, examples)))
        slots = rounded_up(len(ids), self.kind)
        patterns = model.layer_patterns()
        attention = {one: kept_by_attention(paths, model, one) for one in set(patterns)}
        _, masks, scores = zip(*attention.values(), strict=True)
        by_layer = []  # what each keeps for backward
        for index, (per_slot, per_pass) in enumerate(self.kept):
            attended = 0 if index in model.state_shapes else attention[patterns[index]][0]
            by_layer.append(slots * per_slot + per_pass + attended)
        layer_input = model.dtype.itemsize * slots * model.sizes.hidden

        tokens, words = BLOCKS[self.kind]
        if self.whole_logits:
            tokens, words = chunk_size(model.vocab, self.kind), model.vocab
        targets = sum(sum(example.trained) for example in examples)
        # There are two copies of the logits in fp32, and one in the compute dtype.
        logits = min(targets, tokens) * min(words, model.vocab) * (8 + model.dtype.itemsize)
        # Backward holds one layer's gradients, and those of the scores and of their softmax.
        in_flight = max(by_layer) + sum(masks)
        in_flight += max(logits, 2 * max(scores), of_recurrence(paths, model))

        first = self.first_trained
        totals = []
        for recomputed in range(len(by_layer) + 1):
            inputs = max(0, recomputed - first) * layer_input
            rest = sum(by_layer[max(first, recomputed) :])
            # A recomputed layer comes back only once the rest has been freed.
            totals.append(inputs + max(rest, *by_layer[first:]) + in_flight)
        return totals

    def of_answering(self, prompt: int, new_tokens: int) -> float:
        """What generation takes for each of the prompts that it answers at once."""
        model = self.model
        sizes = model.sizes
        itemsize = model.dtype.itemsize
        capacity = min(prompt + new_tokens, sizes.positions)
        cache = itemsize * capacity * 2 * sizes.kv_heads * sizes.head_dim
        # A layer's is copied when a row ends.
        cache *= len(self.kept) - len(model.state_shapes) + 1
        cache += 4 * sum(map(math.prod, model.state_shapes.values()))
        cache += of_recurrence([list(range(prompt))], model)
        per_token = max(self.kept)[0] + itemsize * 3 * sizes.heads * sizes.head_dim
        if model.pattern.kernel == "math":
            per_token += 8 * sizes.heads * prompt  # the scores and their softmax, in fp32
        return cache + prompt * per_token + 2 * itemsize * model.vocab


def first_trained_layer(model: Decoder) -> int:
    """The number of the first layer that has anything in it, or before it, that trains."""
    layer = 0
    for name, param in model.named_parameters():
        if name.startswith(model.LAYERS):
            layer = layer_number(name) or 0
        if param.requires_grad:
            return layer
    return 0


def kept_by_layers(model: Decoder, master: torch.dtype) -> list[tuple[float, float]]:
    """The bytes that each layer keeps outside attention: for each slot, and for each pass."""
    by_kind = {}  # Measuring takes time, and most layers are alike.
    result: list[tuple[float, float]] = []
    for index, layer in enumerate(model.layers):
        kind = tuple((param.shape, param.requires_grad) for param in layer.parameters())
        if kind not in by_kind:
            try:
                twin = deepcopy(layer).train()  # A custom layer may cache things when it runs.
                few, more = (saved_bytes(model, index, twin, slots, master) for slots in (8, 16))
                by_kind[kind] = ((more - few) / 8, 2 * few - more)
            except Exception:  # A custom forward may need real values, as .item() does.
                note("A custom layer cannot run on meta, so its activations are only guessed.")
                usual_width = 5 * model.sizes.hidden + 3 * model.sizes.mlp
                by_kind[kind] = (usual_width * model.dtype.itemsize, 0)
        result.append(by_kind[kind])
    return result


def saved_bytes(
    model: Decoder, index: int, layer: nn.Module, slots: int, master: torch.dtype
) -> int:
    """We run the layer on the meta device, which has no values, and look at what autograd saves."""
    dtype = model.dtype
    state = {}  # the layer's tensors, in the dtypes that loading will give them
    for name, param in layer.named_parameters():
        stored = master if param.requires_grad else dtype
        state[name] = torch.empty_like(param, dtype=stored, device="meta")
        state[name].requires_grad_(param.requires_grad)
    for name, buffer in layer.named_buffers():
        state[name] = buffer.to("meta")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The meta device has none of the real kernels, so kept_by_attention() counts for them."""
        out = (q + k.sum() + v.sum()).flatten(1)
        # torch's kernels keep their output, as exp() does.
        return out if isinstance(model.pattern, TiledPattern) else out.exp()

    x = torch.empty(slots, model.sizes.hidden, dtype=dtype, device="meta", requires_grad=True)
    rope = None
    if model.frequencies:
        rope = angles(model.frequencies, torch.arange(slots, device="meta"), dtype)
    context = Chunks([list(range(slots))], "meta") if index in model.state_shapes else attend
    saved: list[Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        torch.func.functional_call(layer, state, (x, rope, context))
    storages = {tensor.untyped_storage() for tensor in saved}
    storages -= {tensor.untyped_storage() for tensor in chain(state.values(), rope or ())}
    return sum(storage.nbytes() for storage in storages)


def of_recurrence(paths: list[list[int]], model: Decoder) -> int:
    """The bytes of fp32 that one recurrent layer needs while backward runs it again."""
    if not model.state_shapes:
        return 0
    heads, key_dim, value_dim = max(model.state_shapes.values())
    # The two factors are measured: how many tensors of each size it holds at its peak.
    of_a_token = 8 * (key_dim + value_dim + CHUNK)
    of_a_chunk = 3 * key_dim * value_dim
    waves = Chunks(paths, "cpu").shapes
    return 4 * heads * sum(chunks * (of_a_chunk + length * of_a_token) for chunks, length in waves)


def kept_by_attention(
    paths: list[list[int]], model: Decoder, pattern: AttentionPattern
) -> tuple[float, float, float]:
    """The bytes that a layer keeps, those of the masks that layers share, and of its scores."""
    sizes = model.sizes
    slots = 1 + max(path[-1] for path in paths)
    longest = max(len(path) for path in paths)
    masked = pattern.needs_mask(longest)
    itemsize = model.dtype.itemsize
    of_a_head = itemsize * sizes.head_dim
    if suits_own_kernel(pattern, model.dtype, longest):
        own_tiles = cut_tiles(paths, own_kernel=True)
        weights = sum(tile.scores for tile in own_tiles if len(tile.keys) <= FEW_KEYS)
        qkv = slots * (sizes.heads + 2 * sizes.kv_heads) * of_a_head
        return qkv + weights * sizes.heads * itemsize, 0, 0

    masked_scores = 0
    if masked:
        masked_scores = longest * (min(longest // 2, pattern.window or longest) + QUERY_CHUNK)
    if mostly_shared(paths):
        tiles = list(cut_tiles(paths, own_kernel=False))
        queries = slots
        keys = sum(len(tile.keys) for tile in tiles)
        scores = sum(tile.scores for tile in tiles)
        masked_scores += sum(tile.scores for tile in tiles if not tile.is_whole_row)
    else:
        queries = keys = sum(len(path) for path in paths)  # The shared slots are laid out again.
        scores = queries * longest
    repeats_kv = masked_scores or pattern.kernel != "flash"
    kv_heads = sizes.heads if repeats_kv else sizes.kv_heads
    kept = (queries * sizes.heads + keys * 2 * kv_heads) * of_a_head
    if len({len(path) for path in paths}) > 1 or keys > slots or masked:
        kept += queries * sizes.heads * of_a_head  # The output is kept before it is moved, too.
    masks = itemsize * max(1, len(pattern.slopes)) * masked_scores
    if pattern.kernel != "math":
        return kept, masks, 0
    # It keeps q, k, v and the softmax, all in fp32.
    qkv = 4 * (queries + 2 * keys) * sizes.heads * sizes.head_dim
    written_out = 4 * sizes.heads * scores
    return qkv + written_out, masks, written_out
