"""A list of turns, in any of the dialects, -> Turns."""

import re
from typing import Any

from minilora.chat.conversation import Number, ToolCall, Turn, as_text, map_leaves
from minilora.data import dialects
from minilora.data.dialects import fields_of, first_of
from minilora.data.rows import column, listed, parse_cell
from minilora.errors import InputError
from minilora.system.disk import Json

MAX_TURNS = 1000
YES = re.compile(r"|true|yes|1([.,]0*)?")
NO = re.compile(r"false|no|-?0+([.,]0*)?")
BAD_OR_A_CLASS = re.compile(r"(0|-1)([.,]0*)?|no|bad|wrong|incorrect|rejected|undesirable")
# LLaMA-Factory writes the reasoning before a call's JSON.
THOUGHT_THEN_CALL = re.compile(r"(\s*<think>.*?</think>)?(.*)", re.DOTALL)


def read_turns(value: Any, name: str) -> list[Turn]:
    items = list_in(value, name)
    turns: list[Turn] = []
    for item in items[:MAX_TURNS]:
        if plain := read_plain_turn(item):
            turns.append(plain)
            continue
        fields = fields_of(item)
        if is_exchange(item, fields):
            turns += read_exchange(item, fields)
        elif dialects.role_of(item) == "call":
            add_calls(turns, fields)
        else:
            turns += read_turn(item, fields)
    if max(len(items), len(turns)) > MAX_TURNS:
        raise InputError(f"more than {MAX_TURNS:,} turns. Split the conversation.")
    return turns


def read_plain_turn(item: Any) -> Turn | None:
    """Nearly all turns are just a speaker and a text. This is a short cut for those."""
    if not isinstance(item, dict) or len(item) != 2:
        return None
    role = dialects.ROLES.get(str(item.get("role") or item.get("from")), "call")
    text = item.get("content") or item.get("value")
    return Turn(role, text) if role != "call" and isinstance(text, str) else None


def list_in(cell: Any, name: str) -> list[Any]:
    value = parse_cell(cell)
    if isinstance(value, list):
        return value
    if as_text(value).strip():
        raise InputError(f"{name!r} is not a list. Write it as [{{...}}, {{...}}].")
    return []


def one_or_several(cell: Any, name: str) -> list[Any]:
    value = parse_cell(cell)
    return [value] if isinstance(value, dict) else list(map(parse_cell, list_in(value, name)))


def pop_first(fields: Json, names: tuple[str, ...]) -> Any:
    """The first of these fields. What stays is left for the template, or reported."""
    name = first_of(names, fields)
    return fields.pop(name) if name else None


def is_exchange(item: Any, fields: Json) -> bool:
    """Is it a question and its answer, as ["Hi", "Hello"] or {"human": ..., "assistant": ...}?"""
    if isinstance(item, list):
        return len(item) == 2 and not any(isinstance(cell, dict | list) for cell in item)
    if first_of(dialects.SPEAKERS, fields) or not first_of(dialects.ASKERS, fields):
        return False
    return any(column(key) in dialects.ANSWERERS for key in item)


def read_exchange(item: Any, fields: Json) -> list[Turn]:
    if isinstance(item, list):
        fields = {"human": item[0], "assistant": item[1]}
    system = as_text(pop_first(fields, dialects.SYSTEMS))
    question = Turn("user", as_text(pop_first(fields, dialects.ASKERS)))
    answer = Turn("assistant", as_text(pop_first(fields, dialects.ANSWERERS)))
    add_fields(answer, fields)
    return [Turn("system", system), question, answer] if system else [question, answer]


def read_turn(item: Any, fields: Json) -> list[Turn]:
    """One turn, and before it one more for each tool's result that is among its parts."""
    speaker = pop_first(fields, dialects.SPEAKERS) or ("user" if "parts" in fields else None)
    known = dialects.CONTENTS + dialects.CALLS + dialects.REASONING
    if not speaker or not any(column(key) in known for key in item):
        raise InputError(
            f"a turn with the keys {listed(fields_of(item))} names no role, or no content. Write "
            'each as {"role": ..., "content": ...}.'
        )
    role = dialects.ROLES.get(column(speaker))
    if role is None:
        raise InputError(
            f"the role {str(speaker)[:80]!r} is unknown. Use system, user, assistant or tool."
        )
    turn = Turn(role)
    results = add_content(turn, pop_first(fields, dialects.CONTENTS))
    add_fields(turn, fields)
    if (turn.calls or turn.reasoning) and role != "assistant":
        raise InputError(f"a {role} turn has tool calls or reasoning. Give them to the assistant.")
    return [*results, turn] if turn.text or turn.calls or not results else results


def add_content(turn: Turn, content: Any) -> list[Turn]:
    """Content is a text, an object, or a list of parts. It returns the results among those."""
    parts = content if isinstance(content, list) else [content]
    kinds = [kind_of_part(part) for part in parts]
    has_bare_values = not all(isinstance(part, str | dict) for part in parts)
    if None in kinds or (turn.role == "tool" and has_bare_values):
        is_typed = any("type" in fields_of(part) for part in parts)
        if turn.role == "tool" or (turn.role == "assistant" and not is_typed):
            turn.text += as_text(content)  # It is the answer, or the result, as JSON.
            return []
        raise InputError(
            f"a {turn.role} turn holds something other than text. Keep only text parts."
        )

    results = []
    for part, kind in zip(parts, kinds, strict=True):
        fields = fields_of(part)
        # A part holds its fields beside its `type`, or else under the name of its kind.
        body = part if "type" in fields else fields.get(first_of(dialects.PARTS, fields))
        if kind == "text":
            turn.text += text_in(part)
        elif kind == "reasoning":
            turn.reasoning += text_in(part)
        elif kind == "call":
            turn.calls += read_calls(pop_first(fields, dialects.CONTENTS) or body, "tool_call")
        else:
            results.append(read_result(body))
    return results


