"""Rows that cannot be read as they are, and their flags, which are given only when they are safe.

A user pastes the advice and trusts the result, so a wrong guess is worse than none.
"""

import re
import shlex
from collections.abc import Callable
from typing import Any

from minilora.data import dialects
from minilora.data.conversation import Conversation
from minilora.data.dialects import Shape, first_of
from minilora.data.row import Row, listed
from minilora.data.templates import Templates
from minilora.data.values import as_text
from minilora.errors import InputError, did_you_mean

# fmt: off
# A column is known by any word in its name, so `target_text` is an answer.
ASKING = {
    *dialects.PROMPTS, *dialects.EXTRAS, "inputs", "query", "source", "src", "problem", "task",
    "text", "sentence", "article", "document",
}
ANSWERING = {
    *dialects.ANSWERS, *dialects.LABELS, "labels", "target", "summary", "outputs", "targets", "tgt",
    "reply", "solution", "chosen", "ref", "reference", "translation",
}
UNWANTED = {"rejected", "wrong", "incorrect", "bad", "negative", "distractor"}
BOOKKEEPING = {"id", "idx", "index", "uuid", "unnamed", "url", "date", "timestamp", "score"}
# fmt: on
# An unused column is known by the last word of its name. These only say where a row comes from.
ABOUT_THE_ROW = re.compile(
    r"""(.*[^a-z])?
    ( (q|u|uu|gu|p)?id | idx | index | key | hash | sha | no | num | number | row | line | unnamed
    | source | origin | dataset | corpus | dump | url | link | file | filename | path | page
    | title | author | annotator | model | generator | licen[cs]e | version | meta | metadata
    | date | time | timestamp | year | at | created | updated | score | count | length
    | split | subset | set | partition | fold
    )s?[^a-z]* | [^a-z]* | lang | language | __index_level_0__ | parallel_tool_calls | tool_choice
    """,
    re.VERBOSE,
)
# These hold a further answer or a class. Beside a plain text, that may be the very thing to learn.
ABOUT_THE_ANSWER = re.compile(
    rf"""(.*[^a-z])?
    ( {"|".join(ANSWERING | UNWANTED)} | preferred | expected | gold | pair
    | topic | subject | domain | tag | type | kind | level | difficulty | rating | quality
    | note | comment | remark
    )s?([^a-z]+[a-z]?)? | (response|output|completion|chosen|rejected)[^a-z].*
    """,
    re.VERBOSE,
)
CHOICES = re.compile(r".*(option|choice|ending|candidate).*|(op|ans|answer)?[^a-z]?[a-e]")
NUMBER_OR_CODE = re.compile(r"(?=.*\d)[\w.:+-]{1,64}", re.ASCII)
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
    if dialects.sides_of(row.columns):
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


def could_matter(name: str, row: Row, found: Conversation | str) -> bool:
    """Could this unused cell change what should be learnt from `found`, which its row gave?"""
    text = as_text(row.columns[name]).strip()
    if text in ("", "[]", "{}") or ABOUT_THE_ROW.fullmatch(name):
        return False
    if isinstance(found, str) or CHOICES.fullmatch(name):
        return True
    if ABOUT_THE_ANSWER.fullmatch(name) or NUMBER_OR_CODE.fullmatch(text):
        return False
    if name == "text" and first_of(("input", *dialects.CHATS), row.columns):
        return False  # It is the whole row written out, as in Alpaca's own files.
    # Many data sets give the prompt again, or the whole row as one text.
    is_in_prompt = any(text in turn.text for turn in found.turns if turn.role != "assistant")
    return not is_in_prompt and not all(turn.text.strip() in text for turn in found.turns)


def would_be_lost(
    names: list[str], row: Row, shape: Shape, keeps_format: KeepsFormat
) -> InputError:
    remedy = ""
    if shape.text:
        flags = suggested_flags(row, keeps_format)
        remedy = f"To train a prompt and its answer, add:\n  {flags}\n" if flags else ""
    elif not shape.chat and not shape.has_turns and all(map(FIT_FOR_A_TEMPLATE.fullmatch, names)):
        asking = [shape.prompt, *filter(row.columns.get, dialects.EXTRAS), *names]
        flags = template_flags(asking, str(shape.answer), keeps_format)
        remedy = f"To put it in the prompt, add:\n  {flags}\n"
    return InputError(
        f"what is in {listed(names)} would not be used, and it could change what should be learnt. "
        f"{remedy}To leave it out, add:\n  {shlex.join(['--ignore-columns', *names])}"
    )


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
    return template_flags(prompts, answers[0], keeps_format)


def template_flags(prompts: list, answer: str, keeps_format: KeepsFormat) -> str:
    format_flags = keeps_format()
    prompt = "\\n".join(f"{{{field}}}" for field in prompts) + ("" if format_flags else "\\n")
    if answer not in dialects.ANSWERS:  # One that is detected keeps its reasoning, too.
        format_flags = ["--response-template", f"{{{answer}}}", *format_flags]
    return shlex.join(["--prompt-template", prompt, *format_flags])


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
