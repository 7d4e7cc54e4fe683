"""Causal attention over a flat batch: the only place that knows which tokens form a row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minilora.device import Device, on_device
from minilora.kernels import TiledAttention
from minilora.messages import InputError

# Each list ends in math, which takes any call, so "No available kernel" cannot happen.
BACKENDS = {
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}
QUERY_CHUNK = 512  # queries in one masked call

# q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim] -> [tokens, heads * head_dim]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def obstacle(
    kernel: str, device: Device, dtype: torch.dtype, head_dim: int, masked: bool
) -> str | None:
    """Why `kernel` cannot train this call, or None if it can."""
    capability, fp32 = device.capability, dtype == torch.float32
    ampere = capability >= (8, 0)  # or later
    if kernel == "math" or (kernel == "flash" and device.kind == "cpu"):
        return None
    if device.kind != "cuda":
        return f"does not exist for training on {device.kind}"
    if kernel == "flash":
        consumer_card = capability in ((8, 6), (8, 9)) or capability[0] == 12
        too_wide = head_dim > 256 or (consumer_card and 192 < head_dim <= 224)
        limits = {
            "needs a GPU of capability 8.0 or more": not ampere,
            "needs --dtype bf16 or fp16": fp32,
            "takes no mask, which ALiBi and rows past the sliding window need": masked,
            f"does not take head size {head_dim}": too_wide,
        }
    else:
        tensor_cores = ampere if fp32 else capability >= (7, 0)  # they read 16 bytes at a time
        multiple = 16 // dtype.itemsize if tensor_cores else 1
        limits = {
            "needs --dtype fp16 or fp32 on this GPU": dtype == torch.bfloat16 and not ampere,
            f"needs a head size that is a multiple of {multiple}": head_dim % multiple != 0,
        }
    return next((reason for reason, applies in limits.items() if applies), None)


def choose_kernel(
    device: Device, dtype: torch.dtype, head_dim: int, masked: bool, requested: str = "auto"
) -> tuple[str, str]:
    obstacles = {name: obstacle(name, device, dtype, head_dim, masked) for name in BACKENDS}
    usable = [name for name, reason in obstacles.items() if reason is None]
    if requested in usable:
        return requested, "set by --attention"
    if requested != "auto":
        raise InputError(
            f"--attention {requested} cannot run: it {obstacles[requested]}. "
            f"Use --attention {' or '.join(['auto', *usable])}."
        )
    faster = list(BACKENDS)[: list(BACKENDS).index(usable[0])]
    reason = "; ".join(f"{name} {obstacles[name]}" for name in faster)
    return usable[0], reason or f"the fastest kernel on this {device.kind}"


@dataclass(frozen=True)
class Pattern:
    """How a model attends, beyond being causal."""

    head_dim: int
    window: int | None = None  # query i sees keys i - window < j <= i
    slopes: tuple[float, ...] = ()  # ALiBi, one for each head
    kernel: str = "flash"

    def masked(self, length: int) -> bool:
        return bool(self.slopes) or length > (self.window or length)

    def bias(self, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """What is added to the scores, from positions [rows, Q] and [K]: [rows, heads, Q, K]."""
        distance = queries[:, None, :, None] - keys
        unseen = (distance < 0) | (distance >= self.window) if self.window else distance < 0
        bias = torch.zeros((), device=keys.device)
        if self.slopes:
            # Falcon was trained with slope * position rounded to bf16, so that rounding is kept.
            # Taking off the query's own bias leaves the softmax alone and the values small.
            slopes = on_device(list(self.slopes), keys.device).bfloat16()[:, None, None]
            own = (slopes * queries[:, None, :, None].bfloat16()).float()
            bias = ((slopes * keys.bfloat16()).float() - own) * self.head_dim**-0.5
        return torch.where(unseen, -torch.inf, bias).to(dtype)


def sdpa(q: Tensor, k: Tensor, v: Tensor, kernel: str, mask: Tensor | None) -> Tensor:
    """[rows, heads, length, head_dim]; causal unless there is a mask."""
    if q.is_cpu and q.dtype == torch.bfloat16 and kernel == "flash" and mask is None:
        return TiledAttention.apply(q, k, v)
    repeats = q.shape[1] // k.shape[1]
    # Only flash takes fewer KV heads than query heads; the others would quietly fall to math.
    if repeats > 1 and (kernel != "flash" or mask is not None):
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    # Entered here, not around the model, so that a checkpointed layer recomputes the same way.
    with sdpa_kernel(BACKENDS[kernel]):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=k.shape[1] != q.shape[1]
        )


class Rows:
    """The rows of a flat batch. `paths[r]` lists the token slots of row r, shared ones included.

    Rows are gathered, right-padded in a few groups of like length. Padding follows every real
    token, so plain causal attention never looks at it, and no mask is needed.
    """

    def __init__(self, paths: list[list[int]], device: torch.device | str) -> None:
        self.paths = paths
        self.groups: list[list[int]] = []  # [rows, length] of each
        gather: list[int] = []
        owner: dict[int, tuple[int, int]] = {}  # slot -> first place in `gather`, and position
        for path in sorted(paths, key=len, reverse=True):
            if not self.groups or len(path) < padding_floor(self.groups[-1][1]):
                self.groups.append([0, len(path)])
            self.groups[-1][0] += 1
            for position, slot in enumerate(path):
                owner.setdefault(slot, (len(gather) + position, position))
            gather += path + path[-1:] * (self.groups[-1][1] - len(path))
        places, positions = zip(*(owner[slot] for slot in range(len(owner))), strict=True)
        self.in_order = gather == list(range(len(gather)))  # then there is nothing to gather
        self.gather, self.owner = on_device(gather, device), on_device(list(places), device)
        self.positions = on_device(list(positions), device)
        self.masks: dict[tuple[int, int], Tensor] = {}  # built once, for all layers

    def attend(self, pattern: Pattern, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.in_order:
            q, k, v = (x.index_select(0, self.gather) for x in (q, k, v))
        sizes = [rows * length for rows, length in self.groups]
        pieces = (x.split(sizes) if len(sizes) > 1 else [x] for x in (q, k, v))
        outputs = []
        for shape, *qkv in zip(self.groups, *pieces, strict=True):
            out = self.causal(pattern, *(x.unflatten(0, shape).transpose(1, 2) for x in qkv))
            outputs.append(out.transpose(1, 2).flatten(0, 1).flatten(1))
        out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return out if self.in_order else out.index_select(0, self.owner)

    def causal(self, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length = q.shape[2]
        if not pattern.masked(length):
            return sdpa(q, k, v, pattern.kernel, None)
        outputs = []  # a chunk of queries at a time, against only the keys that it can see
        for start in range(0, length, QUERY_CHUNK):
            first = max(0, start + 1 - (pattern.window or length))
            end = min(start + QUERY_CHUNK, length)
            if (start, end) not in self.masks:
                keys = torch.arange(first, end, device=q.device)
                self.masks[start, end] = pattern.bias(keys[None, start - first :], keys, q.dtype)
            seen = k[:, :, first:end], v[:, :, first:end]
            outputs.append(sdpa(q[:, :, start:end], *seen, pattern.kernel, self.masks[start, end]))
        return torch.cat(outputs, dim=2)


def padding_floor(length: int) -> float:
    """The shortest row worth padding to `length`, rather than paying for another call."""
    return min(0.8 * length, length - 16)


class Cache:
    """Keys and values for generation. The first pass reads the prompts, then one token a row."""

    def __init__(self, prompts: Rows, capacity: int) -> None:
        self.prompts: Rows | None = prompts
        self.capacity = capacity
        self.positions = prompts.positions
        self.lengths = [len(path) for path in prompts.paths]
        self.layers: list[Tensor] = []  # [2, rows, kv_heads, capacity, head_dim]
        self.mask: Tensor | None = None
        padded = [path + path[-1:] * (max(self.lengths) - len(path)) for path in prompts.paths]
        self.slots = on_device(padded, self.positions.device)  # [rows, longest prompt]

    def advance(self, keep: list[int]) -> None:
        """Make room for one more token in the rows to `keep`, and forget the others."""
        if len(keep) < len(self.lengths):
            for index, layer in enumerate(self.layers):
                self.layers[index] = layer[:, keep]
        self.positions = on_device([self.lengths[row] for row in keep], self.positions.device)
        self.lengths = [self.lengths[row] + 1 for row in keep]
        self.prompts = self.mask = None

    def attend(self, pattern: Pattern, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, longest, kv = len(self.lengths), max(self.lengths), torch.stack([k, v])
        if self.prompts is not None:
            self.layers.append(k.new_zeros(2, rows, k.shape[1], self.capacity, k.shape[2]))
            self.layers[layer][:, :, :, :longest] = kv[:, self.slots].transpose(2, 3)
            return self.prompts.attend(pattern, layer, q, k, v)
        place = self.positions.view(1, rows, 1, 1, 1).expand(*kv.shape[:3], 1, kv.shape[3])
        keys, values = self.layers[layer].scatter_(3, place, kv[:, :, :, None])[:, :, :, :longest]
        # The queries that share a KV head stand in a row, so that no key is copied.
        grouped = q.unflatten(1, (k.shape[1], -1))  # [rows, kv_heads, queries, head_dim]
        if self.mask is None:
            seen = torch.arange(longest, device=q.device)
            bias = pattern.bias(self.positions[:, None], seen, q.dtype)
            self.mask = bias.expand(-1, q.shape[1], -1, -1).reshape(*grouped.shape[:3], longest)
        return sdpa(grouped, keys, values, pattern.kernel, self.mask).flatten(1)
