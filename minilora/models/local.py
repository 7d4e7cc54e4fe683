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
    layers = listed_as(LOCAL, model, config, layers)
    if not layers:
        return
    window = checked("sliding_window", config["sliding_window"], int)
    model.local_windows |= dict.fromkeys(layers, window)

    rope = {"rope_theta": rope_theta} if rope_theta else {}
    rope |= (config.get("rope_parameters") or {}).get(LOCAL) or {}
    if rope:
        own = frequencies(rope, model.sizes.head_dim, model.sizes.positions)
        model.local_frequencies |= dict.fromkeys(layers, own)


def listed_as(kind: str, model: Decoder, config: ModelConfig, usual: Iterable[int]) -> list[int]:
    """The layers of this kind in the config's layer_types. If it has none, they are the `usual`."""
    kinds = config.get("layer_types")
    if kinds is None:
        return list(usual)
    if len(kinds) != len(model.layers) or set(kinds) - {kind, GLOBAL}:
        raise ValueError(f"layer_types must be {kind} or {GLOBAL}, once for each layer")
    return [index for index, listed in enumerate(kinds) if listed == kind]
