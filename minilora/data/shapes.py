"""A row of a known shape -> a conversation, or a plain text."""

import re
import shlex
from typing import Any

from minilora.chat.conversation import Conversation, Escape, Remarks, Turn, as_text, map_leaves
from minilora.chat.encode import Skip
from minilora.data import dialects
from minilora.data.dialects import Shape, are_turns, first_of
from minilora.data.files import Split, is_named_for, kind_of
from minilora.data.rows import Row, RowTemplate, listed, naming, parse_cell
from minilora.data.turns import add_content, add_reasoning, is_excluded, read_tools, read_turns
from minilora.errors import InputError

NUMBER_OR_CODE = re.compile(r"(?=.*\d)[\w.:+-]{1,64}", re.ASCII)


def parse_turns(row: Row) -> None:
    """A table can hold turns only as text. In JSON, a string that spells turns is just a text."""
    for name, cell in row.items():
        if not isinstance(cell, str) or not cell.startswith("["):
            continue
        is_chat = name in dialects.ALL_CHATS
        is_table = kind_of(row.file) in (".csv", ".tsv")
        if is_chat or (is_table and name in dialects.PROMPTS + dialects.ANSWERS):
            with naming(row):
                value = parse_cell(cell)
            if is_chat or are_turns(value):
                row[name] = value


def check_marks(row: Row, shape: Shape, split: Split, only_split: bool) -> None:
    """Does the row say that it is not to be used? A column that the shape trains is no mark."""
    marks = {name: cell for name, cell in row.items() if name not in shape.columns}
    if not marks:
        return
    for name in dialects.SPLITS:
        if is_named_for(as_text(marks.get(name)), split.other_words):
            raise Skip(f"of another split than the {split.name} one, by the column {name!r}")
    if shape.text and set(shape.columns).isdisjoint(dialects.ANSWERS):
        marks.pop("label", None)  # Beside a text with no answer, it is that text's class.
    remedy = " If the column means something else, add:\n  --ignore-columns {}"
    if not only_split and is_excluded(marks, remedy):
        raise Skip("marked as not to be trained")


def read_row(row: Row, shape: Shape, escape: Escape, remarks: Remarks) -> Conversation | str:
    """Inside a turn, the spelling of a special token is escaped, so no turn can forge another."""
    if isinstance(shape.text, RowTemplate):
        return shape.text.fill(row, str)
    if shape.text:
        if isinstance(row.get("text"), dict | list):
            raise InputError(
                "'text' holds a JSON object or a list. Store it as a string, or if it is a chat, "
                "under the name 'messages'."
            )
        return as_text(row.get("text"))

    others = {name: row[name] for name in shape.optional if name in row}
    if shape.chat:
        turns = turns_in(row.get(shape.chat), shape.chat, escape)
    else:
        turns = turns_from(row, shape.prompt, "user", escape)
        for turn in turns:
            turn.is_context = True
        for extra in map(as_text, map(others.get, dialects.EXTRAS)):
            if extra.strip():
                turns[-1].text += "\n\n" * bool(turns[-1].text) + escape(extra)
        if "history" in others:
            turns = turns_in(row["history"], "history", escape) + turns

    if shape.chat and shape.answer and turns and turns[-1].role == "assistant":
        remarks.append(f"with the column {shape.answer!r} after a chat's own answer, not used")
    elif shape.answer:
        turns += turns_from(row, shape.answer, "assistant", escape, remarks)
        if others:
            cells = list(map(others.get, dialects.REASONING))
            add_reasoning(turns[-1], map_leaves(cells, str, escape))

    chat = Conversation(turns)
    for name, cell in others.items():
        if name in dialects.TOOLS:
            tools = map_leaves(read_tools(cell, name), str, escape)
            chat.tools = (chat.tools or []) + tools or None
        if name in dialects.SYSTEMS:
            system = escape(system_text(cell))
            chat = chat.with_system(system)
            if system and chat.system != system:
                raise InputError(
                    f"{name!r} differs from its system turn. Join the two, or to keep only the "
                    f"turn, add:\n  --ignore-columns {name}"
                )
    return chat


def turns_from(
    row: Row, origin: Any, role: str, escape: Escape, remarks: Remarks | None = None
) -> list[Turn]:
    """The prompt or the answer, from a template, or from a column that holds a text or turns."""
    if isinstance(origin, RowTemplate):
        return [Turn(role, origin.fill(row, escape))]
    cell = row.get(origin)
    if role == "assistant" and dialects.is_turn(cell):
        cell = [cell]
    if are_turns(cell):
        return turns_in(cell, origin, escape)
    if remarks is not None and isinstance(cell, dict | list):
        remarks.append(f"with a list or an object as {origin!r}, trained as its JSON")
    return [Turn(role, escape(as_text(cell)))]


def turns_in(cell: Any, name: str, escape: Escape) -> list[Turn]:
    turns = read_turns(cell or [], name)
    for turn in turns:
        turn.escape(escape)
    return turns


def system_text(cell: object) -> str:
    """It is a text, Bedrock's list of parts, or Gemini's turn."""
    value = parse_cell(cell) if isinstance(cell, str) and "text" in cell[:40] else cell
    turn = Turn("system")
    try:
        add_content(turn, dialects.fields_of(value).get("parts", value))
    except InputError:
        if not isinstance(cell, str):
            raise
        return cell  # It only looks like a list of parts.
    return turn.text if turn.text.strip() else ""


def without_answer(chat: Any) -> Conversation:
    while chat.turns and chat.turns[-1].role == "assistant":
        chat.turns.pop()
    if not chat.turns:
        raise InputError("there is no turn to answer. Add a user turn.")
    return chat


def unused_columns(row: Row, shape: Shape) -> list[str]:
    used = shape.columns + shape.optional
    if str(row.get("label")).lower() in ("true", "false"):
        used.append("label")
    return [name for name in row if name not in used]


def check_nothing_lost(row: Row, unused: list[str], content: Conversation | str) -> None:
    lost = [name for name in unused if could_matter(name, row, content)]
    if lost:
        raise InputError(
            f"what is in {listed(lost)} would not be used, and it could change what should be "
            f"learnt. {dialects.USE_TEMPLATES} To leave it out, add:\n"
            f"  --ignore-columns {shlex.join(lost)}"
        )


def could_matter(name: str, row: Row, content: Conversation | str) -> bool:
    """Could this unused cell change what should be learnt from `content`, which its row gave?"""
    text = as_text(row[name]).strip()
    if text in ("", "[]", "{}") or dialects.ABOUT_THE_ROW.fullmatch(name):
        return False
    if isinstance(content, str) or dialects.CHOICES.fullmatch(name):
        return True
    if dialects.ABOUT_THE_ANSWER.fullmatch(name) or NUMBER_OR_CODE.fullmatch(text):
        return False
    if name == "text" and first_of(("input", *dialects.CHATS), row):
        return False  # It is the whole row written out, as in Alpaca's own files.
    # Many data sets give the prompt again, or the whole row as one text.
    is_in_prompt = any(text in turn.text for turn in content.turns if turn.role != "assistant")
    return not is_in_prompt and not all(turn.text.strip() in text for turn in content.turns)
