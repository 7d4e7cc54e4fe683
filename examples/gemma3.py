"""A new model family: Gemma 3's text model (Gemma Team, 2025), written as its changes to Llama.

python examples/gemma3.py train --model google/gemma-3-270m-it
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minilora
from minilora.models.llama import Llama
from minilora.models.local import make_local

DEFAULTS = {"vocab_size": 262208, "tie_word_embeddings": True, "max_position_embeddings": 131072}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256}
DEFAULTS |= {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
DEFAULTS |= {"rope_theta": 1e6, "sliding_window": 4096, "sliding_window_pattern": 6}


class Norm(nn.RMSNorm):
    """An RMSNorm that stores its weight as the difference from 1, and applies it in fp32."""

    def __init__(self, width: int, eps: float, scale: float = 1) -> None:
        super().__init__(width, eps)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:  # [..., width]
        gain = self.scale * (1 + self.weight.float())
        return F.rms_norm(x.float(), gain.shape, gain, self.eps).to(x.dtype)


class Layer(nn.Module):
    """Llama's attention and MLP, each between two norms. The names are the checkpoint's."""

    def __init__(self, llama_layer: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        head_dim = config["head_dim"]
        eps = config["rms_norm_eps"]
        self.self_attn = llama_layer.self_attn
        # attend() divides the scores by √head_dim. Gemma has its own divisor, so q makes up for it.
        q_scale = (head_dim / config["query_pre_attn_scalar"]) ** 0.5
        self.self_attn.q_norm = Norm(head_dim, eps, q_scale)
        self.self_attn.k_norm = Norm(head_dim, eps)
        self.mlp = llama_layer.mlp
        for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self.add_module(f"{place}_layernorm", Norm(config["hidden_size"], eps))

    def forward(self, x: Tensor, rope: Any, attend: Any) -> Tensor:  # [tokens, hidden]
        attended = self.self_attn(self.input_layernorm(x), rope, attend)
        x = x + self.post_attention_layernorm(attended)
        mixed = self.mlp(self.pre_feedforward_layernorm(x))
        return x + self.post_feedforward_layernorm(mixed)


class Gemma3(Llama):
    FITS_FP16 = False  # Its activations are too large, so a GPU without bf16 is to take fp32.

    def __init__(self, config: dict[str, Any]) -> None:
        for key in ("final_logit_softcapping", "use_bidirectional_attention"):
            if config.get(key):
                raise minilora.InputError(f"{key} is not supported")
        config = DEFAULTS | config  # The larger models' configs leave out whatever equals these.
        super().__init__(config | {"hidden_act": config["hidden_activation"]})
        self.model.layers = nn.ModuleList(Layer(layer, config) for layer in self.layers)
        self.model.norm = Norm(config["hidden_size"], config["rms_norm_eps"])
        period = config["sliding_window_pattern"]  # Of each six layers, the first five are local.
        local = [index for index in range(len(self.layers)) if (index + 1) % period]
        make_local(self, config, local, rope_theta=config.get("rope_local_base_freq", 1e4))

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        # Gemma was trained with this scale rounded to the compute dtype, so we round it too.
        scale = torch.tensor(self.sizes.hidden**0.5, dtype=self.dtype)
        return super().embed(ids, positions) * scale


if __name__ == "__main__":
    sys.exit(minilora.main(family=Gemma3))
