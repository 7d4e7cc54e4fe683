"""OPT (Zhang et al., 2022): learned positions, and LayerNorm before or after each block."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..core.attention import Attend, AttentionPattern
from .config import ModelConfig, read_settings
from .decoder import Decoder, Sizes
from .layers import Embedding, LayerNorm, Linear, activation

POSITION_OFFSET = 2  # The table of positions starts with two unused rows.


@dataclass(frozen=True)
class OPTSettings:
    """The keys of config.json, with the values that absent ones have."""

    vocab_size: int
    hidden_size: int
    ffn_dim: int
    num_hidden_layers: int
    num_attention_heads: int
    word_embed_proj_dim: int | None = None  # the embedding's width, if it is not hidden_size
    max_position_embeddings: int = 2048
    activation_function: str = "relu"
    do_layer_norm_before: bool = True  # Only opt-350m has its norms after each block.
    layer_norm_elementwise_affine: bool = True
    _remove_final_layer_norm: bool = False
    enable_bias: bool = True
    tie_word_embeddings: bool = True


def layer_norm(settings: OPTSettings) -> LayerNorm:
    return LayerNorm(settings.hidden_size, 1e-5, settings.layer_norm_elementwise_affine)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.q_proj = Linear(sizes.hidden, sizes.hidden, bias)
        self.k_proj = Linear(sizes.hidden, sizes.hidden, bias)
        self.v_proj = Linear(sizes.hidden, sizes.hidden, bias)
        self.out_proj = Linear(sizes.hidden, sizes.hidden, bias)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:  # [tokens, hidden]
        tokens = len(x)
        q = self.q_proj(x).view(tokens, -1, self.head_dim)  # [tokens, heads, head_dim]
        k = self.k_proj(x).view(tokens, -1, self.head_dim)
        v = self.v_proj(x).view(tokens, -1, self.head_dim)
        return self.out_proj(attend(q, k, v))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, settings: OPTSettings) -> None:
        super().__init__()
        self.norm_first = settings.do_layer_norm_before
        self.activation = activation(settings.activation_function)
        self.self_attn_layer_norm = layer_norm(settings)
        self.self_attn = Attention(sizes, settings.enable_bias)
        self.final_layer_norm = layer_norm(settings)
        self.fc1 = Linear(sizes.hidden, sizes.mlp, settings.enable_bias)
        self.fc2 = Linear(sizes.mlp, sizes.hidden, settings.enable_bias)

    def forward(self, x: Tensor, rope: None, attend: Attend) -> Tensor:  # [tokens, hidden]
        if self.norm_first:
            x = x + self.self_attn(self.self_attn_layer_norm(x), attend)
            return x + self.mlp(self.final_layer_norm(x))
        x = self.self_attn_layer_norm(x + self.self_attn(x, attend))
        return self.final_layer_norm(x + self.mlp(x))

    def mlp(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Stack(nn.Module):
    """All but the head. If the embedding has another `width`, two linears project in and out."""

    def __init__(self, sizes: Sizes, settings: OPTSettings, width: int) -> None:
        super().__init__()
        projected = width != sizes.hidden
        has_norm = settings.do_layer_norm_before and not settings._remove_final_layer_norm
        layers = [Layer(sizes, settings) for _ in range(settings.num_hidden_layers)]
        self.embed_tokens = Embedding(settings.vocab_size, width)
        self.embed_positions = Embedding(sizes.positions + POSITION_OFFSET, sizes.hidden)
        self.project_in = Linear(width, sizes.hidden) if projected else nn.Identity()
        self.layers = nn.ModuleList(layers)
        self.final_layer_norm = layer_norm(settings) if has_norm else nn.Identity()
        self.project_out = Linear(sizes.hidden, width) if projected else nn.Identity()


class OPT(Decoder):
    EMBEDDING = "model.decoder.embed_tokens"
    LAYERS = "model.decoder.layers"
    FINAL_NORM = "model.decoder.final_layer_norm"

    def __init__(self, config: ModelConfig) -> None:
        settings = read_settings(OPTSettings, config)
        sizes = Sizes(
            hidden=settings.hidden_size,
            heads=settings.num_attention_heads,
            kv_heads=settings.num_attention_heads,
            head_dim=settings.hidden_size // settings.num_attention_heads,
            mlp=settings.ffn_dim,
            positions=settings.max_position_embeddings,
        )
        super().__init__(sizes, AttentionPattern(sizes.head_dim))

        width = settings.word_embed_proj_dim or sizes.hidden
        self.model: Any = nn.Module()
        self.model.decoder = Stack(sizes, settings, width)
        self.lm_head = Linear(width, settings.vocab_size)
        if settings.tie_word_embeddings:
            self.tie()

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        stack = self.model.decoder
        x = stack.project_in(super().embed(ids, positions))
        return x + stack.embed_positions(positions + POSITION_OFFSET).to(self.dtype)

    def finish(self, x: Tensor) -> Tensor:
        return self.model.decoder.project_out(super().finish(x))
