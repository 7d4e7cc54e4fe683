"""Llama (Touvron et al., 2023), and Mistral, which is Llama with a sliding window."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ..core import kernels
from ..core.attention import Attend, AttentionPattern
from ..errors import InputError
from .config import ModelConfig, checked, read_settings
from .decoder import Decoder, Sizes
from .layers import Embedding, Linear, RMSNorm, activation
from .rope import Rope, frequencies, rotate


@dataclass(frozen=True)
class LlamaSettings:
    """The keys of config.json, with the values that absent ones have."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None  # as many as there are query heads
    head_dim: int | None = None  # hidden_size / num_attention_heads
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.q_proj = Linear(sizes.hidden, sizes.heads * sizes.head_dim, bias)
        self.k_proj = Linear(sizes.hidden, sizes.kv_heads * sizes.head_dim, bias)
        self.v_proj = Linear(sizes.hidden, sizes.kv_heads * sizes.head_dim, bias)
        self.o_proj = Linear(sizes.heads * sizes.head_dim, sizes.hidden, bias)
        # Later families, such as Qwen 3, put a norm on each head's query and key.
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:  # [tokens, hidden]
        tokens = len(x)
        q = self.q_proj(x).view(tokens, -1, self.head_dim)  # [tokens, heads, head_dim]
        k = self.k_proj(x).view(tokens, -1, self.head_dim)  # [tokens, kv_heads, head_dim]
        v = self.v_proj(x).view(tokens, -1, self.head_dim)  # [tokens, kv_heads, head_dim]
        q = rotate(self.q_norm(q), rope)
        k = rotate(self.k_norm(k), rope)
        mixed = attend(q, k, v)  # [tokens, heads * head_dim]
        return self.o_proj(mixed)


class MLP(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool, hidden_act: str = "silu") -> None:
        super().__init__()
        self.activation = activation("silu" if hidden_act == "swish" else hidden_act)
        self.gate_proj = Linear(sizes.hidden, sizes.mlp, bias)
        self.up_proj = Linear(sizes.hidden, sizes.mlp, bias)
        self.down_proj = Linear(sizes.mlp, sizes.hidden, bias)

    def forward(self, x: Tensor) -> Tensor:  # [tokens, hidden]
        gate = self.gate_proj(x)  # [tokens, mlp]
        up = self.up_proj(x)  # [tokens, mlp]
        if self.activation is F.silu:
            return self.down_proj(kernels.swiglu(gate, up))
        return self.down_proj(self.activation(gate) * up)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, settings: LlamaSettings) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(sizes.hidden, settings.rms_norm_eps)
        self.self_attn = Attention(sizes, settings.attention_bias)
        self.post_attention_layernorm = RMSNorm(sizes.hidden, settings.rms_norm_eps)
        self.mlp = MLP(sizes, settings.mlp_bias, settings.hidden_act)

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:  # [tokens, hidden]
        x = x + self.self_attn(self.input_layernorm(x), rope, attend)
        x = x + self.mlp(self.post_attention_layernorm(x))
        return x


class Llama(Decoder):
    EMBEDDING = "model.embed_tokens"
    LAYERS = "model.layers"
    FINAL_NORM = "model.norm"

    def __init__(self, config: ModelConfig, window: int | None = None) -> None:
        settings = read_settings(LlamaSettings, config)
        sizes = Sizes(
            hidden=settings.hidden_size,
            heads=settings.num_attention_heads,
            kv_heads=settings.num_key_value_heads or settings.num_attention_heads,
            head_dim=settings.head_dim or settings.hidden_size // settings.num_attention_heads,
            mlp=settings.intermediate_size,
            positions=settings.max_position_embeddings,
        )
        pattern = AttentionPattern(sizes.head_dim, window)
        rope = frequencies(config, sizes.head_dim, sizes.positions, self.PARTIAL_ROPE)
        super().__init__(sizes, pattern, rope)

        layers = [Layer(sizes, settings) for _ in range(settings.num_hidden_layers)]
        self.model = nn.Module()
        self.model.embed_tokens = Embedding(settings.vocab_size, sizes.hidden)
        self.model.layers = nn.ModuleList(layers)
        self.model.norm = RMSNorm(sizes.hidden, settings.rms_norm_eps)
        self.lm_head = Linear(sizes.hidden, settings.vocab_size)
        if settings.tie_word_embeddings:
            self.tie()


class Mistral(Llama):
    def __init__(self, config: ModelConfig) -> None:
        if config.get("layer_types"):
            raise InputError("layer_types (a window in only some layers) is not supported")
        defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
        no_biases = {"attention_bias": False, "mlp_bias": False}
        window = config.get("sliding_window", 4096)  # A null here means that there is no window.
        window = checked("sliding_window", window, int | None)
        super().__init__(defaults | config | no_biases, window)
