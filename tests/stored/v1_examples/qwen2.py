"""A new model family. Qwen2 is Llama with biases on q, k and v, but not on the output."""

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
    loaded = minilora.load(sys.argv[1], family=Qwen2)  # such as Qwen/Qwen2.5-0.5B-Instruct
    print(loaded.generate(["Name a tree."], max_new_tokens=20)[0])
