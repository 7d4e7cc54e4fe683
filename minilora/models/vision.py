"""A checkpoint that can see holds a whole language model, beside a tower that reads pictures.

Text never passes through the tower, so we read the language model as if it were stored alone.
"""

from collections.abc import Collection, Iterable

from .config import ModelConfig

# Its tensors are under model.language_model, or in older files under language_model.model.
NESTED = "language_model."


def text_half(config: ModelConfig) -> ModelConfig:
    """Any other config stays as it is."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    # Either half may say that the head is tied. If the weights then differ, both are kept.
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    return config | text | tied


def own_name(key: str) -> str:
    return key.replace(NESTED, "")


def is_inside(path: str, modules: Iterable[str]) -> bool:
    """Whether `path` is in one of these modules, whose names may be nested in either way."""
    spellings = f".{NESTED}{path}. .{path.replace('model.', 'model.language_model.')}."
    return any(f".{name}." in spellings for name in modules)


def other_half(keys: Collection[str]) -> list[str]:
    """The tensors that are no part of the language model. `mtp` drafts tokens for a server."""
    is_nested = any(NESTED in key for key in keys)
    outside = [key for key in keys if NESTED not in key and "lm_head." not in key]
    return [key for key in outside if is_nested or key.startswith("mtp.")]
