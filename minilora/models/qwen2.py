"""Qwen 2 and 2.5 (Yang et al., 2024): Llama with biases on q, k and v, but not on the output."""

from minilora.models.llama import Llama
from minilora.models.local import make_local
from minilora.models.settings import checked, number
from minilora.system.disk import Json

DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class Qwen2(Llama):
    def __init__(self, config: Json) -> None:
        config = DEFAULTS | config
        super().__init__(config | {"attention_bias": True, "mlp_bias": False})
        for layer in self.layers:
            layer.get_submodule("self_attn.o_proj").register_parameter("bias", None)
        set_windows(self, config)


def set_windows(model: Llama, config: Json) -> None:
    """Qwen's own configs name a sliding_window even where they leave it switched off."""
    is_on = checked("use_sliding_window", config["use_sliding_window"], bool)
    if not is_on or config["sliding_window"] is None:
        return
    # In spite of its name, max_window_layers counts the first layers, which have no window.
    first_local = int(number("max_window_layers", config["max_window_layers"]))
    make_local(model, config, range(first_local, len(model.layers)))
