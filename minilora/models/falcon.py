"""Falcon: one fused QKV; attention and MLP side by side (7B, 40B) or in turn with ALiBi (RW)."""

from torch import Tensor, nn

from minilora.attention import Attend, Pattern
from minilora.disk import Json
from minilora.models.decoder import Decoder, Sizes
from minilora.models.layers import Embedding, LayerNorm, Linear, activation
from minilora.models.rope import Rope, frequencies, rotate

DEFAULTS: Json = {
    "multi_query": True,
    "parallel_attn": True,
    "new_decoder_architecture": False,
    "alibi": False,
    "bias": False,
    "activation": "gelu",
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
OLD_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}


def modern(config: Json) -> Json:
    """A config of the first Falcon releases in today's names. Any other comes back unchanged."""
    if config.get("model_type") not in ("RefinedWeb", "RefinedWebModel", "falcon"):
        return config
    renamed = {OLD_NAMES.get(key, key): value for key, value in config.items()}
    if config["model_type"] == "RefinedWeb":
        renamed["new_decoder_architecture"] = True
    return renamed | {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}


def alibi_slopes(heads: int) -> tuple[float, ...]:
    p = 1 << (heads.bit_length() - 1)  # the largest power of two within `heads`
    extra = (2 ** (-4 * (2 * j - 1) / p) for j in range(1, heads - p + 1))
    return (*(2 ** (-8 * j / p) for j in range(1, p + 1)), *extra)


class Attention(nn.Module):
    def __init__(self, s: Sizes, bias: bool) -> None:
        super().__init__()
        self.kv_heads, self.head_dim = s.kv_heads, s.head_dim
        self.query_key_value = Linear(s.hidden, (s.heads + 2 * s.kv_heads) * s.head_dim, bias)
        self.dense = Linear(s.hidden, s.hidden, bias)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        # Each KV head's group holds its queries, then its key, then its value.
        groups = self.query_key_value(x).view(len(x), self.kv_heads, -1, self.head_dim)
        q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        if rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        return self.dense(attend(q, k, v))


class MLP(nn.Module):
    def __init__(self, s: Sizes, act: str, bias: bool) -> None:
        super().__init__()
        self.act = activation(act)
        self.dense_h_to_4h = Linear(s.hidden, s.mlp, bias)
        self.dense_4h_to_h = Linear(s.mlp, s.hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.dense_4h_to_h(self.act(self.dense_h_to_4h(x)))


class Layer(nn.Module):
    def __init__(self, s: Sizes, c: Json) -> None:
        super().__init__()
        new, eps = c["new_decoder_architecture"], c["layer_norm_epsilon"]
        self.parallel = c["parallel_attn"] or new
        self.two_norms = new and c.get("num_ln_in_parallel_attn") != 1
        if self.two_norms:
            self.ln_attn, self.ln_mlp = LayerNorm(s.hidden, eps), LayerNorm(s.hidden, eps)
        else:
            self.input_layernorm = LayerNorm(s.hidden, eps)
        if not self.parallel:
            self.post_attention_layernorm = LayerNorm(s.hidden, eps)
        self.self_attention = Attention(s, c["bias"])
        self.mlp = MLP(s, c["activation"], c["bias"])

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        if self.two_norms:
            return x + self.self_attention(self.ln_attn(x), rope, attend) + self.mlp(self.ln_mlp(x))
        h = self.input_layernorm(x)
        x = x + self.self_attention(h, rope, attend)
        return x + self.mlp(h if self.parallel else self.post_attention_layernorm(x))


class Falcon(Decoder):
    EMBEDDING, LAYERS = "transformer.word_embeddings", "transformer.h"
    FINAL_NORM = "transformer.ln_f"

    def __init__(self, config: Json) -> None:
        c = DEFAULTS | config
        hidden, heads = c["hidden_size"], c["num_attention_heads"]
        if c["new_decoder_architecture"]:
            kv_heads = c.get("num_kv_heads") or heads
        else:  # falcon-7b's config claims 71 KV heads and has one
            kv_heads = 1 if c["multi_query"] else heads
        mlp = c.get("ffn_hidden_size") or 4 * hidden
        s = Sizes(hidden, heads, kv_heads, hidden // heads, mlp, c["max_position_embeddings"])
        if c["alibi"]:
            super().__init__(s, Pattern(s.head_dim, slopes=alibi_slopes(heads)))
        else:
            super().__init__(s, Pattern(s.head_dim), frequencies(c, s.head_dim, s.positions))
        self.transformer = nn.Module()
        self.transformer.word_embeddings = Embedding(c["vocab_size"], hidden)
        self.transformer.h = nn.ModuleList(Layer(s, c) for _ in range(c["num_hidden_layers"]))
        self.transformer.ln_f = LayerNorm(hidden, c["layer_norm_epsilon"])
        self.lm_head = Linear(hidden, c["vocab_size"])
        if c["tie_word_embeddings"]:
            self.tie()
