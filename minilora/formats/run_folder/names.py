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
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    TEMPLATE,
    *MODEL_WEIGHTS,
    *TOKENIZER_FILES,
)
# A reader that finds one of these expects the rest of an adapter or a model to be there.
ENTRY_FILES = ("adapter_config.json", "config.json")

LIST = ".minilora-files.json"
LOCK = ".minilora-lock"
STAGING = ".minilora-staging"  # files that are still being written
NEXT = ".minilora-next"  # a whole run, which replaces the folder's result when it ends
LINKS = ".minilora-links"  # exists only while a result is switched