def kind_of_part(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None if isinstance(part, list) else "text"
    fields = fields_of(part)
    if fields.get("thought") is True:
        return "reasoning"
    if "type" in fields:
        return dialects.PARTS.get(column(fields["type"]))
    names = fields.keys() - {"thought", "thoughtsignature", "thought_signature"}
    return dialects.PARTS.get(names.pop()) if len(names) == 1 else None


def text_in(part: Any) -> str:
    """The text of a part, which may lie under further keys, as Bedrock's reasoning does."""
    if isinstance(part, list):
        return "".join(map(text_in, part))
    if not isinstance(part, dict):
        return as_text(part)
    fields = fields_of(part)
    name = first_of((*dialects.CONTENTS, *dialects.PARTS, "reasoningtext"), fields)
    if not name and fields.keys() - {"type"}:
        raise InputError(f'a part has the keys {listed(part)}. Put its text under "text".')
    return text_in(fields.get(name))


def add_fields(turn: Turn, fields: Json) -> None:
    if not fields:
        return
    add_reasoning(turn, [fields.pop(name) for name in dialects.REASONING if name in fields])
    for name in dialects.CALLS:
        turn.calls += read_calls(fields.pop(name, None), name)
    turn.is_excluded |= is_excluded(fields)
    marks = (*dialects.MARKS, "label")
    turn.extras = {key: item for key, item in fields.items() if key not in marks and item != []}


def add_reasoning(turn: Turn, values: list[Any]) -> None:
    """Servers often write the same reasoning under two names. It is trained once."""
    texts = [turn.reasoning, *(as_text(value) for value in values if not isinstance(value, bool))]
    turn.reasoning = "\n\n".join(dict.fromkeys(text.strip() for text in texts if text.strip()))


def is_excluded(marks: Json, remedy: str = "") -> bool:
    """Do these fields of a turn, or columns of a row, say that it is not to be trained?"""
    for name in (*dialects.MARKS, "label"):
        value = column(as_text(marks.get(name)))
        # A label that is false leaves the answer out. One that is 0 may mean that, or be a class.
        if value == "false" or (name != "label" and NO.fullmatch(value)):
            return True
        if BAD_OR_A_CLASS.fullmatch(value) if name == "label" else not YES.fullmatch(value):
            raise InputError(
                f"its {name} is {value[:40]!r}, but an answer is either trained in full or not at "
                "all. Write true to train it, or false to leave it out." + remedy.format(name)
            )
    return False


def add_calls(turns: list[Turn], fields: Json) -> None:
    """ShareGPT gives calls a turn of their own. They join what the assistant has just said."""
    pop_first(fields, dialects.SPEAKERS)
    thought, calls = THOUGHT_THEN_CALL.findall(as_text(pop_first(fields, dialects.CONTENTS)))[0]
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    turn = turns[-1]
    turn.text = thought + turn.text
    turn.calls += read_calls(calls, "function_call")
    add_fields(turn, fields)


def read_calls(cell: Any, name: str) -> tuple[ToolCall, ...]:
    return tuple(map(read_call, one_or_several(cell, name)))


def read_call(call: Any) -> ToolCall:
    outer = fields_of(call)
    inner = fields_of(outer.get("function")) or outer
    name = inner.get("name")
    if not name or not isinstance(name, str):
        raise InputError('a tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    # OpenAI stores the arguments as a JSON string.
    arguments = parse_cell(pop_first(inner, dialects.ARGUMENTS) or {})
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments of the call to {name!r} are no JSON object. Fix or remove the row."
        )
    others = inner.keys() - {"name", "type", "index", "function", *dialects.CALL_IDS}
    if others and not arguments:
        raise InputError(f'a tool call has the keys {listed(others)}. Put them under "arguments".')
    return ToolCall(name, arguments, as_text(pop_first(outer, dialects.CALL_IDS)))


def read_result(result: Any) -> Turn:
    fields = fields_of(result)
    turn = Turn("tool")
    content = pop_first(fields, ("content", "response", "value"))
    if isinstance(content, list):  # Bedrock puts an object under the key "json".
        for part in content:
            add_content(turn, as_text(fields_of(part).get("json")) or part)
    else:
        turn.text = as_text(content)
    links = {"tool_call_id": pop_first(fields, dialects.CALL_IDS), "name": fields.get("name")}
    turn.extras = {key: as_text(value) for key, value in links.items() if value}
    return turn


def read_tools(cell: Any, name: str) -> list[Json]:
    """Each tool as OpenAI writes it, which is what chat templates expect."""
    tools = []
    for tool in one_or_several(cell, name):
        fields = fields_of(tool)
        group = first_of(("tools", "functiondeclarations", "function_declarations"), fields)
        if group:
            tools += read_tools(fields[group], group)
        elif "name" in fields or "toolspec" in fields:
            function = function_of(fields.get("toolspec", tool))
            tools.append({"type": "function", "function": function})
        elif "type" in fields or "function" in fields:
            tools.append(tool)
        else:
            raise InputError(f'a tool in {name!r} has no name. Write each as {{"name": ...}}.')
    return map_leaves(tools, Number, float)


def function_of(tool: Any) -> Json:
    if not isinstance(tool, dict):
        raise InputError('a tool is not an object. Write each as {"name": ...}.')
    function = {}
    for key, value in tool.items():
        if column(key) in dialects.SCHEMAS:
            function["parameters"] = parse_cell(fields_of(value).get("json", value))
        elif key != "type":
            function[key] = value
    return function
