"""Bytes become text, and whatever is not UTF-8 is shown to the user."""

import json
import re
import sys

import pytest
import tiny

from minilora.system.disk import read_text

LEGACY = {
    "cp1251": "Какой сегодня день?,Сегодня вторник и идёт дождь.",
    "cp1252": "Où est le café ?,Il est à côté de l’école.",
    "cp1253": "Τι μέρα είναι σήμερα;,Σήμερα είναι Τρίτη και βρέχει.",
    "shift_jis": "今日は何曜日ですか,今日は火曜日で雨が降っています",
    "gbk": "今天是星期几,今天是星期二而且正在下雨",
}
UNICODE = {
    "escapes": "a\x1b[2Jb and some more",
    "like UTF-7": "a +AGEAYg- b ~{VPND~}",
    "declares another": '<meta charset="iso-8859-1"> café',
    "Chinese": "今天天气很好" * 900,
    "late": "a " * 150_000 + "é",
}


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_read_and_shown(preview, tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(f"question,answer\n{LEGACY[encoding]}\n".encode(encoding))
    expected = preview(
        [dict(zip(("question", "answer"), LEGACY[encoding].split(","), strict=True))]
    )
    assert preview(tmp_path / "a.csv") == expected
    assert "at line 2" in preview.last.err and LEGACY[encoding][1:] in preview.last.err
    assert "--encoding" in preview.last.err
    assert preview(tmp_path / "a.csv", encoding=encoding) == expected
    assert "--encoding" not in preview.last.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", UNICODE)
def test_unicode_is_read_exactly(tmp_path, capsys, name, encoding):
    text = f"prompt,completion\na,{UNICODE[name]}\n"
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv", guess=True) == text
    assert bool(capsys.readouterr().err) == ("16" in encoding)


def test_damaged_json_is_refused_unless_its_encoding_is_named(model, preview, refused, tmp_path):
    row = json.dumps({"text": "Où est le café ?"}, ensure_ascii=False).encode() + b"\n"
    (path := tmp_path / "a.jsonl").write_bytes(row * 2 + row.replace(b"le", b"\xff") + row)
    flags = {"model": model(), "data": path}
    assert re.search("line 3: not valid utf-8.*--encoding", refused("preview", **flags))
    for name in ("klingon", "base64"):
        assert "must be an encoding" in refused("preview", encoding=name, **flags)
    clean = preview([json.loads(row)])
    for encoding in ("utf-16", "utf-16-be", "utf-8-sig", "cp1252"):
        path.write_bytes(row.decode().encode(encoding))
        assert preview(path, encoding="cp1252" if encoding == "cp1252" else None) == clean


def test_a_damaged_table_gets_both_causes_its_line_and_the_flag(preview, tmp_path):
    rows = (
        "question,answer\nFee?,It is €9 at the crêperie\nWhere?,Near the caf".encode() + b"\xe9\n"
    )
    (tmp_path / "a.csv").write_bytes(rows)
    preview(tmp_path / "a.csv")
    assert re.search("line 3: it has another encoding, or .* damaged.*--encoding", preview.last.err)


def test_a_models_files_need_no_chardet(copy, cli, train, monkeypatch):
    folder = copy()
    (folder / "chat_template.jinja").write_text("é" + tiny.TEMPLATES["chatml"], encoding="utf-8")
    run = train(model=folder)
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert cli("generate", adapter=run, prompt="a", max_new_tokens=2).out
