"""config.json -> an empty model on the meta device -> its weights, a tensor at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from minilora.disk import Json, read_json
from minilora.hub import Repo
from minilora.lora import linears
from minilora.messages import InputError, note
from minilora.models.decoder import Decoder, bare
from minilora.models.falcon import Falcon, modern
from minilora.models.layers import frozen
from minilora.models.llama import Llama, Mistral
from minilora.models.opt import OPT
from minilora.models.weights import Weights, weight_files
from minilora.quant import from_saved, quantize

Family = Callable[[Json], Decoder]
FAMILIES: dict[str, Family] = {"opt": OPT, "llama": Llama, "mistral": Mistral, "falcon": Falcon}


def read_config(repo: Repo) -> Json:
    return modern(read_json(repo.need("config.json")))


def stored_quant(repo: Repo, config: Json) -> str:
    """How the checkpoint itself is quantised."""
    if not (about := config.get("quantization_config")):
        return "none"
    if (method := about.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise InputError(
            f"{repo.name} is quantised with {method}, which is not supported. "
            "Use the model that it was made from, with --quant nf4 or --quant int8."
        )
    return about.get("bnb_4bit_quant_type", "fp4") if about.get("load_in_4bit") else "int8"


def stop_ids(repo: Repo, config: Json) -> list[int]:
    """Each of the two files may name one end token, several, or none."""
    named = (about.get("eos_token_id") for about in (config, repo.json("generation_config.json")))
    ids = (n for entry in named for n in (entry if isinstance(entry, list) else [entry]))
    return [n for n in ids if isinstance(n, int) and n >= 0]


def skeleton(repo: Repo, config: Json, family: Family | None = None) -> Decoder:
    """The model with no weights in it: enough to count, adapt and plan."""
    family = family or FAMILIES.get(str(config.get("model_type")))
    try:
        if family is None:
            kind = config.get("model_type")
            raise InputError(f"model_type {kind!r} is not supported, only {', '.join(FAMILIES)}")
        with torch.device("meta"):
            model = family(config).eval()
    except InputError as error:
        raise InputError(f"config.json of {repo.name}: {error}. Choose another model.") from None
    except (LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"has a bad value ({error})"
        raise InputError(f"config.json of {repo.name} {problem}. Restore the file.") from None
    model.stored_tied, model.stored_vocab = model.tied, model.vocab
    return model


def resize(model: Decoder, vocab: int) -> None:
    """Give a skeleton another number of token rows. Loading fills the extra ones."""
    tied = model.tied
    with torch.device("meta"):
        for module in (bare(model.embedding), bare(model.lm_head)):
            module.weight = frozen(vocab, module.weight.shape[1])
    bare(model.lm_head).out_features = vocab
    if tied:
        model.tie()


def untie(model: Decoder) -> None:
    shared = bare(model.embedding).weight
    bare(model.lm_head).weight = nn.Parameter(shared.detach().clone(), shared.requires_grad)


def match_keys(model: Decoder, repo: Repo, weights: Weights) -> dict[str, dict[str, str]]:
    """The checkpoint's keys for each module, as {path: {"weight": key, ...}}. None may be left."""
    names = dict(model.named_parameters(remove_duplicate=False))
    wanted = {name.replace(".base.", ".") for name in names if name.endswith((".weight", ".bias"))}
    parts: dict[str, dict[str, str]] = {name.rpartition(".")[0]: {} for name in sorted(wanted)}
    root = model.EMBEDDING.partition(".")[0] + "."  # some checkpoints leave it out
    packable, problems = set(linears(model)), []
    for key in weights.where:
        name = key if key.startswith((root, "lm_head.")) else root + key
        path = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        part = name[len(path) + 1 :]
        if name in wanted or (path in packable and part.startswith(("weight.", "weight_f", "SCB"))):
            parts[path][part] = key
        elif not key.endswith("rotary_emb.inv_freq"):
            problems.append(f"an unexpected {key}")
    if model.stored_tied:  # either of the two may stand for both
        parts["lm_head"] = parts["lm_head"] or parts[model.EMBEDDING]
        parts[model.EMBEDDING] = parts[model.EMBEDDING] or parts["lm_head"]
    found = {f"{path}.{part}" for path in parts for part in parts[path]}
    if problems := [f"no {name}" for name in sorted(wanted - found)] + problems:
        raise InputError(
            f"The weights of {repo.name} do not fit its config.json: they have {problems[0]} "
            f"({len(problems)} keys differ in all). Fetch the model again."
        )
    return parts


