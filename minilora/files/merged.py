"""A plain Hugging Face model folder, with every update folded into its weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from minilora.chat.built_in import LITERAL, export_settings, export_template
from minilora.chat.format import NO_CHAT_FORMAT, Format
from minilora.core.device import DTYPE_NAMES
from minilora.core.lora import LoRALinear
from minilora.errors import InputError, RunFailed
from minilora.files.names import TEMPLATE
from minilora.models.decoder import Decoder, evaluating, unwrapped
from minilora.models.falcon import rename_old_falcon_keys
from minilora.models.stream import QUANT_STATE, BaseWeights
from minilora.models.vision import own_name
from minilora.system.disk import Json, optional_json, replacing, write_json, write_text

OUTDATED = ("quantization_config", "auto_map", "_name_or_path", "_from_model_config")
# A vision model's processor reads these in tokenizer_config.json.
FOR_THE_PROCESSOR = (
    "processor_class",
    "extra_special_tokens",
    "image_token",
    "boi_token",
    "eoi_token",
)
SHARD_BYTES = 2**30
BITS_LOST = {torch.float32: 0, torch.bfloat16: 16, torch.float16: 13}  # of fp32's significand

# A key, its tensor, and the dtype to round that to, if any.
ToStore = tuple[str, Tensor, torch.dtype | None]


@torch.no_grad()
def write_model(
    folder: Path,
    model: Decoder,
    layers: Iterable[nn.Module],
    dtype: torch.dtype,
    base: BaseWeights,
    form: Format,
) -> None:
    """`layers` are the model's own, which may be loaded one at a time, as they are asked for.

    The two configs are those in the `base`'s folder, brought up to date.
    """
    if any(map(QUANT_STATE.fullmatch, base.others)):
        raise InputError(
            f"The vision half in {base.folder} is quantised, so no merge can hold it. Give the "
            "unquantised model as --model."
        )
    write_shards(folder, as_stored(all_weights(model, layers), dtype, base))
    dtype_name = str(dtype).removeprefix("torch.")
    changes = {
        "config.json": {
            "dtype": dtype_name,
            "torch_dtype": dtype_name,
            "vocab_size": model.vocab,
            "tie_word_embeddings": stays_tied(model),
        },
        "generation_config.json": {},
    }
    for name, changed in changes.items():
        changed["eos_token_id"] = form.stops if len(form.stops) > 1 else form.stops[0]
        config = rename_old_falcon_keys(optional_json(base.folder / name))
        write_json(folder / name, updated(config, changed))

    template = export_template(form)
    tokenizer = form.tokenizer
    original = tokenizer.original_template or tokenizer.chat_template
    has_no_format = template.endswith((NO_CHAT_FORMAT, LITERAL)) and original != template
    settings = export_settings(form)
    if base.others:
        stored = optional_json(base.folder / "tokenizer_config.json")
        settings |= {key: stored[key] for key in FOR_THE_PROCESSOR if key in stored}
    tokenizer.save(folder, template, original if has_no_format else None, settings)
    write_text(folder / TEMPLATE, template)


def updated(config: Json, changes: Json) -> Json:
    if config.get("text_config"):
        config["text_config"] = updated(config["text_config"], changes)
    return {key: config[key] for key in config if key not in OUTDATED} | changes


def as_stored(
    weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, base: BaseWeights
) -> Iterator[ToStore]:
    """Under the `base`'s own keys, and with any other half of it as that came."""
    nested = {own_name(key): key for key in base.where}
    for name, tensor in weights:
        key = nested.get(name, name)
        # Where a base has two dtypes, as Qwen3.5 has, it keeps in fp32 what needs it.
        needs_fp32 = base.dtypes.get(key) == torch.float32 and len({*base.dtypes.values()}) > 1
        yield key, tensor, torch.float32 if needs_fp32 else dtype
    for key in base.others:
        yield key, base[key], None


def stays_tied(model: Decoder) -> bool:
    return model.tied and not isinstance(model.lm_head, LoRALinear)


