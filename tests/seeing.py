"""Tiny random checkpoints with a vision half, stored as their makers store them on the Hub."""

import json
from pathlib import Path

import chats
import tiny
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

from examples.gemma3 import Gemma3

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
TOWER = {"hidden_size": 16, "intermediate_size": 24}
LAYERED = TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
# The real config leaves the vocabulary, the heads and most else to transformers' defaults.
GEMMA = {"model_type": "gemma3_text", "hidden_size": 48, "intermediate_size": 80}
GEMMA |= {"num_hidden_layers": 2, "sliding_window": 8, "sliding_window_pattern": 2}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
KINDS = {
    "qwen3_5": {
        "text_config": tiny.QWEN3_5 | {"tie_word_embeddings": True, "eos_token_id": tiny.EOS},
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48},
        "tie_word_embeddings": True,
    },
    "mistral3": {
        "text_config": tiny.VARIANTS["mistral-no-window"],
        "vision_config": LAYERED | {"model_type": "pixtral", "head_dim": 8},
        "image_token_index": 269,
    },
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": LAYERED | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": 269,
        "eos_token_id": [tiny.EOS, 5],
    },
}
PLUGINS = {"qwen3_5": {}, "mistral3": {}, "gemma3": {"family": Gemma3}}
PICTURE_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
SHARD = "model.safetensors-00001-of-00001.safetensors"


def write_model(folder, kind, dtype=torch.float32):
    stored = json.loads(json.dumps(KINDS[kind])) | {"model_type": kind}
    stored["text_config"] |= {"vocab_size": tiny.VOCAB}
    # Qwen3.5 names its dtype only inside, and the others only outside.
    (stored["text_config"] if kind == "qwen3_5" else stored)["dtype"] = str(dtype)[6:]
    tiny.write_tokenizer(folder, "bytes", extra_special_tokens=PICTURE_TOKENS, **PICTURE_TOKENS)
    chats.add_tokens(folder, PICTURE_TOKENS.values())
    (folder / "config.json").write_text(json.dumps(stored))
    config = transformers.AutoConfig.from_pretrained(folder)
    config.tie_word_embeddings = kind != "mistral3"
    model = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config))

    weights = {}
    for name, param in model.named_parameters():
        if kind != "qwen3_5":  # These were stored before transformers moved their modules.
            name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
            name = name.replace("lm_head", "language_model.lm_head")
        in_fp32 = name.endswith(("A_log", "linear_attn.norm.weight"))
        weights[name] = param.detach().to(torch.float32 if in_fp32 else dtype)
    if kind == "qwen3_5":
        weights["mtp.fc.weight"] = torch.randn(48, 96).to(dtype)
        weights["mtp.layers.0.self_attn.q_proj.weight"] = torch.randn(384, 48).to(dtype)
        (folder / "video_preprocessor_config.json").write_text('{"patch_size": 16}')
    save_file(weights, folder / SHARD, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    pictures = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return folder


def tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def whole(folder, **options):
    """transformers' model with both halves. Nothing in it may be left at a random start."""
    load = transformers.AutoModelForImageTextToText.from_pretrained
    model, report = load(folder, output_loading_info=True, **{"dtype": torch.float32} | options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()
