"""A row with a chosen and a rejected answer -> two rows, each with the prompt and one answer."""

import os
import re
from typing import Any

from minilora.data import dialects
from minilora.data.dialects import SIDES, are_turns, first_of, is_turn, role_of
from minilora.data.row import listed
from minilora.data.templates import Templates
from minilora.data.values import as_text, parse_cell
from minilora.errors import InputError
from minilora.system.disk import Json

CHATS = dialects.CHATS + dialects.OTHER_CHATS
PROMPT_COLUMNS = (*dialects.PROMPTS, *dialects.EXTRAS, dialects.HISTORY)
# Scripts from U+2E80 on, such as Chinese, write no spaces, so they can be divided anywhere.
LETTER = r"[^\W\u2e80-\U0010ffff]"
LONGEST_WORD = 100


def pair_rows(row: Json, templates: Templates) -> list[Json]:
    """The chosen row comes first. Each is then read like any row with a prompt and a response."""
    chosen, rejected = (turns_or_cell(row[side]) for side in SIDES)
    rest = {name: cell for name, cell in row.items() if name not in SIDES}
    rest, chosen, rejected = with_prompt(rest, chosen, rejected, templates)

    # Each side takes the place of a response template's first field, as in the rows before DPO.
    answer = templates.response.columns[0] if templates.response else "response"
    if templates.response and (are_turns(chosen) or are_turns(rejected)):
        raise InputError("the answers are turns, which no template takes. Give it an empty text.")
    chats = [name for name in CHATS if name in dialects.CHATS or isinstance(rest.get(name), list)]
    in_template = templates.prompt.columns if templates.prompt else []
    rivals = [name for name in (answer, *dialects.ANSWERS, *chats) if name not in in_template]
    rest = set_aside(rest, rivals)
    return [rest | {answer: chosen}, rest | {answer: rejected}]


def turns_or_cell(cell: Any) -> Any:
    """A table holds turns as text, and one turn alone may come without its list."""
    value = parse_cell(cell)
    if is_turn(value):
        return [value]
    return value if are_turns(value) else cell


def set_aside(row: Json, names: list[str] | tuple[str, ...]) -> Json:
    """Under another name, these columns are not read, and are reported as not used."""
    return {f"{name} (beside the pair)" if name in names else name: row[name] for name in row}


def with_prompt(rest: Json, chosen: Any, rejected: Any, templates: Templates) -> tuple[Json, ...]:
    """The other columns with the prompt among them, and the two answers without it."""
    has_template = bool(templates.prompt and templates.prompt.columns[0] in rest)
    name = first_of(dialects.PROMPTS, rest)
    if are_turns(chosen) and are_turns(rejected):
        shared = shared_turns(chosen, rejected)
        if any(role_of(turn) == "user" for turn in shared):
            answers = (chosen[len(shared) :], rejected[len(shared) :])
            if has_template:
                return rest, *answers
            if templates.prompt:
                raise InputError("the prompt is turns, which no template takes. Give it as ''.")
            # Many data sets give the prompt in a column, and again at the start of each side.
            given = turns_or_cell(rest.get(name or ""))
            if are_turns(given) and given[-1] not in shared:
                shared = given + shared
            return set_aside(rest, PROMPT_COLUMNS) | {"prompt": shared}, *answers
    if has_template or name:
        return rest, chosen, rejected

    # ShareGPT has the turns so far in a column, and some data sets call the prompt `input`.
    for name in (*CHATS, *dialects.EXTRAS):
        cell = turns_or_cell(rest.get(name))
        if name in rest and (are_turns(cell) or name in dialects.EXTRAS):
            others = {other: rest[other] for other in rest if other != name}
            return others | {"prompt": cell}, chosen, rejected
    if not are_turns(chosen) and not are_turns(rejected):
        chosen, rejected = as_text(chosen), as_text(rejected)
        start = shared_text(chosen, rejected)
        if start.strip():
            return rest | {"prompt": start}, chosen[len(start) :], rejected[len(start) :]
        if chosen == rejected or not chosen.strip() or not rejected.strip():
            return rest | {"prompt": chosen or rejected}, chosen, rejected  # It will be skipped.
    raise InputError(
        f"the pair has no prompt: none of {listed([*rest, *SIDES])} is one, and the two sides do "
        "not start alike. Call a column 'prompt', or name it in --prompt-template."
    )


def shared_turns(chosen: list[Any], rejected: list[Any]) -> list[Any]:
    """The turns that both start with. Each side keeps at least its last."""
    shared = []
    for ours, theirs in zip(chosen[:-1], rejected[:-1], strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    return shared


def shared_text(chosen: str, rejected: str) -> str:
    """What both start with. It never ends inside a word, and each side keeps some text."""
    end = len(os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]]))
    goes_on = any(re.match(LETTER, side[end:][:1]) for side in (chosen, rejected))
    if goes_on:
        # The space goes with the word after it, as it does in a token.
        last_word = re.search(rf" ?{LETTER}*\Z", chosen[max(0, end - LONGEST_WORD) : end])
        end -= len(last_word[0]) if last_word else 0
    return chosen[:end]
