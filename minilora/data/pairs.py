"""A row with a chosen and a rejected answer -> two rows, each with the prompt and one answer."""

import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from minilora.data import dialects
from minilora.data.dialects import SIDES, are_turns, first_of, is_turn, role_of
from minilora.data.row import listed
from minilora.data.templates import Templates
from minilora.data.values import as_text, parse_cell
from minilora.errors import InputError
from minilora.system.disk import Json

PROMPT_COLUMNS = (*dialects.PROMPTS, *dialects.EXTRAS, dialects.HISTORY)
# Scripts from U+2E80 on, such as Chinese, write no spaces, so they can be divided anywhere.
LETTER = r"[^\W\u2e80-\U0010ffff]"
LONGEST_WORD = 100


class Pair(NamedTuple):
    columns: Json  # all but the two sides
    chosen: Any  # a text, or a list of turns
    rejected: Any


def pair_rows(row: Json, templates: Templates) -> list[Json]:
    """The chosen row comes first. Each is then read like any row with a prompt and a response."""
    others = {name: cell for name, cell in row.items() if name not in SIDES}
    pair = Pair(others, turns_or_cell(row["chosen"]), turns_or_cell(row["rejected"]))
    columns, chosen, rejected = with_prompt(pair, templates)

    answer = "response"
    if templates.response:
        # Each side takes the place of the first field, so the format is the one from before DPO.
        answer = templates.response.columns[0]
        if are_turns(chosen) or are_turns(rejected):
            raise no_place_for_turns("--response-template")
    chats = [name for name in dialects.OTHER_CHATS if isinstance(columns.get(name), list)]
    rivals = {answer, *dialects.ANSWERS, *dialects.CHATS, *chats}
    if templates.prompt:
        rivals -= set(templates.prompt.columns)
    columns = set_aside(columns, rivals)
    return [columns | {answer: chosen}, columns | {answer: rejected}]


def turns_or_cell(cell: Any) -> Any:
    """A table holds turns as text, and one turn alone may come without its list."""
    value = parse_cell(cell)
    if is_turn(value):
        return [value]
    return value if are_turns(value) else cell


def set_aside(row: Json, names: Collection[str]) -> Json:
    """Under another name, these columns are not read, and are reported as not used."""
    return {f"{name} (beside the pair)" if name in names else name: row[name] for name in row}


def no_place_for_turns(flag: str) -> InputError:
    return InputError(
        f"the pair holds turns, and {flag} takes only text. Drop it, or if an adapter brings it, "
        "give it an empty text."
    )


def with_prompt(pair: Pair, templates: Templates) -> Pair:
    """The same pair, with its prompt among the columns and no longer in the sides."""
    columns, chosen, rejected = pair
    has_template = bool(templates.prompt and templates.prompt.columns[0] in columns)
    if are_turns(chosen) and are_turns(rejected):
        shared = shared_turns(chosen, rejected)
        if any(role_of(turn) == "user" for turn in shared):
            if templates.prompt and not has_template:
                raise no_place_for_turns("--prompt-template")
            if not has_template:
                columns = with_turns_as_prompt(columns, shared)
            return Pair(columns, chosen[len(shared) :], rejected[len(shared) :])
    if has_template or first_of(dialects.PROMPTS, columns):
        return pair

    # ShareGPT has the turns so far in a column, and some data sets call the prompt `input`.
    for name in (*dialects.CHATS, *dialects.OTHER_CHATS, *dialects.EXTRAS):
        cell = turns_or_cell(columns.get(name))
        if name in columns and (are_turns(cell) or name in dialects.EXTRAS):
            others = {other: columns[other] for other in columns if other != name}
            return Pair(others | {"prompt": cell}, chosen, rejected)
    return with_text_as_prompt(pair)


def with_turns_as_prompt(columns: Json, shared: list[Any]) -> Json:
    """Many data sets give the prompt in a column, and again at the start of each side."""
    given = turns_or_cell(columns.get(first_of(dialects.PROMPTS, columns) or ""))
    if are_turns(given) and given[-1] not in shared:
        shared = given + shared
    return set_aside(columns, PROMPT_COLUMNS) | {"prompt": shared}


def with_text_as_prompt(pair: Pair) -> Pair:
    if not are_turns(pair.chosen) and not are_turns(pair.rejected):
        chosen = as_text(pair.chosen)
        rejected = as_text(pair.rejected)
        start = shared_text(chosen, rejected)
        if start.strip():
            answers = (chosen[len(start) :], rejected[len(start) :])
            return Pair(pair.columns | {"prompt": start}, *answers)
        if chosen == rejected or not chosen.strip() or not rejected.strip():
            # Any prompt will do, since this pair is going to be skipped and counted.
            return Pair(pair.columns | {"prompt": chosen or rejected}, chosen, rejected)
    raise InputError(
        f"the pair has no prompt: none of {listed([*pair.columns, *SIDES])} is one, and the two "
        "sides do not start alike. Call a column 'prompt', or name it in --prompt-template."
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
    start = chosen[:end]
    goes_on = any(re.match(LETTER, side[end : end + 1]) for side in (chosen, rejected))
    half_word = re.search(rf"{LETTER}+\Z", start[-LONGEST_WORD:])
    if goes_on and half_word:
        start = start.removesuffix(half_word[0])
    return start.removesuffix(" ")  # A space goes with the word after it, as it does in a token.
