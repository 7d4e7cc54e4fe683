"""Qwen3.5 (Qwen Team, 2026). Three of each four layers are a Gated DeltaNet (Yang et al., 2025).

Attention keeps every key and value. Here each head keeps one matrix, its state S, which maps keys
to values. So in these layers a token costs the same however long the row is, with no KV cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core import kernels
from ..core.attention import Attend, repeat_heads
from ..core.recurrence import Past
from .config import ModelConfig, checked, read_settings
from .decoder import Sizes
from .layers import Linear, RMSNorm, frozen
from .llama import Attention, Llama, LlamaSettings
from .local import listed_as
from .rope import Rope, rotate


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One token: S ← α S, then S ← S + β kᵀ (v - k S), and the output is q S.

    The state is [rows, heads, key_dim, value_dim], and the others are [rows, heads, 1, width].
    """
    state = log_decay.exp() * state  # Forget a little of everything.
    written = beta * (v - k @ state)  # Correct what the state holds for this key, towards v.
    state = state + k.mT @ written
    return q @ state, state


def delta_rule_by_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for [rows, heads, length, width], in a few products (Yang et al., 2024).

    At any token, the state is what is left of the chunk's first state, and of each write so far.
    """
    of_state = log_decay.cumsum(dim=2).exp()  # [rows, heads, length, 1]
    # At token i, what is left of token j's write has been through the decays from j + 1 to i.
    decays = log_decay.expand(-1, -1, -1, k.shape[2]).tril(-1)  # [rows, heads, length, length]
    of_write = decays.cumsum(dim=2).exp().tril()
    # Each write also corrects the earlier ones, so we solve for them all at once:
    # written[i] + Σ overlap[i, j] written[j] = missing[i], where j < i.
    overlap = beta * (k @ k.mT) * of_write
    missing = beta * (v - of_state * (k @ state))
    written = torch.linalg.solve_triangular(overlap, missing, upper=False, unitriangular=True)
    out = of_state * (q @ state) + (q @ k.mT * of_write) @ written
    state = of_state[:, :, -1:] * state + (k.mT * of_write[:, :, -1:]) @ written
    return out, state


def with_length(length: float, x: Tensor, head_dim: int) -> Tensor:
    """[tokens, heads * head_dim] -> [tokens, heads, head_dim]. RMSNorm gives a length of √d."""
    gain = x.new_full([head_dim], length / head_dim**0.5)
    return kernels.rms_norm(x.unflatten(1, (-1, head_dim)), gain, 1e-6 / head_dim)


@dataclass(frozen=True)
class DeltaNetSettings:
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4


class GatedDeltaNet(nn.Module):
    def __init__(
        self, hidden: int, eps: float, act: Callable[[Tensor], Tensor], settings: DeltaNetSettings
    ) -> None:
        super().__init__()
        heads = settings.linear_num_value_heads  # Each has a state.
        if heads % settings.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        self.head_dim = settings.linear_key_head_dim
        self.state_shape = torch.Size([heads, self.head_dim, settings.linear_value_head_dim])
        keys = settings.linear_num_key_heads * self.head_dim
        values = heads * settings.linear_value_head_dim
        self.widths = [keys, keys, values]
        self.activation = act

        self.A_log = frozen(heads)  # the log of how fast each head forgets
        self.dt_bias = frozen(heads)
        self.conv1d: Any = nn.Module()
        self.conv1d.weight = frozen(sum(self.widths), 1, settings.linear_conv_kernel_dim)
        self.norm = RMSNorm(settings.linear_value_head_dim, eps)
        self.in_proj_qkv = Linear(hidden, sum(self.widths))
        self.in_proj_z = Linear(hidden, values)  # the output's gate
        self.in_proj_b = Linear(hidden, heads)  # how much a token writes
        self.in_proj_a = Linear(hidden, heads)  # how much it forgets
        self.out_proj = Linear(values, hidden)

    def forward(self, x: Tensor, past: Past) -> Tensor:  # [tokens, hidden]
        projected = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        # mix() would keep far more than the rest of the layer, and is cheap to run again.
        mixed = checkpoint(
            self.mix, past, *projected, use_reentrant=False, preserve_rng_state=False
        )
        return self.out_proj(mixed)

    def mix(self, past: Past, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Tensor:
        """All of this is fp32, since rounding errors in a state would add up along the row."""
        q, k, v = self.activation(self.convolve(qkv, past)).split(self.widths, dim=1)
        q = with_length(self.head_dim**-0.5, q, self.head_dim)  # [tokens, key_heads, key_dim]
        k = with_length(1, k, self.head_dim)  # With a longer key, a correction would overshoot.
        q, k = repeat_heads(q, k, heads=len(self.A_log))  # [tokens, heads, key_dim]
        v = v.view(*k.shape[:2], -1)  # [tokens, heads, value_dim]
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        beta = b.float().sigmoid()  # [tokens, heads]

        inputs = q, k, v, log_decay.unsqueeze(2), beta.unsqueeze(2)
        out = past.scan(delta_rule, delta_rule_by_chunk, v.new_zeros(self.state_shape), *inputs)
        gated = self.norm(out).flatten(1) * F.silu(z.float())  # [tokens, heads * value_dim]
        return gated.to(z.dtype)

    def convolve(self, x: Tensor, past: Past) -> Tensor:  # [tokens, width]
        """Each channel becomes a weighted sum of its values at the row's last few tokens."""
        oldest, *later = self.conv1d.weight[:, 0].T.float().contiguous()  # each [width]
        total = oldest * x
        for weight in later:  # Each token hands its sum on to the next, which adds its own term.
            total = past.previous(total).addcmul_(weight, x)
        return total


