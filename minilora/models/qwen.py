"""Qwen 2, 2.5 and 3 (Yang et al., 2024 and 2025), each written as its changes to Llama."""

from .config import ModelConfig, checked, read_settings
from .layers import RMSNorm
from .llama import Llama, LlamaSettings
from .local import make_local

DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class Qwen2(Llama):
    """It has biases on q, k and v, but not on the output."""

    def __init__(self, config: ModelConfig) -> None:
        config = DEFAULTS | config
        super().__init__(config | {"attention_bias": True, "mlp_bias": False})
        for layer in self.layers:
            layer.get_submodule("self_attn.o_proj").register_parameter("bias", None)
        set_windows(self, config)


class Qwen3(Llama):
    """It has an RMSNorm on each head's query and key, before RoPE."""

    def __init__(self, config: ModelConfig) -> None:
        # A head's size is free, so the heads together may be wider than the model.
        config = DEFAULTS | {"head_dim": 128} | config
        super().__init__(config | {"mlp_bias": False})
        eps = read_settings(LlamaSettings, config).rms_norm_eps
        for layer in self.layers:
            # The norms bound the scores, which keeps training stable. All heads share one weight.
            layer.set_submodule("self_attn.q_norm", RMSNorm(self.sizes.head_dim, eps))
            layer.set_submodule("self_attn.k_norm", RMSNorm(self.sizes.head_dim, eps))
        set_windows(self, config)


def set_windows(model: Llama, config: ModelConfig) -> None:
    """Qwen's own configs name a sliding_window even where they leave it switched off."""
    is_on = checked("use_sliding_window", config["use_sliding_window"], bool)
    if not is_on or config["sliding_window"] is None:
        return
    # In spite of its name, max_window_layers counts the first layers, which have no window.
    first_local = int(checked("max_window_layers", config["max_window_layers"], float))
    make_local(model, config, range(first_local, len(model.layers)))
