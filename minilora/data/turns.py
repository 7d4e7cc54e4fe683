"""A list of turns, in any of the dialects, -> Turns."""

import re
from typing import Any

from minilora.data import dialects
from minilora.data.conversation import Call, Turn
from minilora.data.dialects import fields_of, first_of
from minilora.data.row import column, listed
from minilora.data.values import as_text, map_leaves, parse_cell, plain_number
from minilora.errors import InputError
from minilora.system.disk import Json

MAX_TURNS = 1000
YES = re.compile(r"|true|yes|1([.,]0*)?")
NO = re.compile(r"false|no|-?0+([.,]0*)?")
BAD_OR_A_CLASS = re.compile(r"(0|-1)([.,]0*)?|no|bad|wrong|incorrect|rejected|undesirable")
AS_OPENAI = 'Write each as {"role": ..., "content": ...}.'
# LLaMA-Factory writes the reasoning before a call's JSON.
THOUGHT_THEN_CALL = re.compile(r"(\s*<think>.*?</think>)?(.*)", re.DOTALL)


def read_turns(value: Any, name: str) -> list[Turn]:
    items = as_list(value, name)
    check_count(items)
    turns: list[Turn] = []
    for item in items:
        plain = read_plain_turn(item)
        if plain:
            turns.append(plain)
            continue
        fields = fields_of(item)
        if is_exchange(item, fields):
            turns += read_exchange(item, fields)
        elif dialects.role_of(item) == "call":
            add_calls(turns, fields)
        else:
            turns += read_turn(item, fields)
    check_count(turns)
    return turns


def read_plain_turn(item: Any) -> Turn | None:
    """Nearly all turns are just a speaker and a text. This is a short cut for those."""
    if type(item) is not dict or len(item) != 2:
        return None
    speaker = item.get("role") or item.get("from")
    text = item.get("content") or item.get("value")
    if type(speaker) is not str or type(text) is not str:
        return None
    role = dialects.ROLES.get(speaker)
    return Turn(role, text) if role and role != "call" else None


def check_count(turns: list[Any]) -> None:
    if len(turns) > MAX_TURNS:
        raise InputError(f"more than {MAX_TURNS:,} turns. Split the conversation.")


def as_list(cell: Any, name: str) -> list[Any]:
    value = parse_cell(cell)
    if isinstance(value, list):
        return value
    if as_text(value).strip():
        raise InputError(f"{name!r} is not a list. Write it as [{{...}}, {{...}}].")
    return []


def take(fields: Json, names: tuple[str, ...]) -> Any:
    """The first of these fields. What is never taken is left for the template, or reported."""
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
        return [Turn("user", as_text(item[0])), Turn("assistant", as_text(item[1]))]
    system = as_text(take(fields, dialects.SYSTEMS))
    question = Turn("user", as_text(take(fields, dialects.ASKERS)))
    answer = Turn("assistant", as_text(take(fields, dialects.ANSWERERS)))
    add_fields(answer, fields)
    return [Turn("system", system), question, answer] if system else [question, answer]


def read_turn(item: Any, fields: Json) -> list[Turn]:
    """One turn, and before it one more for each tool's result that is among its parts."""
    speaker = take(fields, dialects.SPEAKERS) or ("user" if "parts" in fields else None)
    known = dialects.CONTENTS + dialects.CALLS + dialects.REASONING
    if not speaker and first_of(dialects.CONTENTS, fields):
        raise InputError(f"a turn with the keys {listed(item)} names no role. {AS_OPENAI}")
    if not speaker or not any(column(key) in known for key in item):
        found = f"the keys {listed(item)}" if isinstance(item, dict) else "no keys"
        raise InputError(f"a turn has {found}. {AS_OPENAI}")
    role = dialects.ROLES.get(column(speaker))
    if role is None:
        raise InputError(
            f"the role {str(speaker)[:80]!r} is unknown. Use system, user, assistant or tool."
        )
    turn = Turn(role)
    results = add_content(turn, take(fields, dialects.CONTENTS))
    add_fields(turn, fields)
    if (turn.calls or turn.reasoning) and role != "assistant":
        raise InputError(f"a {role} turn has tool calls or reasoning. Give them to the assistant.")
    return [*results, turn] if turn.text or turn.calls or not results else results


def add_content(turn: Turn, content: Any) -> list[Turn]:
    """Content is a text, an object, or a list of parts. It returns the results among those."""
    parts = content if isinstance(content, list) else [content]
    kinds = [kind_of_part(part) for part in parts]
    if None in kinds or (turn.role == "tool" and not all(map(is_text_or_object, parts))):
        is_typed = any("type" in fields_of(part) for part in parts)
        if turn.role == "tool" or (turn.role == "assistant" and not is_typed):
            turn.text += as_text(content)  # It is the answer, or the result, as JSON.
            return []
        raise InputError(
            f"a {turn.role} turn holds something other than text. Keep only text parts."
        )

    results = []
    for part, kind in zip(parts, kinds, strict=True):
        body = body_of_part(part)
        if kind == "text":
            turn.text += text_in(part)
        elif kind == "reasoning":
            turn.reasoning += text_in(part)
        elif kind == "call":
            turn.calls += read_calls(take(fields_of(part), dialects.CONTENTS) or body, "tool_call")
        else:
            results.append(read_result(body))
    return results