class Norm(RMSNorm):
    """It stores its gain less one. In bf16 the sum would lose most of the weight's digits."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)


class GatedAttention(Attention):
    """Each head's query comes with a gate for its output, and RoPE turns only a part of it."""

    def __init__(self, sizes: Sizes, settings: LlamaSettings) -> None:
        super().__init__(sizes, settings.attention_bias)
        self.q_proj = Linear(sizes.hidden, 2 * self.o_proj.in_features, settings.attention_bias)
        self.q_norm = Norm(self.head_dim, settings.rms_norm_eps)
        self.k_norm = Norm(self.head_dim, settings.rms_norm_eps)

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:  # [tokens, hidden]
        tokens = len(x)
        q, gate = self.q_proj(x).view(tokens, -1, 2, self.head_dim).unbind(2)
        k = self.k_proj(x).view(tokens, -1, self.head_dim)  # [tokens, kv_heads, head_dim]
        v = self.v_proj(x).view(tokens, -1, self.head_dim)
        mixed = attend(rotate_start(self.q_norm(q), rope), rotate_start(self.k_norm(k), rope), v)
        return self.o_proj(mixed * gate.sigmoid().flatten(1))


def rotate_start(x: Tensor, rope: Rope) -> Tensor:  # [tokens, heads, head_dim]
    turning, still = x.tensor_split([rope.cos.shape[2]], dim=2)
    return torch.cat([rotate(turning, rope), still], dim=2)


class RecurrentLayer(nn.Module):
    """Llama's layer, with a Gated DeltaNet in the place of its attention."""

    def __init__(self, layer: Any, delta_net: GatedDeltaNet) -> None:
        super().__init__()
        self.input_layernorm = layer.input_layernorm
        self.linear_attn = delta_net
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.mlp = layer.mlp

    def forward(self, x: Tensor, rope: Rope, past: Past) -> Tensor:  # [tokens, hidden]
        x = x + self.linear_attn(self.input_layernorm(x), past)
        return x + self.mlp(self.post_attention_layernorm(x))


DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}


class Qwen35(Llama):
    model: Any
    FITS_FP16 = False  # Others have seen its gradients turn to NaN there.
    PARTIAL_ROPE = True
    LOADS_ALONE = True

    def __init__(self, config: ModelConfig) -> None:
        config = DEFAULTS | config | {"mlp_bias": False}
        super().__init__(config)
        settings = read_settings(LlamaSettings, config)
        of_delta_net = read_settings(DeltaNetSettings, config)
        hidden = settings.hidden_size
        eps = settings.rms_norm_eps
        period = checked("full_attention_interval", config["full_attention_interval"], int)
        usual = [index for index in range(len(self.layers)) if (index + 1) % period]
        recurrent = listed_as("linear_attention", self, config, usual)

        self.model.norm = Norm(hidden, eps)
        for index, layer in enumerate(self.model.layers):
            layer.input_layernorm = Norm(hidden, eps)
            layer.post_attention_layernorm = Norm(hidden, eps)
            if index in recurrent:
                delta_net = GatedDeltaNet(hidden, eps, layer.mlp.activation, of_delta_net)
                self.model.layers[index] = RecurrentLayer(layer, delta_net)
                self.state_shapes[index] = delta_net.state_shape
            else:
                layer.self_attn = GatedAttention(self.sizes, settings)
