"""JSON and JSONL -> rows, however the tool that wrote them laid them out."""

import re
from contextlib import suppress
from typing import Any

from minilora.data.dialects import are_turns, is_turn
from minilora.data.row import MAX_ROW, TOO_LONG, Fits, Found, Row, column, listed
from minilora.data.splits import HELD_OUT, TRAIN, Want, is_named_for
from minilora.data.values import DECODER, TOO_DEEP, check_value
from minilora.errors import InputError
from minilora.system.disk import Json, depth
from minilora.system.messages import note

GAP = re.compile(r"[\s\ufeff]*")


def skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def json_rows(name: str, text: str, fits: Fits, want: Want) -> Found:
    """Objects one after another, in any layout. An array is opened and read an item at a time."""
    number = 0
    line = 1
    line_counted_to = 0
    in_array = False
    start = skip_gap(text, 0)
    while start < len(text):
        is_bracket = text[start] == ("]" if in_array else "[")
        if is_bracket and not in_array and starts_with_a_turn(text, start, fits):
            is_bracket = False  # This array is one chat, and not a list of rows.
        if is_bracket:
            in_array = not in_array
        if is_bracket or (text[start] == "," and number):
            start = skip_gap(text, start + 1)
            continue
        number += 1
        line += text.count("\n", line_counted_to, start)
        line_counted_to = start
        row = Row(name, number, line, {})
        try:
            value, end = DECODER.raw_decode(text, start)
        except RecursionError:
            raise row.error(TOO_DEEP) from None
        except ValueError as error:
            raise row.error(f"not valid JSON ({error}). Fix or remove the row.") from None

        after = skip_gap(text, end)
        is_whole_file = number == 1 and not in_array and after == len(text)
        items = unwrap(name, value, fits, want) if is_whole_file else None
        if items is None:
            if end - start > MAX_ROW:
                raise row.error(TOO_LONG)
            check_row(row, value, text[start:end])
            yield line, value
        for index, item in enumerate(items or (), 1):
            check_row(Row(name, index, None, {}), item)
            yield None, item
        start = after
    if in_array:
        raise InputError(f"{name} ends inside its array, after row {number}. Copy it again.")


def check_row(row: Row, value: Any, source: str | None = None) -> None:
    try:
        source = source or ascii(value)
        if len(source) > MAX_ROW and len(str(value)) > MAX_ROW:
            raise InputError(TOO_LONG)
        check_value(value, source)
    except RecursionError:
        raise row.error(TOO_DEEP) from None
    except InputError as error:
        raise row.error(str(error)) from None


def starts_with_a_turn(text: str, bracket: int, fits: Fits) -> bool:
    try:
        first, _ = DECODER.raw_decode(text, skip_gap(text, bracket + 1))
    except (ValueError, RecursionError):
        return False
    return is_only_a_turn(first, fits)


def is_only_a_turn(value: Any, fits: Fits) -> bool:
    return is_turn(value) and not fits(map(column, value))


def unwrap(name: str, value: Any, fits: Fits, want: Want) -> list[Any] | None:
    """The rows in a file's only object: a list under some key, or a data frame. Or it is a row."""
    if not isinstance(value, dict):
        return None
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    tables = {key: items for key, items in lists.items() if isinstance(items[0], dict | list)}
    if fits(map(column, value)):
        return frame_rows(value)
    if "columns" in lists and "data" in lists and not isinstance(lists["data"][0], dict):
        with suppress(TypeError, ValueError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    tables = {key: items for key, items in tables.items() if holds_rows(items[0], fits)}
    key = key_of_split(name, list(tables), want)
    if key is None:
        return None
    others = [other for other in value if other != key]
    note(f"From {name}: the list {key!r}" + (f" (not {listed(others)})" if others else ""))
    return tables[key]


def holds_rows(first: dict | list, fits: Fits) -> bool:
    return are_turns(first) if isinstance(first, list) else not is_only_a_turn(first, fits)


def frame_rows(value: Json) -> list[Json] | None:
    """A data frame stores each column as a list, or as a dict with the same labels for its rows."""
    labels = {frozenset(cell) for cell in value.values() if isinstance(cell, dict)}
    if len(labels) > 1:
        return None
    series = [list(cell.values()) if isinstance(cell, dict) else cell for cell in value.values()]
    all_flat = all(isinstance(cells, list) and depth(cells) == 1 for cells in series)
    if not all_flat or len({len(cells) for cells in series}) != 1:
        return None
    return [dict(zip(value, row, strict=True)) for row in zip(*series, strict=True)]


def key_of_split(name: str, keys: list[str], want: Want) -> str | None:
    if len(keys) == 1 and want is not Want.HELD_OUT:
        return keys[0]
    training = [key for key in keys if is_named_for(key, TRAIN)]
    held_out = [key for key in keys if is_named_for(key, HELD_OUT)]
    if not training and not held_out:
        return keys[0] if len(keys) == 1 else None
    chosen = training if want is Want.TRAINING else held_out
    if len(chosen) > 1 and want is not Want.TRAINING:
        # The test split is best kept for the end, so a validation split comes first.
        return min(chosen, key=lambda key: is_named_for(key, "test|testing"))
    if len(chosen) != 1:
        raise InputError(
            f"{name} holds the lists {listed(keys)}, and not exactly one of them is named as the "
            f"{want.split} split. Put the rows that you want in a file of their own."
        )
    return chosen[0]
