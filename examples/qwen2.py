"""The smallest `family`. Qwen2 is Llama with biases on q, k and v, but not on the output.

Qwen2 is built in too (minilora/models/qwen2.py). For a larger example, see gemma3.py.

python examples/qwen2.py train --model Qwen/Qwen2.5-0.5B-Instruct
"""

import sys
from typing import Any

import minilora
from minilora.models.llama import Llama


class Qwen2(Llama):
    def __init__(self, config: dict[str, Any]) -> None:
        if config.get("use_sliding_window"):
            raise minilora.InputError("use_sliding_window is not supported")
        super().__init__(config | {"attention_bias": True, "mlp_bias": False})
        for layer in self.layers:
            layer.self_attn.o_proj.bias = None


if __name__ == "__main__":
    sys.exit(minilora.main(family=Qwen2))
