"""Models of real shapes with random weights, and made-up rows. They need no network."""

import json
import math
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minilora.files.merged import write_shards
from minilora.models.load import FAMILIES

Json = dict[str, Any]


def sizes(family: str, layers: int, hidden: int, heads: int, vocab: int, **more: Any) -> Json:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": 8192 if family == "mistral" else 2048,
        **more,
    }


TIED = {"tie_word_embeddings": True}
ALIBI = {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}
QWEN3_5 = {"intermediate_size": 3584, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN3_5 |= {"rope_theta": 1e7, "max_position_embeddings": 262144}
SHAPES = {
    # These are SmolLM2-135M, Llama-3.2-1B and Llama-2-7B.
    "135m": sizes("llama", 30, 576, 9, 49152, intermediate_size=1536, num_key_value_heads=3) | TIED,
    "1b": sizes("llama", 16, 2048, 32, 128256, intermediate_size=8192, num_key_value_heads=8)
    | TIED,
    "7b": sizes("llama", 32, 4096, 32, 32000, intermediate_size=11008),
    "opt-125m": sizes("opt", 12, 768, 12, 50272, ffn_dim=3072, dropout=0.0),
    "mistral-7b": sizes("mistral", 32, 4096, 32, 32000, intermediate_size=14336),
    "falcon-7b": sizes("falcon", 32, 4544, 71, 65024),
    "falcon-rw-1b": sizes("falcon", 24, 2048, 32, 50304, **ALIBI),
    "qwen3.5-0.8b": sizes("qwen3_5_text", 24, 1024, 8, 248320, **QWEN3_5) | TIED,
}
SPECIALS = ["<unk>", "<s>", "</s>"]


def write_model(folder: Path, shape: str, **changes: Any) -> Path:
    """`changes` go into its config.json, such as num_hidden_layers=2."""
    folder.mkdir(parents=True)
    config = SHAPES[shape] | {"bos_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"} | changes
    (folder / "config.json").write_text(json.dumps(config))
    write_shards(folder, ((*named, torch.bfloat16) for named in random_weights(config)))
    write_tokenizer(folder)
    return folder


def random_weights(config: Json) -> Iterator[tuple[str, Tensor]]:
    with torch.device("meta"):
        model = FAMILIES[config["model_type"]](config)
    # Drawing 7 billion numbers takes a minute, so each tensor is a stretch of one shorter draw.
    spare = 2**16
    longest = max(param.numel() for param in model.parameters())
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(longest + spare, generator=generator).bfloat16()
    rng = random.Random(0)
    for name, param in model.named_parameters():
        start = rng.randrange(spare)
        noise = pool[start : start + param.numel()].view(param.shape)
        if param.ndim > 1:
            yield name, noise / math.sqrt(param.shape[-1])  # An output is as large as its input.
        elif name.endswith("weight"):
            yield name, 1 + 0.2 * noise  # With gains of exactly 1, a forgotten one would not show.
        else:
            yield name, 0.2 * noise


def write_tokenizer(folder: Path) -> None:
    """Each byte is a token. The model's other rows cost the same time, but stand for no text."""
    tokens = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {token: number for number, token in enumerate(tokens)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": vocab[text], "content": text, "special": True, **plain} for text in SPECIALS]
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    settings = roles | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_rows(path: Path, kind: str, count: int, longest: int) -> Path:
    """`text` rows all have `longest` tokens. `chats` have from a sixteenth of that to all of it."""
    rng = random.Random(0)

    def letters(length: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=max(1, length)))

    room = longest - 2  # for a start and an end token
    with open(path, "w") as file:
        for _ in range(count):
            row = {"text": letters(room)}
            if kind == "chats":
                length = round(room / 16 ** rng.random())
                asked = round(length * rng.uniform(0.2, 0.6))
                row = {"prompt": letters(asked), "completion": letters(length - asked)}
            file.write(json.dumps(row) + "\n")
    return path