def is_text_or_object(part: Any) -> bool:
    return isinstance(part, str | dict)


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


def body_of_part(part: Any) -> Any:
    """A part holds its fields beside its `type`, or else under the name of its kind."""
    fields = fields_of(part)
    return part if "type" in fields else fields.get(first_of(tuple(dialects.PARTS), fields) or "")


def text_in(part: Any) -> str:
    """The text of a part, which may lie under further keys, as Bedrock's reasoning does."""
    if isinstance(part, list):
        return "".join(map(text_in, part))
    if not isinstance(part, dict):
        return as_text(part)
    fields = fields_of(part)
    name = first_of((*dialects.CONTENTS, *dialects.PARTS, "reasoningtext"), fields)
    if name is None and fields.keys() - {"type"}:
        raise InputError(f'a part has the keys {listed(part)}. Put its text under "text".')
    return text_in(fields.get(name or ""))


def add_fields(turn: Turn, fields: Json) -> None:
    if not fields:
        return
    add_reasoning(turn, [fields.pop(name) for name in dialects.REASONING if name in fields])
    for name in dialects.CALLS:
        turn.calls += read_calls(fields.pop(name, None), name)
    turn.is_excluded |= is_excluded(fields)
    marks = (*dialects.MARKS, dialects.VERDICT)
    turn.extras = {key: item for key, item in fields.items() if key not in marks and item != []}


def add_reasoning(turn: Turn, values: list[Any]) -> None:
    """Servers often write the same reasoning under two names. It is trained once."""
    texts = [turn.reasoning, *(as_text(value) for value in values if not isinstance(value, bool))]
    turn.reasoning = "\n\n".join(dict.fromkeys(text.strip() for text in texts if text.strip()))


def is_excluded(marks: Json, remedy: str = "") -> bool:
    """Do these fields of a turn, or columns of a row, say that it is not to be trained?"""
    for name in (*dialects.MARKS, dialects.VERDICT):
        value = column(as_text(marks.get(name)))
        if name == dialects.VERDICT:
            is_unclear = bool(BAD_OR_A_CLASS.fullmatch(value))
        elif NO.fullmatch(value):
            return True
        else:
            is_unclear = not YES.fullmatch(value)
        if is_unclear:
            raise InputError(
                f"its {name} is {value[:40]!r}, but an answer is either trained in full or not at "
                "all. Write true to train it, or false to leave it out." + remedy.format(name)
            )
    return value == "false"  # The verdict was read last.


def add_calls(turns: list[Turn], fields: Json) -> None:
    """ShareGPT gives calls a turn of their own. They join what the assistant has just said."""
    take(fields, dialects.SPEAKERS)
    found = THOUGHT_THEN_CALL.fullmatch(as_text(take(fields, dialects.CONTENTS)))
    thought, calls = found.groups("") if found else ("", "")
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    turn = turns[-1]
    turn.text = thought + turn.text
    turn.calls += read_calls(calls, "function_call")
    add_fields(turn, fields)


def read_calls(cell: Any, name: str) -> tuple[Call, ...]:
    value = parse_cell(cell)
    calls = [value] if isinstance(value, dict) else as_list(value, name)
    return tuple(read_call(parse_cell(call)) for call in calls)


def read_call(call: Any) -> Call:
    outer = fields_of(call)
    inner = fields_of(outer.get("function")) or outer
    name = inner.get("name")
    if not name or not isinstance(name, str):
        raise InputError('a tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    # OpenAI stores the arguments as a JSON string.
    arguments = parse_cell(take(inner, dialects.ARGUMENTS) or {})
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments of the call to {name!r} are no JSON object: "
            f"{as_text(arguments)[:80]!r}. Fix or remove the row."
        )
    others = inner.keys() - {"name", "type", "index", "function", *dialects.CALL_IDS}
    if others and not arguments:
        raise InputError(f'a tool call has the keys {listed(others)}. Put them under "arguments".')
    return Call(name, arguments, as_text(take(outer, dialects.CALL_IDS)))


def read_result(result: Any) -> Turn:
    fields = fields_of(result)
    turn = Turn("tool")
    content = take(fields, ("content", "response", "value"))
    if isinstance(content, list):  # Bedrock puts an object under the key "json".
        for part in content:
            add_content(turn, as_text(fields_of(part).get("json")) or part)
    else:
        turn.text = as_text(content)
    links = {"tool_call_id": take(fields, dialects.CALL_IDS), "name": fields.get("name")}
    turn.extras = {key: as_text(value) for key, value in links.items() if value}
    return turn


def read_tools(cell: Any, name: str) -> list[Json]:
    """Each tool as OpenAI writes it, which is what chat templates expect."""
    value = parse_cell(cell)
    tools = []
    for tool in [value] if isinstance(value, dict) else as_list(value, name):
        tool = parse_cell(tool)
        fields = fields_of(tool)
        group = first_of(("tools", "functiondeclarations", "function_declarations"), fields)
        if group:
            tools += read_tools(fields[group], group)
        elif "name" in fields or "toolspec" in fields:
            tools.append(
                {"type": "function", "function": function_of(fields.get("toolspec", tool))}
            )
        elif "type" in fields or "function" in fields:
            tools.append(tool)
        else:
            raise InputError(f'a tool in {name!r} has no name. Write each as {{"name": ...}}.')
    return map_leaves(tools, plain_number)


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
