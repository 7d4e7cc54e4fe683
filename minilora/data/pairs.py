"""A row with a chosen and a rejected answer -> two rows, each with the prompt and one answer."""

import re
from typing import Any

from minilora.chat.conversation import as_text
from minilora.core.batch import Example
from minilora.data import dialects
from minilora.data.dialects import (
    ALL_CHATS,
    are_turns,
    fields_of,
    first_of,
    is_turn,
    role_of,
    sides_of,
)
from minilora.data.rows import Templates, listed, parse_cell
from minilora.data.turns import read_turns
from minilora.errors import InputError
from minilora.system.disk import Json

# Anthropic's HH-RLHF, and the data sets made from it, write a chat as one text.
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def pair_rows(row: Json, templates: Templates) -> list[Json]:
    """The chosen row comes first. Each is then read like any row with a prompt and a response."""
    columns = dict(row)
    names = sides_of(row) or ["chosen", "rejected"]
    sides = [pop_turns(columns, name) for name in names]
    has_template = templates.prompt and templates.prompt.columns[0] in columns

    shared = pop_shared_turns(*sides)
    if not all(map(is_an_answer, sides)):
        raise InputError(
            f"{listed(names)} must each hold one answer, as a text or as turns that start with "
            "the assistant's. If they hold the prompt too, make it the same in both. Store any "
            "other list as a string."
        )
    if not has_template:
        put_prompt(columns, shared)
    for template, cells in (
        (templates.prompt, [columns.get("prompt")]),
        (templates.response, sides),
    ):
        if template and any(map(are_turns, cells)):
            raise InputError(
                "the pair holds turns, and a --prompt-template or --response-template takes only "
                "text. Drop it, or if an adapter brings it, give it an empty text."
            )

    # Each side takes the place of a template's first field, so the format is as before DPO.
    answer = templates.response.columns[0] if templates.response else "response"
    chats = [name for name in dialects.OTHER_CHATS if isinstance(columns.get(name), list)]
    rivals = {answer, *dialects.ANSWERS, *dialects.CHATS, *chats}
    if templates.prompt:
        rivals -= set(templates.prompt.columns)
    # Under another name, these columns are not read, and are reported as not used.
    columns = {
        f"{name} (beside the pair)" if name in rivals else name: columns[name] for name in columns
    }
    return [columns | {answer: side} for side in sides]


def pop_turns(columns: Json, name: str) -> Any:
    """Takes a cell out of `columns`, as a list of turns if it holds any in some form."""
    cell = columns.pop(name)
    value = parse_cell(cell)
    fields = fields_of(value)
    chat = first_of(ALL_CHATS, fields)
    if chat and are_turns(fields[chat]):
        value = fields.pop(chat)
        for key, item in fields.items():  # Such as its tools, which the whole pair shares.
            if columns.setdefault(key, item) != item:
                raise InputError(f"the pair has more than one {key!r}. Make them the same.")
    if isinstance(cell, str) and cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell:
        _, *parts = SPEAKER.split(cell.rstrip().removesuffix("Assistant:"))
        spoken = zip(parts[::2], parts[1::2], strict=True)
        value = [{"role": role, "content": text.strip()} for role, text in spoken]
    if is_turn(value):
        return [value]
    return list(value) if are_turns(value) else cell


def pop_shared_turns(chosen: Any, rejected: Any) -> list[Any]:
    """Takes the turns that both start with out of them. Each side keeps at least its last."""
    shared = []
    while all(are_turns(side) and side[1:] for side in (chosen, rejected)):
        if chosen[0] != rejected[0]:
            break
        shared.append(chosen.pop(0))
        del rejected[0]
    return shared


def is_an_answer(side: Any) -> bool:
    return not isinstance(side, list) or (
        are_turns(side) and role_of(side[0]) in ("assistant", "call")
    )


def put_prompt(columns: Json, shared: list[Any]) -> None:
    """The prompt is never guessed from text that two answers happen to start with."""
    # ShareGPT has the turns so far in a column. Beside whole chats, that only repeats one of them.
    name = first_of(
        (*dialects.PROMPTS, *(() if shared else ALL_CHATS), *dialects.EXTRAS, "text"), columns
    )
    if not name and not shared:
        if all(map(dialects.ABOUT_THE_ROW.fullmatch, columns)):
            raise InputError("the pair has no prompt. Add it, in a column called 'prompt'.")
        return  # Its shape is unknown, and that refusal names the other columns.

    given = pop_turns(columns, name) if name else ""
    is_answered = are_turns(given) and role_of(given[-1]) == "assistant"
    if is_answered and (not shared or shared[-1] in given):  # If not, it is the sides' past.
        raise InputError(
            f"{name!r} ends in an answer, which both sides would then follow. Take that turn out."
        )
    if shared:
        said = "\n".join(turn.text for turn in read_turns(shared, "the pair"))
        for extra in dialects.EXTRAS:
            if as_text(columns.get(extra)).strip() in said:
                columns.pop(extra, None)
        if any(role_of(turn) == "assistant" for turn in shared):
            columns.pop("history", None)  # The sides have the earlier turns themselves.
        given = joined_prompt(given, shared, said, name)
    columns["prompt"] = given


def joined_prompt(given: Any, shared: list[Any], said: str, name: str) -> list[Any]:
    """Many data sets give the prompt in a column, and again at the start of each side."""
    turns = given if are_turns(given) else [{"role": "user", "content": given}]
    if all(turn.text.strip() in said for turn in read_turns(turns, "the prompt")):
        return shared
    if role_of(turns[-1]) == "user" and role_of(shared[0]) != "assistant":
        raise InputError(
            f"{name!r} is not the prompt that the two sides start with. Make them the same, or to "
            f"use the sides' own, add:\n  --ignore-columns {name}"
        )
    return turns + shared


def equal_sides(examples: list[Example]) -> str | None:
    chosen, rejected = examples
    return "its two sides are equal, token for token" if chosen == rejected else None
