"""From a config.json to a skeleton: the model on the meta device, with no memory behind it."""

from collections.abc import Callable

import torch

from ..errors import InputError
from .config import ModelConfig
from .decoder import Decoder, unwrapped
from .falcon import Falcon, rename_old_falcon_keys
from .layers import frozen
from .llama import Llama, Mistral
from .opt import OPT
from .qwen import Qwen2, Qwen3
from .qwen3_5 import Qwen35
from .vision import text_half

Family = Callable[[ModelConfig], Decoder]
FAMILIES: dict[str, Family] = {
    "opt": OPT,
    "llama": Llama,
    "mistral": Mistral,
    "falcon": Falcon,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35,
}


def skeleton(
    config: ModelConfig, family: Family | None = None, where: str = "config.json"
) -> Decoder:
    """The model with no weights in it, which is enough to count, adapt and plan."""
    config = text_half(rename_old_falcon_keys(config))
    kind = config.get("model_type")
    family = family or FAMILIES.get(str(kind))
    if family is None:
        raise InputError(
            f"{where}: model_type {kind!r} is not supported, only {', '.join(FAMILIES)}, and no "
            "mixture of experts. Choose another model, or add its family, as docs/forking.md does "
            "for examples/gemma3.py."
        )
    try:
        with torch.device("meta"):
            model = family(config).requires_grad_(False).eval()
    except KeyError as error:
        raise InputError(f"{where} lacks {error}. Restore the file.") from None
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{where}: {error}. Fix the file, or choose another model.") from None
    parameters = model.named_parameters(remove_duplicate=False)
    model.stored_shapes = {name: param.shape for name, param in parameters}
    model.stored_tied = model.tied
    if config.get("text_config") and not model.LOADS_ALONE:
        model.peft_root = "model.language_model."
    return model


def stop_ids(*configs: ModelConfig) -> list[int]:
    """config.json and generation_config.json may each name one end token, several, or none."""
    ids: list[object] = []
    for config in configs:
        named = config.get("eos_token_id")
        ids += named if isinstance(named, list) else [named]
    return [number for number in ids if isinstance(number, int) and number >= 0]


def resize(model: Decoder, vocab: int) -> None:
    """Give a skeleton another number of tokens. Loading fills in the extra ones."""
    tied = model.tied
    embedding = unwrapped(model.embedding)
    head = unwrapped(model.lm_head)
    with torch.device("meta"):
        embedding.weight = frozen(vocab, embedding.weight.shape[1])
        head.weight = frozen(vocab, head.weight.shape[1])
        if getattr(head, "bias", None) is not None:
            head.bias = frozen(vocab)
    head.out_features = vocab
    if tied:
        model.tie()
