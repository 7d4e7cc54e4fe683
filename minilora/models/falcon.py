"""Falcon: one fused QKV; attention and MLP side by side (7B, 40B), or in turn with ALiBi (RW)."""

from dataclasses import dataclass

from torch import Tensor, nn

from ..core.attention import Attend, AttentionPattern
from .config import ModelConfig, read_settings
from .decoder import Decoder, Sizes
from .layers import Embedding, LayerNorm, Linear, activation
from .rope import Rope, frequencies, rotate

OLD_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}


@dataclass(frozen=True)
class FalconSettings:
    """The keys of config.json, with the values that absent ones have."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_kv_heads: int | None = None  # as many as there are query heads
    ffn_hidden_size: int | None = None  # 4 * hidden_size
    num_ln_in_parallel_attn: int | None = None
    max_position_embeddings: int = 2048
    multi_query: bool = True
    parallel_attn: bool = True
    new_decoder_architecture: bool = False
    alibi: bool = False
    bias: bool = False
    activation: str = "gelu"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True

    @property
    def kv_heads(self) -> int:
        if self.new_decoder_architecture:
            return self.num_kv_heads or self.num_attention_heads
        # We ignore num_kv_heads here, because falcon-7b's config claims 71 and it has one.
        return 1 if self.multi_query else self.num_attention_heads


def rename_old_falcon_keys(config: ModelConfig) -> ModelConfig:
    """The first Falcon releases named their keys otherwise. Any other config stays as it is."""
    if config.get("model_type") not in ("RefinedWeb", "RefinedWebModel", "falcon"):
        return config
    renamed = {OLD_KEYS.get(key, key): value for key, value in config.items()}
    if config["model_type"] == "RefinedWeb":
        renamed["new_decoder_architecture"] = True
    return renamed | {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Further heads get the values in between."""
    power = 1 << (heads.bit_length() - 1)  # the largest power of two within `heads`
    series = [2 ** (-8 * head / power) for head in range(1, power + 1)]
    between = [2 ** (-8 * (head - 0.5) / power) for head in range(1, heads - power + 1)]
    return tuple(series + between)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self.kv_heads = sizes.kv_heads
        self.head_dim = sizes.head_dim
        fused_width = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim
        self.query_key_value = Linear(sizes.hidden, fused_width, bias)
        self.dense = Linear(sizes.hidden, sizes.hidden, bias)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:  # [tokens, hidden]
        # For each KV head, the output holds its queries, then its key, then its value.
        fused = self.query_key_value(x).view(len(x), self.kv_heads, -1, self.head_dim)
        q = fused[:, :, :-2].flatten(1, 2)  # [tokens, heads, head_dim]
        k = fused[:, :, -2]  # [tokens, kv_heads, head_dim]
        v = fused[:, :, -1]
        if rope is not None:
            q = rotate(q, rope)
            k = rotate(k, rope)
        return self.dense(attend(q, k, v))


class MLP(nn.Module):
    def __init__(self, sizes: Sizes, settings: FalconSettings) -> None:
        super().__init__()
        self.activation = activation(settings.activation)
        self.dense_h_to_4h = Linear(sizes.hidden, sizes.mlp, settings.bias)
        self.dense_4h_to_h = Linear(sizes.mlp, sizes.hidden, settings.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.dense_4h_to_h(self.activation(self.dense_h_to_4h(x)))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, settings: FalconSettings) -> None:
        super().__init__()
        eps = settings.layer_norm_epsilon
        self.parallel = settings.parallel_attn or settings.new_decoder_architecture
        self.two_norms = settings.new_decoder_architecture and settings.num_ln_in_parallel_attn != 1
        if self.two_norms:
            self.ln_attn = LayerNorm(sizes.hidden, eps)
            self.ln_mlp = LayerNorm(sizes.hidden, eps)
        else:
            self.input_layernorm = LayerNorm(sizes.hidden, eps)
        if not self.parallel:
            self.post_attention_layernorm = LayerNorm(sizes.hidden, eps)
        self.self_attention = Attention(sizes, settings.bias)
        self.mlp = MLP(sizes, settings)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:  # [tokens, hidden]
        if self.two_norms:
            attended = self.self_attention(self.ln_attn(x), rope, attend)
            return x + attended + self.mlp(self.ln_mlp(x))
        normed = self.input_layernorm(x)
        x = x + self.self_attention(normed, rope, attend)
        if not self.parallel:
            normed = self.post_attention_layernorm(x)
        return x + self.mlp(normed)


class Falcon(Decoder):
    EMBEDDING = "transformer.word_embeddings"
    LAYERS = "transformer.h"
    FINAL_NORM = "transformer.ln_f"

    def __init__(self, config: ModelConfig) -> None:
        settings = read_settings(FalconSettings, config)
        sizes = Sizes(
            hidden=settings.hidden_size,
            heads=settings.num_attention_heads,
            kv_heads=settings.kv_heads,
            head_dim=settings.hidden_size // settings.num_attention_heads,
            mlp=settings.ffn_hidden_size or 4 * settings.hidden_size,
            positions=settings.max_position_embeddings,
        )
        slopes = alibi_slopes(sizes.heads) if settings.alibi else ()
        rope = None if settings.alibi else frequencies(config, sizes.head_dim, sizes.positions)
        super().__init__(sizes, AttentionPattern(sizes.head_dim, slopes=slopes), rope)

        layers = [Layer(sizes, settings) for _ in range(settings.num_hidden_layers)]
        self.transformer = nn.Module()
        self.transformer.word_embeddings = Embedding(settings.vocab_size, sizes.hidden)
        self.transformer.h = nn.ModuleList(layers)
        self.transformer.ln_f = LayerNorm(sizes.hidden, settings.layer_norm_epsilon)
        self.lm_head = Linear(sizes.hidden, settings.vocab_size)
        if settings.tie_word_embeddings:
            self.tie()
