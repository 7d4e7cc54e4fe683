"""Local layers see only a sliding window of tokens. The global layers beside them see all."""

from collections.abc import Iterable

from .config import ModelConfig, checked
from .decoder import Decoder
from .rope import frequencies

LOCAL = "sliding_attention"
GLOBAL = "full_attention"


def make_local(
    model: Decoder, config: ModelConfig, layers: Iterable[int], rope_theta: float | None = None
) -> None:
    """Give these layers the config's sliding_window, and with `rope_theta` a RoPE of their own.

    Newer configs state both themselves, in layer_types and rope_parameters, and then those hold.
    """
    if config.get("layer_types") is not None:
        layers = listed_as_local(config["layer_types"], len(model.layers))
    layers = list(layers)
    if not layers:
        return
    window = checked("sliding_window", config["sliding_window"], int)
    model.local_windows |= dict.fromkeys(layers, window)

    rope = {"rope_theta": rope_theta} if rope_theta else {}
    rope |= (config.get("rope_parameters") or {}).get(LOCAL) or {}
    if rope:
        own = frequencies(rope, model.sizes.head_dim, model.sizes.positions)
        model.local_frequencies |= dict.fromkeys(layers, own)


def listed_as_local(kinds: list[str], count: int) -> list[int]:
    if len(kinds) != count or set(kinds) - {LOCAL, GLOBAL}:
        raise ValueError(f"layer_types must be {LOCAL} or {GLOBAL} for each of the {count} layers")
    return [index for index, kind in enumerate(kinds) if kind == LOCAL]
