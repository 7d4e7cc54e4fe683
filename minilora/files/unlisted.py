"""Recognises minilora's files in a folder without a list, such as one of format version 1.

A name alone proves nothing, so each file needs a mark inside it or beside it. A merged model has
no such mark, and counts as the user's own.
"""

import glob
import re
import zlib
from pathlib import Path

from minilora.errors import InputError
from minilora.files import names
from minilora.system.disk import read_text

# A checkpoint has no mark, since a damaged one must still count as ours to be replaced.
WORKING_MARKS = {
    names.SETTINGS: r"(?m)^[ \t]*format_version\s*=",
    names.METRICS: r'\A(\{"step": \d+, "(eval_)?loss": |\Z)',
    names.PLOT: r'\A<svg .* font-family="sans-serif" font-size="13">\n',
}
WRITTEN_RECORD = r'(?s)"format_version":.*"base_vocab":'
WRITTEN_TOKENIZER = (
    r'\{(\s+"\w+_token": .*)*\s+"tokenizer_class": "PreTrainedTokenizerFast",'
    r'\s+"clean_up_tokenization_spaces": false'
    r'(,\s+"model_input_names": [^\]]*\])?(,\s+"chat_template": .*)?\s+\}\s*\Z'
)
# The whole card must match, because one that the user has added to is theirs.
WRITTEN_CARD = (
    r"\A---\npipeline_tag: text-generation\nlibrary_name: \w+\n(base_model: .*\n)?---\n\n"
    r"# A (LoRA adapter for|fine-tune of) .*\n\n"
    r"Trained with minilora\. Try it with `minilora generate --\w+ FOLDER`\."
    r"( With PEFT, call `PeftModel[^`]*`\.)?\n\n"
    r"\| \| \|\n\|---\|---\|\n(\| .* \|\n)+\Z"
)
PREDICTIONS = r'\A\{"prompt": "(?:[^"\\]|\\.)*+", "reference": .*, "loss": '
NO_EVALUATION = r'\A\{"step": 1, "loss": '
NO_LORA = r'(?m)^targets = \["none"\]'


def has_mark(file: Path, mark: str) -> bool:
    """Whether the file is there, and the pattern `mark` is found near its start."""
    try:
        if file.name == names.SETTINGS:  # people edit this one, so read it as the commands do
            text = read_text(file, guess=True)
        else:
            with open(file, encoding="utf-8-sig", errors="replace") as stream:
                text = stream.read(2**20)
    except (OSError, InputError):
        return False
    return bool(re.search(mark, text))


def is_marked(folder: Path, name: str) -> bool:
    """Whether a working file looks as a run writes it. Edits to it leave it so."""
    return has_mark(folder / name, WORKING_MARKS.get(name, ""))


def is_run(folder: Path) -> bool:
    """A run.toml on its own may be a copy that the user keeps as a recipe."""
    has_checkpoint = is_marked(folder, names.CHECKPOINT)
    if is_marked(folder, names.SETTINGS):
        return has_checkpoint or is_marked(folder, names.METRICS)
    return has_checkpoint and has_mark(folder / names.RECORD, WRITTEN_RECORD)


def result_files(folder: Path, whole_model: bool) -> list[str]:
    """The names of the adapter in `folder`, or of the model if its run trained without LoRA."""
    own_tokenizer = has_mark(folder / "tokenizer_config.json", WRITTEN_TOKENIZER)
    record = folder / names.RECORD
    found: list[str] = [names.CARD] if has_mark(folder / names.CARD, WRITTEN_CARD) else []
    if has_mark(record, WRITTEN_RECORD):
        template = folder / names.TEMPLATE
        crc = template.is_file() and zlib.crc32(template.read_bytes())
        if has_mark(record, f'"template_crc": {crc},'):
            found.append(names.TEMPLATE)
        # With a model in the folder too, the tokenizer may be that of a merge copied in there.
        if own_tokenizer and not any(folder.glob("model.safetensors*")):
            found += names.TOKENIZER_FILES
        return [*found, *names.ADAPTER_FILES]
    if whole_model and own_tokenizer:
        shards = glob.glob("model-?????-of-?????.safetensors", root_dir=folder)
        return [*found, *names.MODEL_FILES, *shards]
    return []


def recognise(folder: Path) -> list[str]:
    """The names that are minilora's in `folder`, if files have them."""
    if not is_run(folder):
        return result_files(folder, whole_model=False)
    whole_model = has_mark(folder / names.SETTINGS, NO_LORA)
    found = [name for name in names.WORKING_FILES if is_marked(folder, name)]
    found += [names.BEST_RECORD, *result_files(folder, whole_model)]
    if not has_mark(folder / names.METRICS, NO_EVALUATION):  # Such a run never wrote a best/.
        found += [f"best/{name}" for name in result_files(folder / names.BEST, whole_model)]
    return found
