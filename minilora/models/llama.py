"""Llama, and Mistral, which is Llama with a sliding window."""

from torch import Tensor, nn

from minilora.attention import Attend, Pattern
from minilora.disk import Json
from minilora.kernels import SwiGLU
from minilora.messages import InputError
from minilora.models.decoder import Decoder, Sizes
from minilora.models.layers import Embedding, Linear, RMSNorm
from minilora.models.rope import Rope, frequencies, rotate


class Attention(nn.Module):
    def __init__(self, s: Sizes, bias: bool) -> None:
        super().__init__()
        self.head_dim = s.head_dim
        self.q_proj = Linear(s.hidden, s.heads * s.head_dim, bias)
        self.k_proj = Linear(s.hidden, s.kv_heads * s.head_dim, bias)
        self.v_proj = Linear(s.hidden, s.kv_heads * s.head_dim, bias)
        self.o_proj = Linear(s.heads * s.head_dim, s.hidden, bias)

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:
        shape = len(x), -1, self.head_dim  # [tokens, heads, head_dim]
        q, k, v = (f(x).view(shape) for f in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(attend(rotate(q, rope), rotate(k, rope), v))


class MLP(nn.Module):
    def __init__(self, s: Sizes, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(s.hidden, s.mlp, bias)
        self.up_proj = Linear(s.hidden, s.mlp, bias)
        self.down_proj = Linear(s.mlp, s.hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self, s: Sizes, c: Json) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(s.hidden, c["rms_norm_eps"])
        self.self_attn = Attention(s, c["attention_bias"])
        self.post_attention_layernorm = RMSNorm(s.hidden, c["rms_norm_eps"])
        self.mlp = MLP(s, c["mlp_bias"])

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    EMBEDDING, LAYERS, FINAL_NORM = "model.embed_tokens", "model.layers", "model.norm"

    def __init__(self, config: Json, window: int | None = None) -> None:
        defaults = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "max_position_embeddings": 2048}
        c: Json = defaults | {"attention_bias": False, "mlp_bias": False} | config
        if c["hidden_act"] not in ("silu", "swish"):
            raise InputError(f"hidden_act {c['hidden_act']!r} is not supported, only silu")
        hidden, heads = c["hidden_size"], c["num_attention_heads"]
        s = Sizes(
            hidden=hidden,
            heads=heads,
            kv_heads=c.get("num_key_value_heads") or heads,
            head_dim=c.get("head_dim") or hidden // heads,
            mlp=c["intermediate_size"],
            positions=c["max_position_embeddings"],
        )
        super().__init__(s, Pattern(s.head_dim, window), frequencies(c, s.head_dim, s.positions))
        self.model = nn.Module()
        self.model.embed_tokens = Embedding(c["vocab_size"], hidden)
        self.model.layers = nn.ModuleList(Layer(s, c) for _ in range(c["num_hidden_layers"]))
        self.model.norm = RMSNorm(hidden, c["rms_norm_eps"])
        self.lm_head = Linear(hidden, c["vocab_size"])
        if c.get("tie_word_embeddings", False):
            self.tie()


class Mistral(Llama):
    def __init__(self, config: Json) -> None:
        if config.get("layer_types"):
            raise InputError("layer_types (a window in only some layers) is not supported")
        defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
        no_bias = {"attention_bias": False, "mlp_bias": False}
        # An absent window is 4096; null means that there is none.
        super().__init__(defaults | config | no_bias, config.get("sliding_window", 4096))
