"""From a config.json to a skeleton: the model on the meta device, with no memory behind it."""

from collections.abc import Callable

import torch
from torch import nn

from minilora.core.linear import frozen
from minilora.errors import InputError
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.falcon import Falcon, rename_old_falcon_keys
from minilora.models.llama import Llama, Mistral
from minilora.models.opt import OPT
from minilora.models.qwen2 import Qwen2
from minilora.models.qwen3 import Qwen3
from minilora.models.settings import BadSetting, check_declared_sizes
from minilora.system.disk import Json, read_json
from minilora.system.hub import Repo

Family = Callable[[Json], Decoder]
FAMILIES: dict[str, Family] = {
    "opt": OPT,
    "llama": Llama,
    "mistral": Mistral,
    "falcon": Falcon,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def read_config(repo: Repo) -> Json:
    return rename_old_falcon_keys(read_json(repo.need("config.json")))


def stored_quant(repo: Repo, config: Json) -> str:
    """How the checkpoint itself is quantised."""
    quantisation = config.get("quantization_config")
    if not quantisation:
        return "none"
    if not isinstance(quantisation, dict):
        raise InputError(
            f"config.json of {repo.name}: quantization_config is no object. Restore it."
        )
    method = quantisation.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise InputError(
            f"{repo.name} is quantised with {method}, which is not supported. "
            "Use the model that it was made from, with --quant nf4 or --quant int8."
        )
    if not quantisation.get("load_in_4bit"):
        return "int8"
    kind = quantisation.get("bnb_4bit_quant_type", "fp4")
    if kind not in ("nf4", "fp4"):
        raise InputError(f"config.json of {repo.name}: {kind!r} is not nf4 or fp4. Restore it.")
    return kind


def stop_ids(repo: Repo, config: Json) -> list[int]:
    """Each of the two files may name one end token, several, or none."""
    ids: list[object] = []
    for settings in (config, repo.json("generation_config.json")):
        named = settings.get("eos_token_id")
        ids += named if isinstance(named, list) else [named]
    return [number for number in ids if isinstance(number, int) and number >= 0]


def built_in_family(repo: Repo, config: Json) -> Family:
    kind = config.get("model_type")
    if str(kind) not in FAMILIES:
        raise InputError(
            f"config.json of {repo.name}: model_type {kind!r} is not supported, only "
            f"{', '.join(FAMILIES)}. Choose another model, or add its family: "
            "docs/forking.md shows how under 'A new family', with Gemma 3 (examples/gemma3.py)."
        )
    return FAMILIES[str(kind)]


def skeleton(repo: Repo, config: Json, family: Family) -> Decoder:
    """The model with no weights in it, which is enough to count, adapt and plan."""
    where = f"config.json of {repo.name}"
    try:
        check_declared_sizes(config)
        with torch.device("meta"):
            return family(config).requires_grad_(False).eval()
    except BadSetting as error:
        raise InputError(f"{where}: {error}. Fix or restore the file.") from None
    except InputError as error:
        raise InputError(f"{where}: {error}. Choose another model.") from None
    except KeyError as error:
        raise InputError(f"{where} lacks {error}. Restore the file.") from None
    except (LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{where} has a bad value ({error}). Restore the file.") from None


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


def untie(model: Decoder) -> None:
    shared = unwrapped(model.embedding).weight
    unwrapped(model.lm_head).weight = nn.Parameter(shared.detach().clone(), shared.requires_grad)
