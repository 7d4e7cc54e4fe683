"""What to say of rows whose shape is unknown. Flags are suggested only when they are safe.

A user pastes the advice and trusts the result, so a wrong guess is worse than none.
"""

import re
import shlex
from collections.abc import Callable
from typing import Any

from minilora.data import dialects
from minilora.data.row import Row, listed
from minilora.data.templates import Templates
from minilora.errors import InputError, did_you_mean

# fmt: off
# A column is known by any word in its name, so `target_text` is an answer.
ASKING = {
    *dialects.PROMPTS, *dialects.EXTRAS, "inputs", "query", "source", "src", "problem", "task",
    "text", "sentence", "article", "document",
}
LABELS = {"label", "labels", "category", "class", "intent", "sentiment", "target", "summary"}
ANSWERING = {
    *dialects.ANSWERS, *LABELS, "outputs", "targets", "tgt", "reply", "solution", "chosen", "ref",
    "reference", "translation",
}
UNWANTED = {"rejected", "wrong", "incorrect", "bad", "negative", "distractor"}
BOOKKEEPING = {"id", "idx", "index", "uuid", "unnamed", "url", "date", "timestamp", "score"}
# fmt: on
TOKEN_COLUMNS = {"input_ids", "token_ids", "attention_mask"}
FIT_FOR_A_TEMPLATE = re.compile(r'[^{}\[\]:!"\\]{1,80}')
MOST_FIELDS = 100

KeepsFormat = Callable[[], list[str]]  # the flags that keep the model's chat template in use


def unknown_shape(row: Row, templates: Templates, keeps_format: KeepsFormat) -> InputError:
    found = listed(row.columns)
    wanted = [name for template in templates if template for name in template.columns]
    missing = [name for name in wanted if name not in row.columns]
    if missing:
        guess = did_you_mean(missing[0], [f"{{{name}}}" for name in row.columns])
        return row.error(
            f"the template needs the column {missing[0]!r}, and the columns are {found}. {guess}"
            "Fix the template. To drop one that an adapter brings, give its flag an empty text."
        )
    if TOKEN_COLUMNS & row.columns.keys():
        return row.error(
            f"the columns {found} hold token ids, and pre-tokenised rows are not read: nothing "
            "shows which tokenizer made them. Give the text that they were made from."
        )
    flags = None if any(templates) else suggested_flags(row, keeps_format)
    if all(side in row.columns for side in dialects.SIDES):
        remedy = "To train on that preference, add --objective dpo."
        if flags:
            remedy += f" To train on the chosen answers alone, add:\n  {flags}"
        return row.error(f"the columns {found} hold a pair of answers. {remedy}")
    if flags is None:
        return row.error(
            f"the columns {found} are no known shape, and no guess at the prompt and the answer "
            "is safe. Rename them, or name them in templates as docs/data.md shows."
        )
    return row.error(f"the columns {found} are no known shape. To read them, add:\n  {flags}")


def unused_label(row: Row, keeps_format: KeepsFormat) -> str | None:
    """A warning for rows of plain text that look like a task: a text, and its class."""
    labels = [name for name in row.columns if name != "text" and words(name) & ANSWERING]
    if not labels:
        return None
    warning = f"Warning: the text is trained whole, and {listed(labels)} not at all."
    pair = row._replace(columns={name: row.columns[name] for name in ("text", *labels)})
    flags = suggested_flags(pair, keeps_format)
    if flags is None:
        return f"{warning} To train one as the answer, name it in templates: see docs/data.md."
    return f"{warning} To train it as the answer, add:\n  {flags}"


def suggested_flags(row: Row, keeps_format: KeepsFormat) -> str | None:
    fields: dict[str, Any] = {}
    for name, cell in row.columns.items():
        if not words(name) & (BOOKKEEPING | UNWANTED):
            fields |= leaves(name, name, cell)
    if len(row.columns) == 1 and len(fields) == 1:
        ((field, cell),) = fields.items()
        is_text = isinstance(cell, str)
        return shlex.join(["--text-template", f"{{{field}}}"]) if is_text else None

    answers = [field for field in fields if words(field) & ANSWERING]
    prompts = [field for field in fields if words(field) & ASKING and field not in answers]
    others = [field for field in fields if field not in prompts + answers]
    if len(fields) == 2 and others and len(answers) < 2 and len(prompts) < 2:
        # Of two columns, the first asks and the second answers, unless a name says otherwise.
        if not all(isinstance(fields[field], str) for field in others):
            return None
        prompts = prompts or [others.pop(0)]
        answers = answers or [others.pop(0)]
    if len(answers) != 1 or not prompts or any(fields[name] is ... for name in prompts + answers):
        return None
    if any(" " in str(fields[name]).strip() for name in others):
        return None  # It is more than a word, so the answer may depend on it.

    format_flags = keeps_format()
    prompt = "\\n".join(f"{{{field}}}" for field in prompts) + ("" if format_flags else "\\n")
    answer = f"{{{answers[0]}}}"
    return shlex.join(["--prompt-template", prompt, "--response-template", answer, *format_flags])


def words(name: str) -> set[str]:
    """The words of a field's last key, so `output` for `instances[0][output]`."""
    last = re.findall(r"[^\[\]]+", re.sub(r"\[\d+\]", "", name))[-1:]
    return set(re.findall(r"[a-z]+", "".join(last).lower()))


def leaves(field: str, key: str, value: Any) -> dict[str, Any]:
    """Each plain value inside `value`, by its field. It is ... where no field can stand for it."""
    if not FIT_FOR_A_TEMPLATE.fullmatch(key) or not key.isprintable():
        return {field: ...}
    if isinstance(value, list) and len(value) == 1 and not dialects.are_turns(value):
        return leaves(f"{field}[0]", key, value[0])
    if isinstance(value, dict) and 0 < len(value) < MOST_FIELDS and not dialects.is_turn(value):
        found: dict[str, Any] = {}
        for inner, item in value.items():
            found |= leaves(f"{field}[{inner}]", str(inner), item)
        return found
    return {field: ... if isinstance(value, list | dict) else value}
