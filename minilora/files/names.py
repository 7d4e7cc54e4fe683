"""The names that minilora uses in a result's folder."""

SETTINGS = "run.toml"
METRICS = "metrics.jsonl"
PLOT = "loss.svg"
CHECKPOINT = "checkpoint/state.pt"
# These change while a run goes on, so they are listed by name, without a digest of their content.
WORKING_FILES = (SETTINGS, METRICS, PLOT, CHECKPOINT)
EVENTS = "tensorboard/events.out.tfevents.*"  # TensorBoard names its files itself

BEST = "best"
BEST_RECORD = ".minilora-best.json"
CARD = "README.md"
RECORD = "minilora.json"  # beside an adapter; PEFT ignores this and the next
FORMAT = "format.jinja"
TEMPLATE = "chat_template.jinja"  # the whole format, for other programs

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", RECORD, FORMAT)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
MODEL_FILES = ("config.json", "generation_config.json", TEMPLATE, *MODEL_WEIGHTS, *TOKENIZER_FILES)
# transformers would put an adapter that it finds in a model's folder on top of that model.
MODEL_NEEDS = (*MODEL_FILES, "adapter_config.json")
# A reader that finds one of these expects the rest of an adapter, a model or a run to be there.
ENTRY_FILES = ("adapter_config.json", "config.json", "state.pt")

LIST = ".minilora-files.json"
LOCK = ".minilora-lock"
STAGING = ".minilora-staging"  # files that are still being written
NEXT = ".minilora-next"  # a whole run, which replaces the folder's result when it ends
LINKS = ".minilora-links"  # An earlier minilora, if killed as it saved, left links into this.


def weight_names(lora: bool, tokenizer: bool) -> tuple[str, ...]:
    """The names that an adapter needs, with or without a tokenizer, or that a model needs."""
    if not lora:
        return MODEL_NEEDS
    return ADAPTER_FILES + TOKENIZER_FILES if tokenizer else ADAPTER_FILES
