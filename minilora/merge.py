"""A plain Hugging Face model folder, with every update folded into its weights."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from minilora.assemble import Assembly
from minilora.config import Config
from minilora.data.chat import Format
from minilora.device import choose_device, tune_allocator
from minilora.disk import replacing, write_json, write_text
from minilora.lora import LoRALinear
from minilora.messages import InputError, RunFailed, chose
from minilora.models.decoder import Decoder, bare
from minilora.output import claim, clear
from minilora.precision import DTYPES, NAMES

SHARD_BYTES = 2**30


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
        if (
            shard
            and sum(t.nbytes for t in shard.values()) + tensor.numel() * dtype.itemsize
            > SHARD_BYTES
        ):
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
    folder: Path,
    parts: Assembly,
    form: Format,
    dtype: torch.dtype,
    layers: Iterable[nn.Module] | None = None,
    replacing_all: bool = False,
) -> None:
    """Written aside and then moved in, so a failure leaves what was there."""
    model, aside = parts.model, folder / ".model.partial"
    shutil.rmtree(aside, ignore_errors=True)
    try:
        write_shards(aside, all_weights(model, model.layers if layers is None else layers), dtype)
        stops = form.stops if len(form.stops) > 1 else form.stops[0]
        dropped = ("quantization_config", "auto_map", "_name_or_path")
        about = {key: value for key, value in parts.about.items() if key not in dropped}
        about |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
        about |= {"vocab_size": model.vocab, "tie_word_embeddings": stays_tied(model)}
        write_json(aside / "config.json", about | {"eos_token_id": stops})
        generation = parts.repo.json("generation_config.json")
        generation.pop("_from_model_config", None)
        write_json(aside / "generation_config.json", generation | {"eos_token_id": stops})
        parts.tokenizer.save(aside, form.portable())
        write_text(aside / "chat_template.jinja", form.portable())
        if replacing_all:
            clear(folder)
        for file in sorted(aside.iterdir()):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def merge(config: Config) -> None:
    if not config.adapter or not config.output:
        raise InputError("merge needs --adapter DIR to read, and --output DIR to write.")
    with claim(config, can_resume=False) as folder:
        parts = Assembly(config)
        form = parts.format([])
        parts.attach_adapter()
        stored = str(parts.about.get("dtype") or parts.about.get("torch_dtype"))
        dtype = DTYPES.get(config.dtype) or {str(d): d for d in NAMES}.get(
            f"torch.{stored}", torch.float32
        )
        chose("dtype", NAMES[dtype], "the base's" if config.dtype == "auto" else "set by --dtype")
        into = (
            "the original weights"
            if parts.quant == "none"
            else f"the dequantised {parts.quant} weights"
        )
        chose("merging into", into, "as the adapter records, or --quant")
        device = choose_device(config.device)

        tune_allocator(roomy=False)

        def one_at_a_time() -> Iterator[nn.Module]:
            for layer in parts.stream(device, torch.float32):
                yield layer
                layer.to_empty(device="meta")

        write_model(folder, parts, form, dtype, one_at_a_time(), replacing_all=True)
    print(f"Merged model: {folder}")