def stream_weights(
    model: Decoder,
    repo: Repo,
    device: str,
    quant: str = "none",
    master: torch.dtype = torch.float32,
    new_ids: range = range(0),
) -> Iterator[nn.Module]:
    """Read what is still on meta, and move the rest. Yields each layer as soon as it is whole.

    Everything outside the layers comes first. At most one unquantised linear exists at a time.
    """
    weights = Weights(weight_files(repo))
    parts, packable = match_keys(model, repo, weights), set(linears(model))
    # A checkpoint that is quantised already has chosen which layers stay dense.
    prequantized = any(part.keys() - {"weight", "bias"} for part in parts.values())
    head, embedding = parts["lm_head"]["weight"], parts[model.EMBEDDING]["weight"]
    if model.tied and head != embedding and not torch.equal(weights[head], weights[embedding]):
        note("config.json ties the head to the embedding, but they differ, so both are kept.")
        untie(model)

    def read(path: str, part: str, shape: torch.Size) -> Tensor:
        tokens, value = path in (model.EMBEDDING, "lm_head"), weights[parts[path][part]]
        expected = [model.stored_vocab, shape[1]] if tokens else list(shape)
        if list(value.shape) != expected or not value.is_floating_point():
            raise InputError(
                f"{path}.{part} of {repo.name} is {value.dtype} {list(value.shape)}, but its "
                f"config.json asks for floats of shape {expected}. Fetch the model again."
            )
        return with_new_rows(value, shape[0], new_ids) if tokens else value

    def fill(path: str) -> None:
        leaf, keys = bare(model.get_submodule(path)), parts[path]
        packed = None
        if leaf.weight.is_meta and keys.keys() - {"weight", "bias"}:
            packed = from_saved({part: weights[key] for part, key in keys.items()}).to(device)
        elif leaf.weight.is_meta and path in packable and quant != "none" and not prequantized:
            packed = quantize(read(path, "weight", leaf.weight.shape).to(device), quant)
        if packed is not None:
            packed.bias = leaf.bias
            wrapped = leaf is not model.get_submodule(path)
            model.set_submodule(f"{path}.base" if wrapped else path, packed)
        for name, param in model.get_submodule(path).named_parameters():
            if not name.endswith("packed"):
                part = name.removeprefix("base.")
                value = read(path, part, param.shape) if param.is_meta else param.detach()
                value = value.to(device, master if param.requires_grad else model.dtype)
                # Swapped in place, so that a tied weight stays tied.
                torch.utils.swap_tensors(param, nn.Parameter(value, param.requires_grad))

    for path in parts:
        if not path.startswith(f"{model.LAYERS}."):
            fill(path)
    for index, layer in enumerate(model.layers):
        for path in parts:
            if path.startswith(f"{model.LAYERS}.{index}."):
                fill(path)
        yield layer
    keys = {f"{path}.{part}": key for path in parts for part, key in parts[path].items()}
    model.stored_fingerprint = weights.fingerprint(keys)


def with_new_rows(table: Tensor, rows: int, new_ids: range) -> Tensor:
    """A new token starts as the mean of the known ones, so it takes little probability."""
    if rows == len(table) and not new_ids:
        return table
    mean = table[: new_ids.start if new_ids else None].mean(0, dtype=torch.float32).to(table.dtype)
    table = torch.cat([table[:rows], mean.expand(max(0, rows - len(table)), -1)])
    table[new_ids.start : new_ids.stop] = mean
    return table
