"""Qwen 3 (Yang et al., 2025): Llama with an RMSNorm on each head's query and key, before RoPE."""

from minilora.models import qwen2
from minilora.models.layers import RMSNorm
from minilora.models.llama import Llama, LlamaSettings
from minilora.models.settings import read_settings
from minilora.system.disk import Json

# A head's size is free, so the heads together may be wider than the model.
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


class Qwen3(Llama):
    def __init__(self, config: Json) -> None:
        config = DEFAULTS | config
        super().__init__(config | {"mlp_bias": False})
        eps = read_settings(LlamaSettings, config).rms_norm_eps
        for layer in self.layers:
            # The norms bound the scores, which keeps training stable. All heads share one weight.
            layer.set_submodule("self_attn.q_norm", RMSNorm(self.sizes.head_dim, eps))
            layer.set_submodule("self_attn.k_norm", RMSNorm(self.sizes.head_dim, eps))
        qwen2.set_windows(self, config)
