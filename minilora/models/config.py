"""A family's typed settings, filled from a config.json."""

from typing import Any, TypeVar, get_args, get_type_hints

ModelConfig = dict[str, Any]
T = TypeVar("T")

# Each is several times the largest in use. A model is built before its weights are seen, so a
# mistyped size would otherwise cost minutes, or all the memory.
LARGEST = {
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**12,
    "head_dim": 2**13,
    "linear_conv_kernel_dim": 2**5,
    "max_position_embeddings": 2**31,
    "sliding_window": 2**31,
}


def read_settings(settings_class: type[T], config: ModelConfig) -> T:
    """Each field of the dataclass takes the key of its name. One with no default must have one."""
    values = {}
    for name, hint in get_type_hints(settings_class).items():
        if name in config or not hasattr(settings_class, name):
            values[name] = checked(name, config[name], hint)
    return settings_class(**values)


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type that `hint` names. A ValueError says that no model can have it."""
    kind, *or_none = get_args(hint) or (hint,)
    if or_none and not value:
        return None
    is_number = type(value) in (int, float)
    largest = LARGEST.get(name, 2**22)
    is_right, wanted = {
        int: (
            is_number and 1 <= value <= largest and value % 1 == 0,
            f"a whole number from 1 to {largest:,}",
        ),
        float: (is_number and 0 <= value <= 1e15, "a number from 0 to 1e15, with no quotes"),
        bool: (value in (True, False, None), "true or false"),
        str: (isinstance(value, str), "a text"),
    }[kind]
    if not is_right:
        raise ValueError(f"{name} is {repr(value)[:80]}, but must be {wanted}")
    return kind(value)
