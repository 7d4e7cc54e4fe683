"""A plain Hugging Face model folder, with every update folded into its weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from minilora.assemble import Assembly
from minilora.config import Config
from minilora.device import Device, choose_device, tune_allocator
from minilora.disk import replacing, write_json, write_text
from minilora.lora import LoRALinear
from minilora.messages import InputError, RunFailed, chose
from minilora.models.decoder import Decoder, bare
from minilora.output import MODEL_NEEDS, replacing_result
from minilora.precision import DTYPES, NAMES
from minilora.signals import interruptible

SHARD_BYTES = 2**30
STORED = {"float16": "fp16", "bfloat16": "bf16"}  # as config.json names them


def folded(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """A module's weights as a checkpoint has them: dequantised, and with their updates added."""
    if callable(dense := getattr(type(module), "dense", None)):
        yield f"{prefix}.weight", dense(module)
        if (bias := getattr(bare(module), "bias", None)) is not None:
            yield f"{prefix}.bias", bias
        return
    yield from module.named_parameters(prefix, recurse=False)
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):  # the layers, which come one at a time
            yield from folded(child, f"{prefix}.{name}".lstrip("."))


def stays_tied(model: Decoder) -> bool:
    return model.tied and not isinstance(model.lm_head, LoRALinear)


def all_weights(model: Decoder, layers: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for index, layer in enumerate(layers):
        yield from folded(layer, f"{model.LAYERS}.{index}")
    for name, tensor in folded(model, ""):
        if name != "lm_head.weight" or not stays_tied(model):
            yield name, tensor


def write_shards(folder: Path, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """Holds one shard at a time. Their names wait for their number."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        with replacing(folder / f"{len(shards)}.part") as aside:
            save_file(shard, aside, metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for name, tensor in weights:
        held = sum(other.nbytes for other in shard.values())
        if held and held + tensor.numel() * dtype.itemsize > SHARD_BYTES:
            flush()
        shard[name] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
        total += shard[name].nbytes
        if not torch.stack(shard[name].aminmax()).isfinite().all():
            raise RunFailed(f"{name} is not finite in {NAMES[dtype]}. Try --dtype fp32 or bf16.")
    flush()
    where: dict[str, str] = {}
    for n, names in enumerate(shards):
        file = f"model-{n + 1:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        (folder / f"{n}.part").replace(folder / f"{file}.safetensors")
        where |= dict.fromkeys(names, f"{file}.safetensors")
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": where}
        write_json(folder / "model.safetensors.index.json", index)


@torch.no_grad()
def write_model(
    folder: Path, parts: Assembly, dtype: torch.dtype, layers: Iterable[nn.Module] | None = None
) -> None:
    model, form = parts.model, parts.form
    write_shards(folder, all_weights(model, model.layers if layers is None else layers), dtype)
    stops = {"eos_token_id": form.stops if len(form.stops) > 1 else form.stops[0]}
    dropped = ("quantization_config", "auto_map", "_name_or_path")
    about = {key: value for key, value in parts.about.items() if key not in dropped}
    about |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    about |= {"vocab_size": model.vocab, "tie_word_embeddings": stays_tied(model)}
    write_json(folder / "config.json", about | stops)
    generation = parts.repo.json("generation_config.json")
    generation.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", generation | stops)
    parts.tokenizer.save(folder, form.portable())
    write_text(folder / "chat_template.jinja", form.portable())


def one_at_a_time(parts: Assembly, device: Device) -> Iterator[nn.Module]:
    """Each layer is read when it is asked for, and forgotten before the next."""
    tune_allocator(roomy=False)
    for layer in parts.stream(device, torch.float32):
        yield layer
        layer.to_empty(device="meta")


def merge(config: Config) -> None:
    if not config.adapter or not config.output:
        raise InputError("merge needs --adapter DIR to read, and --output DIR to write.")
    with interruptible(), replacing_result(config, "merge", MODEL_NEEDS) as aside:
        parts = Assembly(config)
        parts.attach_adapter()
        stored = parts.about.get("dtype") or parts.about.get("torch_dtype")
        dtype = DTYPES[config.dtype if config.dtype != "auto" else STORED.get(str(stored), "fp32")]
        chose("dtype", NAMES[dtype], "the base's" if config.dtype == "auto" else "set by --dtype")
        kind = "original" if parts.quant == "none" else f"dequantised {parts.quant}"
        chose("merging into", f"the {kind} weights", "as the adapter records, or --quant")
        write_model(aside, parts, dtype, one_at_a_time(parts, choose_device(config.device)))
    print(f"Merged model: {Path(config.output).expanduser()}")
