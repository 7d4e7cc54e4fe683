"""A whole LoRA and QLoRA trainer, from minilora's core/, models/, training/ and errors.py alone.

python examples/small_trainer.py --model HuggingFaceTB/SmolLM2-135M --data rows.jsonl --output out
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from minilora.core.adapt import add_lora, trainable
from minilora.core.batch import Example
from minilora.core.device import best_kind, choose_dtype, choose_kernel, find_device
from minilora.core.peft import save_adapter
from minilora.models.load import skeleton, stop_ids
from minilora.models.stream import load_weights
from minilora.training.loop import TrainState, train_step
from minilora.training.objective import Objective
from minilora.training.optimizer import make_optimizer
from minilora.training.schedule import Hyperparameters, step_groups


def read_json(path: Path) -> dict:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def read_tokenizer(folder: Path) -> tuple:
    spec = read_json(folder / "tokenizer.json")
    if not spec:  # OPT has only GPT-2's two files.
        merges = (folder / "merges.txt").read_text(encoding="utf-8").strip().split("\n")
        merges = [line.split(" ") for line in merges if not line.startswith("#version")]
        model = {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}
        splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        spec = {"version": "1.0", "model": model, "pre_tokenizer": splitter}
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    if hasattr(tokenizer, "compile"):  # Version 1.x has an API of its own.
        tokenizer = tokenizer.compile()
        return partial(tokenizer.encode, encode_special_tokens=True), tokenizer.token_to_id
    tokenizer.encode_special_tokens = True  # A row that spells one gets plain text.
    return tokenizer.encode, tokenizer.token_to_id


def read_examples(path: Path, folder: Path, config: dict) -> list[Example]:
    """Each row is its prompt, then its completion and EOS. Only those two are trained."""
    encode, id_of = read_tokenizer(folder)
    about = read_json(folder / "special_tokens_map.json")
    about |= read_json(folder / "tokenizer_config.json")
    lacks_bos = about.get("add_bos_token") and not encode("").ids  # A tokenizer.json adds its own.
    bos = [config["bos_token_id"]] if lacks_bos else []
    named = about.get("eos_token") or ""
    eos = id_of(named["content"] if isinstance(named, dict) else named)
    eos = stop_ids(config)[0] if eos is None else eos

    examples = []
    for line in path.read_text(encoding="utf-8-sig").strip().split("\n"):
        row = json.loads(line)
        prompt = bos + encode(row["prompt"]).ids
        # The completion is encoded as what follows the prompt. If the two fuse into one token,
        # which generation could never produce, other text stands in for the prompt.
        for before in (row["prompt"], "\n", ".", "0"):
            start = encode(before).ids
            joined = encode(before + row["completion"]).ids
            if joined[: len(start)] == start:
                break
        answer = [*joined[len(start) :], eos]
        examples.append(Example(prompt + answer, [False] * len(prompt) + [True] * len(answer)))
    return examples


def main(args: argparse.Namespace) -> None:
    folder = Path(args.model).resolve()
    base = str(folder) if folder.is_dir() else args.model
    if not folder.is_dir():
        wanted = ["*.json", "merges.txt", "model*.safetensors"]
        folder = Path(snapshot_download(base, allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(base, allow_patterns="pytorch_model*.bin")
    config = read_json(folder / "config.json")
    data = [[example] for example in read_examples(args.data, folder, config)]

    # The model takes shape without weights. Then they arrive, each cast or quantised at once.
    model = skeleton(config)
    device = find_device(best_kind())
    model.dtype, _ = choose_dtype(device, args.dtype, fits_fp16=model.FITS_FP16)
    masked = model.needs_mask(max(len(example.ids) for (example,) in data))
    kernel, _ = choose_kernel(device, model.dtype, model.sizes.head_dim, masked)
    model.pattern = replace(model.pattern, kernel=kernel)
    load_weights(model, folder, device.name, args.quant)

    torch.manual_seed(0)  # It draws each A.
    add_lora(model, rank=16, alpha=32)

    hyper = Hyperparameters(args.steps, args.batch_size, args.lr)
    optimizer = make_optimizer(trainable(model).values(), args.lr)
    state = TrainState(model, optimizer, micro_tokens=1024)  # It scales the loss only in fp16.
    for step in range(1, args.steps + 1):
        record = train_step(state, step_groups(data, hyper, step), hyper, Objective())
        print(json.dumps({"step": step, "loss": record["loss"]}), flush=True)
    save_adapter(model, args.output, {"base_model_name_or_path": base})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder or a Hub id")
    parser.add_argument("--data", required=True, type=Path, help="JSONL of prompt and completion")
    parser.add_argument("--output", required=True, type=Path, help="a folder for the adapter")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--quant", default="none", choices=["none", "int8", "w8a8", "nf4", "fp4"])
    parser.add_argument("--dtype", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    args = parser.parse_args()
    if (args.output / "adapter_model.safetensors").exists():
        parser.error(f"{args.output} holds an adapter already. Choose another --output.")
    main(args)
