"""OPT: learned positions, LayerNorm before or (opt-350m) after each block."""

from torch import Tensor, nn

from minilora.attention import Attend, Pattern
from minilora.disk import Json
from minilora.models.decoder import Decoder, Sizes
from minilora.models.layers import Embedding, LayerNorm, Linear, activation

DEFAULTS: Json = {
    "do_layer_norm_before": True,
    "enable_bias": True,
    "layer_norm_elementwise_affine": True,
    "activation_function": "relu",
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
OFFSET = 2  # the position table starts with two unused rows


def norm(c: Json) -> LayerNorm:
    return LayerNorm(c["hidden_size"], 1e-5, c["layer_norm_elementwise_affine"])


class Attention(nn.Module):
    def __init__(self, s: Sizes, bias: bool) -> None:
        super().__init__()
        self.head_dim = s.head_dim
        self.q_proj = Linear(s.hidden, s.hidden, bias)
        self.k_proj = Linear(s.hidden, s.hidden, bias)
        self.v_proj = Linear(s.hidden, s.hidden, bias)
        self.out_proj = Linear(s.hidden, s.hidden, bias)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        shape = len(x), -1, self.head_dim  # [tokens, heads, head_dim]
        q, k, v = (f(x).view(shape) for f in (self.q_proj, self.k_proj, self.v_proj))
        return self.out_proj(attend(q, k, v))


class Layer(nn.Module):
    def __init__(self, s: Sizes, c: Json) -> None:
        super().__init__()
        self.norm_first, self.act = c["do_layer_norm_before"], activation(c["activation_function"])
        self.self_attn_layer_norm = norm(c)
        self.self_attn = Attention(s, c["enable_bias"])
        self.final_layer_norm = norm(c)
        self.fc1 = Linear(s.hidden, s.mlp, c["enable_bias"])
        self.fc2 = Linear(s.mlp, s.hidden, c["enable_bias"])

    def forward(self, x: Tensor, rope: None, attend: Attend) -> Tensor:
        if self.norm_first:
            x = x + self.self_attn(self.self_attn_layer_norm(x), attend)
            return x + self.fc2(self.act(self.fc1(self.final_layer_norm(x))))
        x = self.self_attn_layer_norm(x + self.self_attn(x, attend))
        return self.final_layer_norm(x + self.fc2(self.act(self.fc1(x))))


class Stack(nn.Module):
    def __init__(self, s: Sizes, c: Json, width: int) -> None:
        super().__init__()
        self.embed_tokens = Embedding(c["vocab_size"], width)
        self.embed_positions = Embedding(s.positions + OFFSET, s.hidden)
        self.project_in = Linear(width, s.hidden) if width != s.hidden else nn.Identity()
        self.layers = nn.ModuleList(Layer(s, c) for _ in range(c["num_hidden_layers"]))
        has_norm = c["do_layer_norm_before"] and not c.get("_remove_final_layer_norm")
        self.final_layer_norm = norm(c) if has_norm else nn.Identity()
        self.project_out = Linear(s.hidden, width) if width != s.hidden else nn.Identity()


class OPT(Decoder):
    EMBEDDING, LAYERS = "model.decoder.embed_tokens", "model.decoder.layers"

    def __init__(self, config: Json) -> None:
        c = DEFAULTS | config
        hidden, heads = c["hidden_size"], c["num_attention_heads"]
        s = Sizes(hidden, heads, heads, hidden // heads, c["ffn_dim"], c["max_position_embeddings"])
        super().__init__(s, Pattern(s.head_dim))
        width = c.get("word_embed_proj_dim") or hidden
        self.model = nn.ModuleDict({"decoder": Stack(s, c, width)})
        self.lm_head = Linear(width, c["vocab_size"])
        if c["tie_word_embeddings"]:
            self.tie()

    @property
    def stack(self) -> Stack:
        stack = self.model["decoder"]
        assert isinstance(stack, Stack)
        return stack

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.stack.project_in(super().embed(ids, positions))
        return x + self.stack.embed_positions(positions + OFFSET).to(self.dtype)

    def finish(self, x: Tensor) -> Tensor:
        return self.stack.project_out(self.stack.final_layer_norm(x))
