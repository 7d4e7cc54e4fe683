"""What a run will need, counted on a model that has no weights yet."""

from minilora.config import Config
from minilora.data.batches import inputs, share_prefixes
from minilora.data.examples import Example
from minilora.device import GIB, Device
from minilora.distributed import World
from minilora.lora import linears, lora_layers
from minilora.loss import chunk_size
from minilora.models.decoder import Decoder, bare
from minilora.models.trainable import trainable
from minilora.optim import OPTIMIZERS
from minilora.precision import DTYPES
from minilora.quant import BITS

# Code and buffers that the first step brings in. On a GPU the context is there already.
LIBRARIES = {"cpu": 0.15 * GIB, "cuda": 0.6 * GIB, "mps": 0.6 * GIB}


def fixed_bytes(model: Decoder, config: Config, device: Device, world: World) -> dict[str, float]:
    """What does not depend on how a step is split."""
    compute, master = DTYPES[config.dtype].itemsize, DTYPES[config.master_dtype].itemsize
    matrices = [bare(model.get_submodule(path)).weight for path in linears(model)]
    packed = {id(weight) for weight in matrices if config.quant != "none"}
    weights = trained = 0.0
    for name, param in model.named_parameters():
        width = BITS[str(config.quant)] / 8 if id(param) in packed else compute
        ranks = world.size if world.sharded and name.startswith(model.LAYERS) else 1
        if param.requires_grad:
            trained += param.numel()
        else:
            weights += param.numel() * width / ranks
    scratch = 0.0
    if packed:  # one linear, dequantised
        scratch += 2 * compute * max(weight.numel() for weight in matrices)
    if world.sharded:  # one whole layer, as gathered and as unpacked
        scratch += 2 * weights * world.size / len(model.layers)
    casts = 0 if compute == master else compute
    exchanged = 4 if world.size > 1 else 0  # gradients are summed in one fp32 buffer
    return {
        "weights": weights,
        "adapters": trained * (2 * master + casts + exchanged),  # with their gradients
        "optimiser": trained * (OPTIMIZERS[config.optimizer][1] or 2 * master),
        "overhead": device.used + LIBRARIES[device.kind] + scratch,
    }


def kept_by_a_layer(model: Decoder) -> int:
    """How many numbers a layer keeps of each token for backward, outside attention."""
    s, layer = model.sizes, model.layers[-1]
    adapters, names = lora_layers(layer).values(), linears(layer)
    gated = any(name.endswith("gate_proj") for name in names)
    width = 2 * s.hidden + s.mlp * (2 if gated else 1)  # in the two norms and the activation
    # A linear that trains keeps its input. Several read one tensor, so there are at most four.
    training = [module for module in map(layer.get_submodule, names) if trainable(module)]
    width += min(sum(m.in_features for m in training), 3 * s.hidden + s.mlp)  # type: ignore[misc]
    # Dropout gives each adapter an input of its own, and a mask.
    return width + sum(m.rank + (2 * m.in_features if m.dropout else 0) for m in adapters)


def pass_bytes(
    model: Decoder, config: Config, device: Device, rows: list[Example], checkpointing: bool
) -> float:
    """What one pass keeps for backward, plus what is in flight."""
    s, pattern, compute = model.sizes, model.pattern, DTYPES[config.dtype].itemsize
    ids, paths = share_prefixes([inputs(row) for row in rows])
    slots, tokens, longest = len(ids), sum(map(len, paths)), max(map(len, paths))
    grouped = pattern.kernel == "flash" and not pattern.masked(longest)
    qkv = (s.heads + 2 * (s.kv_heads if grouped else s.heads)) * s.head_dim
    layer = compute * (slots * kept_by_a_layer(model) + tokens * qkv)  # attention shares nothing
    if pattern.kernel == "math":
        layer += 4 * s.heads * tokens * longest
    masks = 0
    if pattern.masked(longest):
        keys = min(longest // 2, pattern.window or longest) + 512
        masks = compute * max(1, len(pattern.slopes)) * longest * keys
    targets = min(sum(sum(row.trained) for row in rows), chunk_size(model.vocab, device.kind))
    logits = targets * model.vocab * (8 + compute)
    kept = compute * slots * s.hidden if checkpointing else layer
    return len(model.layers) * kept + (2 if checkpointing else 1) * layer + masks + logits
