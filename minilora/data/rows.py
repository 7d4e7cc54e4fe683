"""A file -> rows of columns."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minilora.data.dialects import are_turns
from minilora.data.json_rows import json_rows
from minilora.data.row import MAX_ROW, TOO_LONG, Fits, Found, Row, column, listed
from minilora.data.splits import Want, kind_of
from minilora.data.table_rows import table_rows
from minilora.errors import InputError
from minilora.system.disk import MAX_UNPACKED, read_bytes, read_text

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
REMEDY = "Mend that line, or name the file's encoding with --encoding."


@dataclass(frozen=True)
class FileRules:
    fits: Fits
    want: Want
    encoding: str | None


def read_rows(name: str, path: Path, rules: FileRules) -> Iterator[Row]:
    kind = kind_of(name)
    if kind == ".parquet":
        return numbered(name, parquet_rows(name, path))
    is_json = "json" in kind  # That is Unicode by its specification, so nothing is guessed.
    text = read_text(path, name, rules.encoding, REMEDY, guess=not is_json)
    found: Found
    if not text or text.isspace():
        found = iter(())
    elif kind in DELIMITERS:
        found = table_rows(name, text, DELIMITERS[kind], rules.fits)
    elif kind in (".txt", ".md", ".markdown"):
        found = iter([(None, {"text": text})])
    else:
        found = json_rows(name, text, rules.fits, rules.want)
    return numbered(name, found)


def numbered(name: str, found: Found) -> Iterator[Row]:
    number = 0
    for number, (line, value) in enumerate(found, 1):
        yield make_row(name, number, line, value)
    if number == 0:
        raise InputError(f"{name} has no rows. Add some, or give another file.")


def make_row(file: str, number: int, line: int | None, value: Any) -> Row:
    row = Row(file, number, line, {})
    if are_turns(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        shown = json.dumps(value, default=str)[:40]
        raise row.error(f'{shown} is not an object. Write rows such as {{"text": "..."}}.')
    for key, cell in value.items():
        row.columns[column(key)] = cell
    if len(row.columns) < len(value):
        raise row.error(f"two of the columns {listed(value)} have one name. Rename one.")
    return row


def parquet_rows(name: str, path: Path) -> Found:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{name} is Parquet. Run `pip install pyarrow`, or use JSONL.") from None
    try:
        source = pyarrow.BufferReader(read_bytes(path, name)) if name.endswith(".gz") else path
        file = pyarrow.parquet.ParquetFile(source)
        check_row_groups(name, file.metadata)
        number = 0
        for batch in file.iter_batches(32):
            for row in batch.to_pylist():
                number += 1
                if batch.nbytes > MAX_ROW and len(str(row)) > MAX_ROW:
                    raise Row(name, number, None, {}).error(TOO_LONG)
                yield None, {k: without_padding(v) for k, v in row.items()}
    except (OSError, UnicodeError, OverflowError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} is not a whole Parquet file: {error} Copy it again.") from None


def check_row_groups(name: str, metadata: Any) -> None:
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        # A character takes up to four bytes.
        if group.total_byte_size > min(MAX_UNPACKED, 4 * MAX_ROW * max(1, group.num_rows)):
            raise InputError(
                f"{name}: {group.num_rows:,} rows unpack to {group.total_byte_size // 2**20:,} MiB "
                "at once. Write it with shorter rows, or a smaller row_group_size."
            )


def without_padding(cell: Any, in_list: bool = False) -> Any:
    """Parquet gives each object in a list the keys of all others, as nulls that nobody wrote."""
    if isinstance(cell, list):
        return [without_padding(item, in_list=True) for item in cell]
    if not isinstance(cell, dict):
        return cell
    kept = [key for key, item in cell.items() if item is not None or not in_list]
    return {key: without_padding(cell[key], in_list) for key in kept}
