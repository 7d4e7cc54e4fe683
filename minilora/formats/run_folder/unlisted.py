"""Recognises minilora's files in a folder without a list, such as one of format version 1.

A name alone proves nothing, so each file needs a mark inside it or beside it. A merged model has
no such mark, and counts as the user's own.
"""

import re
import zlib
from pathlib import Path

from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.system.disk import read_text

# A checkpoint has no mark, since a damaged one must still count as ours to be replaced.
WORKING_MARKS = {
    names.SETTINGS: re.compile(r"^[ \t]*format_version\s*=", re.MULTILINE),
    names.METRICS: re.compile(r'\A(\{"step": \d+, "(eval_)?loss": |\Z)'),
    names.PLOT: re.compile(r'\A<svg .* font-family="sans-serif" font-size="13">\n'),
}
WRITTEN_RECORD = re.compile(r'"format_version":.*"base_vocab":', re.DOTALL)
WRITTEN_TOKENIZER = re.compile(
    r'\{(\s+"\w+_token": .*)*\s+"tokenizer_class": "PreTrainedTokenizerFast",'
    r'\s+"clean_up_tokenization_spaces": false'
    r'(,\s+"model_input_names": [^\]]*\])?(,\s+"chat_template": .*)?\s+\}\s*\Z'
)
# The whole card must match, because one that the user has added to is theirs.
WRITTEN_CARD = re.compile(
    r"\A---\npipeline_tag: text-generation\nlibrary_name: \w+\n(base_model: .*\n)?---\n\n"
    r"# A (LoRA adapter for|fine-tune of) .*\n\n"
    r"Trained with minilora\. Try it with `minilora generate --\w+ FOLDER`\.\n\n"
    r"\| \| \|\n\|---\|---\|\n(\| .* \|\n)+\Z"
)
PREDICTIONS = re.compile(r'\A\{"prompt": "(?:[^"\\]|\\.)*+", "reference": .*, "loss": ')
NO_EVALUATION = re.compile(r'\A\{"step": 1, "loss": ')
NO_LORA = re.compile(r'^targets = \["none"\]', re.MULTILINE)
TENSORBOARD = re.compile(r'^report_to = "tensorboard"', re.MULTILINE)


def holds(file: Path, mark: re.Pattern[str]) -> bool:
    try:
        if file.name == names.SETTINGS:  # people edit this one, so read it as the commands do
            return bool(mark.search(read_text(file, guess=True)))
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            return bool(mark.search(stream.read(2**20)))
    except (OSError, InputError):
        return False


def is_marked(folder: Path, name: str) -> bool:
    """Whether a working file looks as a run writes it. Edits to it leave it so."""
    if name in WORKING_MARKS:
        return holds(folder / name, WORKING_MARKS[name])
    return (folder / name).is_file()


def is_run(folder: Path) -> bool:
    """A run.toml on its own may be a copy that the user keeps as a recipe."""
    has_checkpoint = is_marked(folder, names.CHECKPOINT)
    if is_marked(folder, names.SETTINGS):
        return has_checkpoint or is_marked(folder, names.METRICS)
    return has_checkpoint and holds(folder / names.RECORD, WRITTEN_RECORD)


def weight_files(folder: Path, whole_model: bool) -> list[Path]:
    """The adapter in `folder`, or the model if its run trained without LoRA."""
    own_tokenizer = holds(folder / "tokenizer_config.json", WRITTEN_TOKENIZER)
    if holds(folder / names.RECORD, WRITTEN_RECORD):
        found = [folder / name for name in names.ADAPTER_FILES]
        template = folder / names.TEMPLATE
        crc = zlib.crc32(template.read_bytes()) if template.is_file() else None
        if holds(folder / names.RECORD, re.compile(f'"template_crc": {crc},')):
            found.append(template)
        # With a model in the folder too, the tokenizer may be that of a merge copied in there.
        if own_tokenizer and not any((folder / name).exists() for name in names.MODEL_WEIGHTS):
            found += [folder / name for name in names.TOKENIZER_FILES]
    elif whole_model and own_tokenizer:
        found = [folder / name for name in names.MODEL_FILES]
        found += folder.glob("model-?????-of-?????.safetensors")
    else:
        return []
    if holds(folder / names.CARD, WRITTEN_CARD):
        found.append(folder / names.CARD)
    return found


def recognise(folder: Path) -> list[str]:
    """The paths of minilora's files, relative to `folder`."""
    settings = folder / names.SETTINGS
    if is_run(folder):
        whole_model = holds(settings, NO_LORA)
        found = [folder / name for name in names.WORKING_FILES if is_marked(folder, name)]
        found += [folder / names.BEST_RECORD, *weight_files(folder, whole_model)]
        if not holds(folder / names.METRICS, NO_EVALUATION):  # Such a run never wrote a best/.
            found += weight_files(folder / names.BEST, whole_model)
        if holds(settings, TENSORBOARD):
            found += folder.glob(names.EVENTS)
    else:
        found = weight_files(folder, whole_model=False)
    return [file.relative_to(folder).as_posix() for file in found if file.is_file()]
