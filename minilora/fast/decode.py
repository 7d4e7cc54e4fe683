"""Generation takes one token for each answer at a time, which calls for kernels of its own.

Rebuilding a quantised W would take longer than using it, so these read the codes as they are.
And a long start that all prompts have in common is stored once, for any number of rows.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.core.adapt import lora_layers
from minilora.core.attention import AttentionPattern
from minilora.core.batch import common_length, share_prefixes
from minilora.core.cache import Cache
from minilora.core.device import activation_bits
from minilora.core.kernels import FrozenMatmul
from minilora.core.lora import LoRALinear
from minilora.core.quant import BLOCK, FourBitLinear, Int8Linear, round_rows
from minilora.fast.attention import TiledRows
from minilora.fast.four_bit import block_absmax, dequantize_4bit, layout_of_absmax, rebuilt
from minilora.fast.integers import integer_product
from minilora.fast.layers import are_few, matmul, product_in_blocks
from minilora.models.decoder import Decoder, evaluating

WEAVE = 32  # how many rows of W the 4-bit kernel reads at once
MOST_ROWS = 256  # With more rows of x than this, it is slower than rebuilding W.
HAS_FUSED_PRODUCT = ("cuda",)
MOST_FUSED_ROWS = 64

SHORTEST_PREFIX = 64  # A shorter one is cheaper to read again than to attend to apart.


def frozen_product(x: Tensor, linear: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return F.linear(x, linear.dense(x.dtype))
    if isinstance(linear, Int8Linear) and x.dtype != torch.float16:  # Bare codes overflow fp16.
        # A row's step can wait until after the product, which saves most of the rebuilding.
        step = linear.stored("absmax") / 127  # [out_features]
        if are_few(x):
            return int8_product(x, linear.packed, step)
        return FrozenMatmul.apply(x, lambda _: linear.packed).mul_(step.to(x.dtype))
    if torch.is_grad_enabled():
        return FrozenMatmul.apply(x, partial(rebuilt, linear))
    if isinstance(linear, FourBitLinear) and suits_fused_product(x, linear.state):
        return fused_product(x, linear)
    if isinstance(linear, WovenLinear) and are_few(x, MOST_ROWS) and x.dtype == torch.bfloat16:
        return woven_product(x, linear.packed, linear.woven_absmax, linear.stored("quant_map"))
    return matmul(x, rebuilt(linear, x.dtype))  # For one token, a call through autograd costs much.


def int8_product(x: Tensor, codes: Tensor, step: Tensor) -> Tensor:
    """x @ (codes * step[:, None]).T."""
    has_kernels = x.dtype == torch.bfloat16 and x.shape[1] % 64 == 0
    # torch's kernel for the fewest rows makes aligned reads, which a fresh copy of x allows.
    if has_kernels and len(x) <= 6 and codes.is_contiguous() and codes.data_ptr() % 16 == 0:
        fresh = x.clone(memory_format=torch.contiguous_format)
        return torch._weight_int8pack_mm(fresh, codes, step.to(x.dtype))
    if not has_kernels or activation_bits(x.device) < 8:
        return product_in_blocks(x, codes).mul_(step.to(x.dtype))
    # Two int8 digits hold 15 bits of each row's largest value, where bf16 has 8.
    x = x.float()
    high, high_step = round_rows(x)
    low, low_step = round_rows(x - high * high_step)
    sums = integer_product(torch.cat([high, low]), codes.T)  # [2 * rows, out_features]
    of_high, of_low = sums.float().chunk(2)
    return of_high.mul_(high_step).addcmul_(of_low, low_step).mul_(step).bfloat16()


def suits_fused_product(x: Tensor, state: dict[str, Any]) -> bool:
    if x.device.type not in HAS_FUSED_PRODUCT or x.ndim != 2:
        return False
    whole_blocks = x.shape[1] % state["blocksize"] == 0
    usual_scales = state.get("nested_blocksize") == 256
    return 0 < len(x) <= MOST_FUSED_ROWS and whole_blocks and usual_scales


def fused_product(x: Tensor, layer: FourBitLinear) -> Tensor:
    """On a GPU, bitsandbytes decodes the codes and the scales inside the product."""
    import bitsandbytes as bnb

    layout = bnb.functional.QuantState(
        absmax=layer.stored("absmax"),
        shape=torch.Size([layer.out_features, layer.in_features]),
        code=layer.stored("quant_map"),
        blocksize=layer.state["blocksize"],
        quant_type=layer.kind,
        dtype=x.dtype,
        offset=layer.stored("nested_offset"),
        state2=layout_of_absmax(layer),
    )
    return bnb.matmul_4bit(x.contiguous(), layer.packed, layout)


class WovenLinear(FourBitLinear):
    """What a 4-bit layer is while its codes are in the order that woven_product() reads."""

    woven_absmax: Tensor

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize_4bit(self, unweave(self.packed, self.in_features), dtype)


def weave(packed: Tensor, width: int) -> Tensor:
    """The same 4-bit codes in the order that bitsandbytes' CPU kernel reads them.

    A stored byte has two neighbours in a row. A woven byte has one column of two rows, 16 apart.
    """
    halves = packed.view(-1, 2, WEAVE // 2, width // 2)  # [groups, 2, 16 rows, width / 2]
    upper, lower = halves.transpose(2, 3).contiguous().unbind(1)  # each [groups, width / 2, 16]
    even_columns = (lower & 0xF0) | (upper >> 4)
    odd_columns = (lower << 4) | (upper & 0x0F)
    return torch.stack([even_columns, odd_columns], dim=-1).view(packed.shape)


def unweave(woven: Tensor, width: int) -> Tensor:
    pairs = woven.view(-1, width // 2, WEAVE // 2, 2)  # [groups, width / 2, 16 rows, 2]
    even_columns, odd_columns = pairs.permute(3, 0, 2, 1).contiguous()  # [groups, 16, width / 2]
    upper = (even_columns << 4) | (odd_columns & 0x0F)
    lower = (even_columns & 0xF0) | (odd_columns >> 4)
    return torch.stack([upper, lower], dim=1).view(woven.shape)


def woven_product(x: Tensor, woven: Tensor, absmax: Tensor, levels: Tensor) -> Tensor:
    """`absmax` is [blocks in a row, out_features], in bf16."""
    blocks, out_features = absmax.shape
    width = x.shape[1]
    kernel = torch.ops.bitsandbytes.gemv_4bit.default
    return kernel(x.contiguous(), woven, (out_features, width), absmax, levels, width // blocks)


@functools.cache
def has_woven_product() -> bool:
    """Only some CPUs have the kernel, and bitsandbytes does not promise its order. So we try it."""
    from bitsandbytes import functional as bnb

    if not getattr(bnb, "has_avx512bf16", lambda: False)():
        return False
    weight = torch.arange(64 * 128.0, device="cpu").square().sin().view(64, 128)
    packed, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    x = weight[:3].bfloat16()
    expected = x.float() @ bnb.dequantize_4bit(packed, state).T
    absmax = state.absmax.view(64, 2).T.bfloat16().contiguous()
    try:
        found = woven_product(x, weave(packed, 128), absmax, state.code)
    except (RuntimeError, AttributeError, TypeError):
        return False
    return bool((found - expected).norm() < 0.02 * expected.norm())


@contextmanager
def generating(model: Decoder) -> Iterator[None]:
    """Inside this block there is no dropout, and 4-bit layers are woven where that pays."""
    layers: set[Any] = set()
    if model.dtype == torch.bfloat16:
        layers = set(filter(suits_weaving, model.modules()))
    # A custom layer may ask for base.dense() at every token, which weaving would slow down.
    layers -= {lora.base for lora in lora_layers(model).values() if type(lora) is not LoRALinear}
    with evaluating(model), ExitStack() as stack:
        for layer in layers:
            stack.callback(reorder, layer, unweave, FourBitLinear)
            absmax = block_absmax(layer).view(layer.out_features, -1)
            layer.woven_absmax = absmax.T.bfloat16().contiguous()
            stack.callback(delattr, layer, "woven_absmax")
            reorder(layer, weave, WovenLinear)
        yield


def suits_weaving(layer: nn.Module) -> bool:
    # Sharded codes have a type of their own.
    if type(layer) is not FourBitLinear or type(layer.packed) is not nn.Parameter:
        return False
    fits = layer.in_features % BLOCK == 0 and layer.out_features % WEAVE == 0
    has_usual_blocks = layer.state["blocksize"] == BLOCK
    return fits and has_usual_blocks and layer.packed.is_cpu and has_woven_product()


def reorder(layer: FourBitLinear, order: Callable[[Tensor, int], Tensor], kind: type) -> None:
    if type(layer) is kind:
        return
    codes = order(layer.packed, layer.in_features)
    try:
        layer.packed.copy_(codes)
    finally:  # A Ctrl-C during the copy must not leave the new order unrecorded.
        layer.__class__ = kind


@torch.no_grad()
def cache_for(model: Decoder, prompts: list[list[int]]) -> Callable[..., Cache]:
    """What makes the cache for any of these prompts. If they start alike, that is read now."""
    length = common_length(min(prompts), max(prompts))  # All others lie between these two.
    length = min(length, min(map(len, prompts)) - 1)  # A row's last token must still be read.
    longest = max(prompts, key=len)
    if len(prompts) < 2 or length < max(SHORTEST_PREFIX, len(longest) // 3):
        return Cache
    prefix = Cache([longest[:length]], length, model.device)
    model(prefix.ids, prefix)
    return partial(CacheAfterPrefix, prefix)


class RowsAfterPrefix(TiledRows):
    """Whole prompts, in which only the slots after the prefix ask."""

    prefix: Cache

    def attend(
        self, pattern: AttentionPattern, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        first_k, first_v = self.prefix.layers[layer][:, 0].transpose(1, 2)  # [prefix, kv_heads, d]
        return self.attend_in_tiles(pattern, q, torch.cat([first_k, k]), torch.cat([first_v, v]))


class CacheAfterPrefix(Cache):
    """It reads and stores only what follows the `prefix`, which is a cache of one row."""

    def __init__(
        self, prefix: Cache, prompts: list[list[int]], capacity: int, device: torch.device
    ) -> None:
        self.prefix = prefix
        self.start = prefix.capacity
        super().__init__([ids[self.start :] for ids in prompts], capacity - self.start, device)
        self.states = list(prefix.states)
        slots = self.start + len(self.ids)
        self.unread = RowsAfterPrefix(share_prefixes(prompts)[1], device, slots)
        self.unread.prefix = prefix

    def attend_to_stored(
        self, pattern: AttentionPattern, layer: int, q: Tensor, stored: Tensor
    ) -> Tensor:
        """Over the prefix and then a row's own keys, with no copy of the prefix for a row."""
        # All is fp32, since large scores overflow in fp16 and lose their differences in bf16.
        shared_k, shared_v = self.prefix.layers[layer][:, 0].float()  # [kv_heads, prefix, head_dim]
        own_k, own_v = stored.float()  # [rows, kv_heads, filled, head_dim]
        queries = q.float() * q.shape[-1] ** -0.5  # [rows, kv_heads, group, head_dim]
        # The letters are row, KV head, group, key and dimension.
        on_shared = torch.einsum("rhgd,hkd->rhgk", queries, shared_k)
        scores = torch.cat([on_shared, queries @ own_k.mT], dim=-1)
        weights = (scores + self.mask(pattern, q, scores.shape[-1])).softmax(dim=-1)
        on_shared, on_own = weights.tensor_split([self.start], dim=-1)
        out = torch.einsum("rhgk,hkd->rhgd", on_shared, shared_v) + on_own @ own_v
        return out.to(q.dtype)
