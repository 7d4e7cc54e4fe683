"""A row of a known shape -> a conversation, or a plain text."""

from dataclasses import replace

from minilora.data import dialects
from minilora.data.conversation import Conversation, Escape, Events, Turn, escaped
from minilora.data.dialects import Shape, are_turns
from minilora.data.row import Row, column, listed
from minilora.data.splits import Want, is_named_for, kind_of
from minilora.data.templates import RowTemplate
from minilora.data.turns import add_content, add_reasoning, is_excluded, read_tools, read_turns
from minilora.data.values import as_text, parse_cell
from minilora.errors import InputError

MAY_HOLD_TURNS = dialects.CHATS + dialects.OTHER_CHATS + dialects.PROMPTS + dialects.ANSWERS


def with_lists(row: Row) -> Row:
    """A table can hold turns only as text. In JSON, a string that spells turns is just a text."""
    for name, cell in row.columns.items():
        if not isinstance(cell, str) or not cell.startswith("[") or name not in MAY_HOLD_TURNS:
            continue
        is_chat = name in dialects.CHATS + dialects.OTHER_CHATS
        if is_chat or kind_of(row.file) in (".csv", ".tsv"):
            value = parse_cell(cell)
            if is_chat or are_turns(value):
                row.columns[name] = value
    return row


def reason_to_leave_out(row: Row, shape: Shape, want: Want) -> str | None:
    """Does the row say that it is not to be used? A column that the shape trains is no mark."""
    marks = {name: cell for name, cell in row.columns.items() if name not in shape.columns}
    if not marks:
        return None
    for name in dialects.SPLITS:
        if is_named_for(as_text(marks.get(name)), want.other_words):
            return f"of another split than the {want.split} one, by the column {name!r}"
    if shape.text and not any(name in dialects.ANSWERS for name in shape.columns):
        marks.pop(dialects.VERDICT, None)  # Beside a text with no answer, it is that text's class.
    remedy = " If the column means something else, add:\n  --ignore-columns {}"
    return "marked as not to be trained" if is_excluded(marks, remedy) else None


def read_row(row: Row, shape: Shape, escape: Escape, events: Events) -> Conversation | str:
    """Inside a turn, the spelling of a special token is escaped, so no turn can forge another."""
    if isinstance(shape.text, RowTemplate):
        return from_template(row, shape.text, str)
    if shape.text:
        return plain_text(row, shape.text)

    others = {name: row.columns[name] for name in shape.optional if name in row.columns}
    if shape.chat:
        turns = turns_in(row.columns[shape.chat], shape.chat, escape)
    else:
        turns = prompt_turns(row, shape, others, escape)
        if dialects.HISTORY in others:
            turns[:0] = turns_in(others[dialects.HISTORY], dialects.HISTORY, escape)
    if shape.chat and shape.answer and turns and turns[-1].role == "assistant":
        events.append(f"with the column {shape.answer!r} after a chat's own answer, not used")
    elif shape.answer:
        turns += answer_turns(row, shape.answer, others, escape, events)

    chat = Conversation(turns)
    for name, cell in others.items():
        if name in dialects.TOOLS:
            chat.tools = (chat.tools or []) + escaped(read_tools(cell, name), escape) or None
        if name in dialects.SYSTEMS:
            system = escape(system_text(cell))
            chat = chat.with_system(system)
            if system and chat.system != system:
                raise InputError(
                    f"{name!r} differs from its system turn. Join the two, or to keep only the "
                    f"turn, add:\n  --ignore-columns {name}"
                )
    return chat


def plain_text(row: Row, name: str) -> str:
    cell = row.columns.get(name)
    if isinstance(cell, dict | list):
        raise InputError(
            f"{name!r} holds a {'list' if isinstance(cell, list) else 'JSON object'}, not text "
            f"(the columns are {listed(row.columns)}). Store it as a string, or if it is a chat, "
            "under the name 'messages'."
        )
    return as_text(cell)


def from_template(row: Row, template: RowTemplate, escape: Escape) -> str:
    """Empty if all its cells are. Only cells are escaped: a template may spell special tokens."""
    cells = template.cells(row)
    return template.fill(cells, escape) if "".join(cells).strip() else ""


def turns_in(cell: object, name: str, escape: Escape) -> list[Turn]:
    turns = read_turns(cell, name) if cell else []
    for turn in turns:
        turn.escape(escape)
    return turns


def prompt_turns(row: Row, shape: Shape, others: dict, escape: Escape) -> list[Turn]:
    if isinstance(shape.prompt, RowTemplate):
        return [Turn("user", from_template(row, shape.prompt, escape))]
    name = str(shape.prompt)
    cell = row.columns.get(name)
    if are_turns(cell):
        turns = turns_in(cell, name, escape)
        for turn in turns:
            turn.is_context = True
    else:
        turns = [Turn("user", escape(as_text(cell)))]
    if not others:
        return turns
    last = turns[-1]
    for name in dialects.EXTRAS:
        extra = as_text(others.get(name))
        if extra.strip():
            last.text += ("\n\n" if last.text else "") + escape(extra)
    return turns


def answer_turns(
    row: Row, origin: str | RowTemplate, others: dict, escape: Escape, events: Events
) -> list[Turn]:
    if isinstance(origin, RowTemplate):
        return [Turn("assistant", from_template(row, origin, escape))]
    cell = row.columns.get(origin)
    if isinstance(cell, dict) and dialects.is_turn(cell):
        cell = [cell]
    if are_turns(cell):
        turns = turns_in(cell, origin, escape)
    else:
        turns = [Turn("assistant", escape(as_text(cell)))]
        if isinstance(cell, dict | list):
            events.append(f"with a list or an object as {origin!r}, trained as its JSON")
    if others:
        cells = [others[name] for name in dialects.REASONING if name in others]
        add_reasoning(turns[-1], escaped(cells, escape))
    return turns


def system_text(cell: object) -> str:
    """It is a text, Bedrock's list of parts, or Gemini's turn."""
    value = parse_cell(cell) if isinstance(cell, str) and "text" in cell[:40] else cell
    content = dialects.fields_of(value).get("parts", value)
    turn = Turn("system")
    try:
        add_content(turn, content)
    except InputError:
        if not isinstance(cell, str):
            raise
        return cell  # It only looks like a list of parts.
    return turn.text if turn.text.strip() else ""


def without_answer(chat: Conversation) -> Conversation:
    turns = list(chat.turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not turns:
        raise InputError("there is no turn to answer. Add a user turn.")
    return replace(chat, turns=turns)


def start_of_text(row: Row, template: RowTemplate) -> str:
    """For generation, the text goes up to the first field that the row has no column for."""
    cells = template.cells(row)
    for index, (literal, keys) in enumerate(template.segments):
        if keys and column(keys[0]) not in row.columns:
            return template.fill(cells[:index]) + literal
    return template.fill(cells)
