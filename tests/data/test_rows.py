"""Files as people save them read back as the same table."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from minilora.data import readers

CELLS = [
    "007",
    "NA",
    "null",
    "1.50",
    "{braces}",
    "{{ jinja }}",
    "a,b",
    "c;d",
    "e\tf",
    '"q" r',
    "é€",
]
CELLS += ["two\nlines", "\n\ngap", " padded ", "#hash", "back\\slash", "line\u2028break", "'"]


def table(seed, wide=True):
    rng, cells = random.Random(seed), [cell for cell in CELLS if wide or "\u2028" not in cell]
    columns = ("instruction", "input", "output")
    rows = [
        {name: "".join(rng.choices(cells, k=rng.randint(1, 3))) for name in columns}
        for _ in range(12)
    ]
    return rows + [{"instruction": "short", "input": "", "output": "é"}]


def lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def sheet(rows, header=None, before=(), after=(), extra=lambda n, cells: cells, **options):
    text = io.StringIO()
    body = [header or list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(text, **options).writerows(
        [*before, *(extra(*item) for item in enumerate(body)), *after]
    )
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


FORMS = {
    "array.json": json.dumps,
    "array.jsonl": lambda rows: json.dumps(rows, indent=2),
    "lines.json": lines,
    "indented.jsonl": lambda rows: lines(rows, indent=1),
    "gaps.jsonl": lambda rows: "\n" + lines(rows).replace("\n", "\r\n\r\n"),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}),
    "columns.json": lambda rows: json.dumps(
        {k: {n: r[k] for n, r in enumerate(rows)} for k in rows[0]}
    ),
    "split.json": lambda rows: json.dumps(
        {"columns": list(rows[0]), "data": [list(r.values()) for r in rows]}
    ),
    "null.jsonl": lambda rows: lines({k: v or None for k, v in row.items()} for row in rows),
    "missing.jsonl": lambda rows: lines({k: v for k, v in row.items() if v} for row in rows),
    "nan.jsonl": lambda rows: lines({k: v or float("nan") for k, v in row.items()} for row in rows),
    "bom.jsonl": lambda rows: lines(rows).encode("utf-8-sig"),
    "utf16.jsonl": lambda rows: lines(rows).encode("utf-16"),
    "zipped.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "plain.CSV": sheet,
    "crlf-inside.csv": lambda rows: sheet(rows, lineterminator="\n").replace("\n", "\r\n"),
    "semicolons.csv": lambda rows: "sep=;\n" + sheet(rows, delimiter=";"),
    "tabs.csv": lambda rows: sheet(rows, delimiter="\t").encode("utf-16-le"),
    "tabs.tsv": lambda rows: sheet(rows, delimiter="\t"),
    "windows.csv": lambda rows: sheet(rows).encode("cp1252"),
    "zipped.csv.gz": lambda rows: gzip.compress(sheet(rows).encode()),
    "title.csv": lambda rows: sheet(
        rows, before=[["My data", "", ""], [], ["Made, today"]], after=[["", "", ""]]
    ),
    "headers.csv": lambda rows: sheet(rows, [" Instruction", "INPUT ", "Output"]),
    "frame.csv": lambda rows: sheet(rows, extra=lambda n, cells: [n or "", *cells, "", ""]),
    "table.parquet": parquet,
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("seed", tiny.first_quick(range(2)))
def test_every_form_gives_the_same_text(model, preview, tmp_path, name, seed):
    rows = table(seed, wide=name != "windows.csv")
    content, folder = FORMS[name](rows), model("llama", "bytes")
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(folder)
    assert [tokenizer.decode(ids) for ids, _ in preview(tmp_path / name, model=folder)] == [
        f"### User:\n{row['instruction']}{(chr(10) * 2 + row['input']) * bool(row['input'])}"
        f"\n\n### Assistant:\n{row['output']}</s>"
        for row in rows
    ]


@pytest.mark.parametrize(
    ("name", "content", "row"),
    [
        ("a.jsonl", '{"prompt": 7, "completion": 1.50}', {"prompt": "7", "completion": "1.50"}),
        ("a.jsonl", '{"prompt": 0, "completion": false}', {"prompt": "0", "completion": "false"}),
        (
            "a.tsv",
            'prompt\tcompletion\n"Hi" I said\t5" nail',
            {"prompt": '"Hi" I said', "completion": '5" nail'},
        ),
        ("a.csv", "text\nwell, yes; no\n", {"text": "well, yes; no"}),
        ("a.csv", "text\n" + "a" * 200_000, {"text": "a" * 200_000}),
        ("a.txt", "one\r\rtwo\r", {"text": "one\n\ntwo\n"}),
        ("a.csv", 'prompt, completion\na, "b,c"', {"prompt": "a", "completion": "b,c"}),
        ("a.csv", "prompt,completion\na, b", {"prompt": "a", "completion": " b"}),
        ("a.txt", "one\r\ntwo\r\n", {"text": "one\ntwo\n"}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_cells_stay_as_written(preview, tmp_path, name, content, row):
    (tmp_path / name).write_bytes(content.encode())
    assert preview(tmp_path / name) == preview([row])


@pytest.mark.parametrize("header", ["prompt, completion", "prompt,completion"])
def test_a_space_after_only_some_commas_stays(preview, tmp_path, header):
    (tmp_path / "a.csv").write_text(f'{header}\na, b\nc,"d"\n')
    expected = preview([{"prompt": "a", "completion": " b"}, {"prompt": "c", "completion": "d"}])
    assert preview(tmp_path / "a.csv") == expected


GOOD = '{"prompt": "a", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", " \n", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.jsonl", GOOD + "\n{'prompt': 1}\n" + GOOD, "row 2 (line 3): it is not valid JSON"),
        ("a.json", "[" + GOOD, "ends inside its array"),
        ("a.jsonl", GOOD + '"text"', "row 2 is not an object"),
        ("a.jsonl", GOOD + '{"text": "a"}', "row 2: its columns are ['text']"),
        ("a.jsonl", GOOD + '{"prompt": "a", "answer": "b"}', "row 2: its columns are"),
        ("a.jsonl", '{"text": "a"}\n{"text": {"b": 1}}', "row 2: 'text' holds a JSON object"),
        ("a.jsonl", GOOD + '{"prompt": "a", "completion": "\\ud83d"}', "row 2: it has half of"),
        ("a.jsonl", '{"prompt": ' + "[" * 10**5, "row 1: it is nested more than 64"),
        (
            "a.jsonl",
            GOOD + '{"prompt": ' + "[" * 99 + "]" * 99 + "}",
            "row 2: it is nested more than 64",
        ),
        ("a.jsonl", GOOD + GOOD.replace("a", "a" * 10**6), "row 2: longer than"),
        ("a.jsonl", '{"messages": "hi"}', "not a list"),
        ("a.jsonl", '{"messages": [{"who": "me"}]}', "the keys ['who']"),
        ("a.jsonl", '{"messages": [{"role": "cat", "content": "a"}]}', "'cat' is unknown"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
            "other than text",
        ),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: 3 cells under 2"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: unexpected end"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns have one name"),
        ("a.csv", "mr,ref\na,b\n", "['mr', 'ref'] are no known shape"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "Cannot read"),
        ("a.parquet", "PAR1", "not a whole Parquet"),
        ("a.xlsx", "", "not a known kind"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_data_is_refused_by_file_and_row_without_weights(
    copy, refused, monkeypatch, tmp_path, name, content, named
):
    monkeypatch.setattr(readers, "MAX_ROW", 500_000)
    ((folder := copy()) / "model.safetensors").unlink()
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    message = refused("train", model=folder, data=name)
    assert name in message and named in message


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"prompt_template": "{promt}"}, "lack 'promt'"),
        ({"prompt_template": "{prompt} {completon}"}, "lack 'completon'"),
        ({"prompt_template": "{prompt"}, "{{ or }} for a brace"),
        ({"response_template": '{"a": {completion}}'}, "{{ or }} for a brace"),
        ({"text_template": "constant"}, "names no column"),
        ({"text_template": "{prompt[x]}"}, "has no [x]"),
        ({"text_template": "{prompt}", "prompt_template": "{prompt}"}, "the whole row"),
        ({"chat_template": "model"}, "has none"),
        ({"chat_template": "chatml"}, "is no file"),
        ({"data": "row.jsonl"}, "row.jsonl does not exist"),
    ],
)
def test_bad_flags_for_data(model, refused, data, flags, named):
    assert named in refused("preview", **{"model": model(), "data": data} | flags)


def test_a_folder_gives_its_training_split_and_says_so(preview, tmp_path):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    names = [
        "train-0.jsonl",
        "train-1.jsonl",
        "test.jsonl",
        "../README.md",
        "../LICENSE.txt",
        "../.x.json",
    ]
    for name in names:
        tiny.write_rows(folder / name, [{"text": name}])
    assert preview(folder.parent) == preview([{"text": name} for name in names[:2]])
    for name in ("train-0.jsonl", "train-1.jsonl"):
        (folder / name).rename(folder / name.replace("train", "contest"))
    assert len(preview(folder.parent, eval_data=folder.parent)) == 2
    assert ": data/contest-0.jsonl, data/contest-1.jsonl (not" in preview.last.err
    assert ": data/test.jsonl (not" in preview.last.err
