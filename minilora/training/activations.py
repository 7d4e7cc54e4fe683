"""What a layer keeps for backward. We run it on the meta device, which has no values, and look."""

from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from minilora.core.attention import QUERY_CHUNK, AttentionPattern
from minilora.core.tiled_attention import FEW_KEYS, suits_own_kernel
from minilora.core.tiles import cut_tiles, mostly_shared
from minilora.models.decoder import Decoder, Sizes
from minilora.models.rope import angles
from minilora.system.precision import Precision


@dataclass(frozen=True)
class Kept:
    """The bytes that a layer keeps outside attention."""

    per_slot: float
    per_pass: float = 0
    measured: bool = True


class AttentionBytes(NamedTuple):
    kept: float  # by Rows.attend() in each layer
    masks: float = 0  # which all layers of this pattern share
    scores: float = 0  # of one layer, if the kernel writes them out


def kept_by_layers(model: Decoder, precision: Precision) -> list[Kept]:
    by_kind: dict[tuple, Kept] = {}  # Measuring takes time, and most layers are alike.
    result = []
    for layer in model.layers:
        modules = [(type(module), getattr(module, "dropout", 0)) for module in layer.modules()]
        weights = [(param.shape, param.requires_grad) for param in layer.parameters()]
        kind = (*modules, *weights)
        if kind not in by_kind:
            by_kind[kind] = kept_by_layer(model, layer, precision)
        result.append(by_kind[kind])
    return result


def kept_by_layer(model: Decoder, layer: nn.Module, precision: Precision) -> Kept:
    try:
        twin = deepcopy(layer).train()  # A custom layer may cache things when it runs.
        few = saved_bytes(model, twin, 8, precision)
        more = saved_bytes(model, twin, 16, precision)
    except Exception:  # A custom forward may need real values, as .item() does, or other inputs.
        usual_width = 5 * model.sizes.hidden + 3 * model.sizes.mlp
        return Kept(usual_width * precision.compute.itemsize, measured=False)
    per_slot = (more - few) / 8
    return Kept(per_slot, per_pass=few - 8 * per_slot)


def saved_bytes(model: Decoder, layer: nn.Module, slots: int, precision: Precision) -> int:
    dtype = precision.compute
    state = {}  # the layer's tensors, in the dtypes that loading will give them
    for name, param in layer.named_parameters():
        stored = precision.master if param.requires_grad else dtype
        state[name] = torch.empty_like(param, dtype=stored, device="meta")
        state[name].requires_grad_(param.requires_grad)
    for name, buffer in layer.named_buffers():
        state[name] = buffer.to("meta")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The meta device has none of the real kernels, so kept_by_attention() counts for them."""
        out = (q + k.sum() + v.sum()).flatten(1)
        return out if model.pattern.kernel == "tiled" else out.exp()  # torch's keep their output.

    x = torch.empty(slots, model.sizes.hidden, dtype=dtype, device="meta", requires_grad=True)
    rope = None
    if model.frequencies:
        rope = angles(model.frequencies, torch.arange(slots, device="meta"), dtype)
    saved: list[Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        torch.func.functional_call(layer, state, (x, rope, attend))
    storages = {tensor.untyped_storage() for tensor in saved}
    storages -= {tensor.untyped_storage() for tensor in chain(state.values(), rope or ())}
    return sum(storage.nbytes() for storage in storages)


def kept_by_attention(
    paths: list[list[int]], sizes: Sizes, pattern: AttentionPattern, dtype: torch.dtype
) -> AttentionBytes:
    slots = 1 + max(path[-1] for path in paths)
    longest = max(len(path) for path in paths)
    masked = pattern.needs_mask(longest)
    itemsize = dtype.itemsize
    of_a_head = itemsize * sizes.head_dim
    if suits_own_kernel(pattern, dtype, longest):
        own_tiles = cut_tiles(paths, own_kernel=True)
        weights = sum(tile.scores for tile in own_tiles if len(tile.keys) <= FEW_KEYS)
        qkv = slots * (sizes.heads + 2 * sizes.kv_heads) * of_a_head
        return AttentionBytes(qkv + weights * sizes.heads * itemsize)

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
    repeats_kv = masked_scores or pattern.kernel not in ("tiled", "flash")
    kv_heads = sizes.heads if repeats_kv else sizes.kv_heads
    kept = (queries * sizes.heads + keys * 2 * kv_heads) * of_a_head
    if len({len(path) for path in paths}) > 1 or keys > slots or masked:
        kept += queries * sizes.heads * of_a_head  # The output is kept before it is moved, too.
    masks = itemsize * max(1, len(pattern.slopes)) * masked_scores
    if pattern.kernel != "math":
        return AttentionBytes(kept, masks)
    # It keeps q, k, v and the softmax, all in fp32.
    qkv = 4 * (queries + 2 * keys) * sizes.heads * sizes.head_dim
    written_out = 4 * sizes.heads * scores
    return AttentionBytes(qkv + written_out, masks, written_out)
