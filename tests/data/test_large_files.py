"""A file is read only as far as it is used, and where the reading pauses changes nothing."""

import gzip
import json
import random
import tracemalloc
from itertools import islice

import pytest

from minilora.data.files import TRAINING
from minilora.data.readers import read_rows
from minilora.errors import InputError
from minilora.system import disk

ROWS = [
    {"prompt": f"q{n} " + "é😀"[: n % 3] * (n > 8), "response": "a,\n" * (n % 4) + "b"}
    for n in range(40)
]


def table(rows, delimiter=","):
    lines = [f'{row["prompt"]}{delimiter}"{row["response"]}"\n' for row in rows]
    return f"prompt{delimiter}response\n" + "".join(lines)


WRITERS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "table.csv": table,
    "titled.csv": lambda rows: "My rows\n\n" + table(rows).rstrip(),
    "table.tsv": lambda rows: table(rows, "\t"),
}


def rows_in(path, count=None, encoding=None):
    def fits(names):
        return len({"prompt", "response"}.intersection(names))

    rows = read_rows(path.name, path, fits, TRAINING, encoding)
    return [(row.line, dict(row)) for row in islice(rows, count)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pause_at_any_byte_changes_no_row(tmp_path, monkeypatch, name, newline, encoding):
    path = tmp_path / name
    path.write_bytes(WRITERS[name](ROWS).replace("\n", newline).encode(encoding))
    expected = rows_in(path)
    assert [row for _, row in expected] == ROWS
    for size in random.Random(0).sample(range(70, 400), 12):
        monkeypatch.setattr(disk, "FIRST_READ", size)
        assert rows_in(path) == expected
        assert rows_in(path, encoding=encoding) == expected


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "table.csv", "lines.jsonl.gz"])
def test_the_first_rows_of_a_large_file_take_little_memory(tmp_path, name):
    rows = [*ROWS, *[{"prompt": "x" * 30_000, "response": "y"}] * 1000]
    data = WRITERS[name.removesuffix(".gz")](rows).encode()
    path = tmp_path / name
    path.write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
    tracemalloc.start()
    found = rows_in(path, 10)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [row for _, row in found] == ROWS[:10] and peak < len(data) / 2


def test_an_encoding_that_shows_only_late_is_still_found(tmp_path, monkeypatch):
    late = "Съешь же ещё этих мягких французских булок"
    rows = [*ROWS[:8] * 5, *[{"prompt": late, "response": late}] * 40]
    path = tmp_path / "table.csv"
    path.write_bytes(table(rows).encode("cp1251"))
    monkeypatch.setattr(disk, "FIRST_READ", 100)
    assert [row for _, row in rows_in(path)] == rows


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("lines.jsonl", b"\xff", "line 31: not valid utf-8"),
        ("array.json", b"\xff", "line 1: not valid utf-8"),
        ("table.csv", b"\xff", "not valid utf-8"),  # Its start was read as UTF-8.
        ("lines.jsonl", b"\0", "line 31: a zero byte"),
        ("lines.jsonl", b'"', "row 31.* not valid JSON .*line 31 column"),
    ],
)
def test_late_damage_is_named_for_what_it_is(tmp_path, monkeypatch, name, damage, said):
    path = tmp_path / name
    path.write_bytes(WRITERS[name](ROWS).encode().replace(b"q30", b"q" + damage))
    monkeypatch.setattr(disk, "FIRST_READ", 400)
    with pytest.raises(InputError, match=said) as raised:
        rows_in(path)
    assert ("JSON" in str(raised.value)) == ("JSON" in said)
