"""Which adapters a server cannot put on its base model, so that they must be merged first."""

from collections.abc import Collection
from pathlib import Path

from minilora.core.adapt import lora_layers
from minilora.core.lora import LoRALinear
from minilora.formats.peft.config import TOKEN_ROWS, variant_settings
from minilora.formats.peft.save import needs_its_class, other_weights
from minilora.models.decoder import Decoder


def why_to_merge(model: Decoder, replaced: Collection[str]) -> str | None:
    """What to tell the user, or None if the servers take this model's adapter as it is."""
    layers = lora_layers(model)
    if not layers:
        return None  # A run with no LoRA saves a whole model.
    servers = "llama.cpp, Ollama and vLLM"
    causes = beyond_plain_lora(model, list(layers.values()), replaced)
    if not causes:
        servers = "llama.cpp and Ollama"
        causes = beyond_gguf(model, layers)
    if not causes:
        return None
    return f"{servers} cannot use this as an adapter: it has {' and '.join(causes)}."


def beyond_plain_lora(
    model: Decoder, layers: list[LoRALinear], replaced: Collection[str]
) -> list[str]:
    """A server reads an A and a B for each linear, and has no place for any other tensor."""
    causes = []
    tensors, settings = other_weights(model, replaced)
    if settings["trainable_token_indices"]:
        causes.append("trained token rows")
    # These were unfrozen, or are the tables that PEFT stores after it has resized a vocabulary.
    if any(not name.endswith((TOKEN_ROWS, ".base_layer.weight")) for name in tensors):
        causes.append("whole modules")

    variants = variant_settings(layers[0].peft_settings)
    if needs_its_class(layers):
        causes.append(f"custom layers ({type(layers[0]).__name__}), which merge only if linear")
    elif "use_dora" in variants:
        causes.append("DoRA layers")
    elif variants:
        causes.append(f"a variant of LoRA ({', '.join(variants)})")
    return causes


def beyond_gguf(model: Decoder, layers: dict[str, LoRALinear]) -> list[str]:
    """What is plain LoRA, but has no place in a GGUF file."""
    causes = []
    # The file holds one alpha, so the other layers would silently get a wrong scale.
    if len({layer.alpha for layer in layers.values()}) > 1:
        causes.append("more than one alpha")
    # A tied model's file has no head for the update to be added to.
    if model.tied and "lm_head" in layers:
        causes.append("LoRA on a tied lm_head")
    return causes


def merged_beside(folder: Path) -> Path:
    """A name to suggest for the merged model. It is not inside the adapter's own folder."""
    if folder.name in ("", ".."):
        folder = folder.resolve()
    return Path(f"{folder}-merged")