def all_weights(model: Decoder, layers: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for index, layer in enumerate(layers):
        yield from folded(layer, f"{model.LAYERS}.{index}", model.LAYERS)
    for name, tensor in folded(model, "", model.LAYERS):
        if name != "lm_head.weight" or not stays_tied(model):
            yield name, tensor


def folded(module: Any, path: str, skipped: str) -> Iterator[tuple[str, Tensor]]:
    """A module's weights as a checkpoint has them: dequantised, and with their updates added."""
    if hasattr(type(module), "dense"):  # We ask the class, as Falcon has a submodule of that name.
        weight = module.dense()
        bias = getattr(unwrapped(module), "bias", None)
        if isinstance(module, LoRALinear) and type(module) is not LoRALinear:
            bias = checked_bias(module, path, weight)
        yield f"{path}.weight", weight
        if bias is not None:
            yield f"{path}.bias", bias
        return
    yield from module.named_parameters(path, recurse=False)
    for name, child in module.named_children():
        child_path = f"{path}.{name}".removeprefix(".")
        if child_path != skipped:
            yield from folded(child, child_path, skipped)


def checked_bias(layer: LoRALinear, path: str, weight: Tensor) -> Tensor | None:
    """A custom layer's bias is its output for zero. With `weight`, it must give the whole layer."""
    x = torch.randn(8, layer.in_features, generator=torch.Generator().manual_seed(0))
    x = x.to(weight.device)
    with evaluating(layer):
        expected = layer(x)
        bias = None if layer.base.bias is None else layer(torch.zeros_like(x))[0]
    error = F.linear(x, weight.float(), bias) - expected
    if error.norm() > 1e-3 * expected.norm():
        raise InputError(
            f"{type(layer).__name__}.dense() does not give what its forward() computes at {path}, "
            "so the merged model would be wrong. Override dense() to return the layer's matrix. "
            "A layer that is not linear cannot be merged."
        )
    return bias


def rounded(tensor: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding: up or down, with the odds that keep the mean.

    Most updates are below half a step of bf16, so to nearest they would round back to the base's
    own value. We add random bits where `dtype` has none, and then cut those places off.
    """
    result = torch.empty(tensor.shape, dtype=dtype)
    step = 2 ** BITS_LOST[dtype]
    for target, values in zip(result.split(1024), tensor.split(1024), strict=True):
        # Noise could carry a NaN's bits over into a number. An infinity stays, and is refused.
        values = values.to("cpu", torch.float32).nan_to_num(torch.inf, torch.inf, -torch.inf)
        noise = torch.randint(step, values.shape, dtype=torch.int32, generator=generator)
        target.copy_(((values.view(torch.int32) + noise) & -step).view(torch.float32))
    return result


def write_shards(folder: Path, weights: Iterable[ToStore]) -> None:
    """Only one shard is in memory at a time."""
    written: list[list[str]] = []  # the names of the tensors in each shard
    shard: dict[str, Tensor] = {}
    total_bytes = 0
    generator = torch.Generator().manual_seed(0)  # So a merge repeats bit for bit.

    def flush() -> None:
        # A shard's real name holds the number of shards, which is known only at the end.
        with replacing(folder / f"{len(written)}.part") as aside:
            save_file(shard, aside, metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor, dtype in weights:
        shard_bytes = sum(other.nbytes for other in shard.values())
        if shard and shard_bytes + tensor.numel() * (dtype or tensor).itemsize > SHARD_BYTES:
            flush()
        shard[name] = rounded(tensor, dtype, generator) if dtype else tensor
        total_bytes += shard[name].nbytes
        if dtype and not torch.stack(shard[name].aminmax()).isfinite().all():
            raise RunFailed(
                f"{name} is not finite in {DTYPE_NAMES[dtype]}. Try --dtype fp32 or bf16."
            )
    flush()

    if len(written) == 1:
        (folder / "0.part").replace(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        file = f"model-{index + 1:05}-of-{len(written):05}.safetensors"
        (folder / f"{index}.part").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)
    contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", contents)
