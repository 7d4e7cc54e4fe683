"""Advice is safe to follow: a refusal's flags go through a real shell, and are then followed."""

import re
import shutil
import subprocess

import chats
import pytest
import tiny
from chats import assistant, user

TURNS = [user("Hi"), assistant("Hello")]
RAW = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def through_a_shell(flags):
    if not shutil.which("sh"):
        pytest.skip("no POSIX shell")
    done = subprocess.run(["sh", "-c", f"printf '%s\\0' {flags}"], capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.split("\0")[:-1]


def test_the_flags_for_an_unknown_shape_keep_the_models_format(copy, cli, preview, refused):
    ((folder := copy("llama", "bytes")) / "chat_template.jinja").write_text(
        tiny.TEMPLATES["chatml"]
    )
    data = tiny.write_rows(tiny.Path("a.jsonl"), [{"a": "Add", "b": "1 1", "c": "2"}] * 2)
    message = refused("preview", model=folder, data=data)
    flags = through_a_shell(" ".join(re.findall(r"--\S+-template (?:'.*?'|\w+)", message)))
    example, _ = cli("preview", *flags, model=folder, data=data, json=True).json
    same = {"prompt": "Add\n1 1", "completion": "2"}
    assert [tuple(example.values())] == preview([same], model=folder)


def test_an_odd_column_is_quoted_for_the_shell(model, cli, refused):
    row = {"question": "a", "answer": "b", "it's $(echo ran >&2)": "more to know"}
    words = ["preview", "--model", model(), "--data", tiny.write_rows(tiny.Path("a.jsonl"), [row])]
    assert "[[b</s>]]" in cli(*words, *through_a_shell(refused(*words).splitlines()[-1])).out


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 5], "labels": [-100, 5]},
        {"prompt": "Hi", "chosen": TURNS, "rejected": TURNS},
        {"chosen": "Hi Hello", "rejected": "Hi Go away"},
        {"prompt": "Hi", "rejected": "Go away"},
        {"a{b}": "x", "c": "y"},
        {"width": 1, "height": 2},
    ],
    ids="-".join,
)
def test_an_unknown_shape_is_refused_with_its_columns(model, refused, tmp_path, row):
    message = refused(
        "preview", model=model(), data=tiny.write_rows(tmp_path / "a.jsonl", [row] * 2)
    )
    assert str(list(row)) in message
    assert ("--objective dpo" in message) == ("chosen" in row)
    assert ("pre-tokenised rows are not read" in message) == ("input_ids" in row)


def test_the_advice_for_a_token_with_no_row(copy, cli, refused, tmp_path):
    chats.add_tokens(folder := copy(), [f"<it's ${n}>" for n in range(30)], special=False)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a <it's $9>"}])
    words = ["preview", "--model", folder, "--data", data]
    words += through_a_shell(refused(*words).partition("for it with ")[2])
    assert "[[ a <it's $9></s>]]" in cli(*words).out


@pytest.mark.parametrize(
    "table",
    ["kind,type\na,image\nb,text\nc,audio\n", "kind,type\nb,text\nc,d\n", "kind\na\ntext\nb"],
)
def test_a_cell_that_says_text_is_no_header(model, refused, tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    assert "the columns ['kind'" in refused("preview", model=model(), data="a.csv")


def test_a_data_sets_name_gets_a_hint(model, refused):
    assert "hf://datasets/OWNER/NAME" in refused("preview", model=model(), data="me/sums")


@pytest.mark.parametrize(
    "flags",
    [
        {"model": "gpt4"},
        {"quant": "tiny"},
        {"targets": "attention"},
        {"colour": "red"},
    ],
    ids=str,
)
def test_a_far_miss_gets_no_guess(model, refused, data, flags):
    assert "Did you mean" not in refused("train", **{"model": model(), "data": data} | flags)


def test_files_of_no_known_kind_and_a_missing_held_out_split_are_named(
    model, preview, refused, tmp_path
):
    (folder := tmp_path / "set").mkdir()
    for name in ("a.jsonl", "b.jsonl.zst", "c.xlsx", "LICENSE", ".hidden"):
        tiny.write_rows(folder / name, tiny.some_rows(2))
    assert len(preview(folder)) == 2
    assert "(not ['LICENSE', 'b.jsonl.zst', 'c.xlsx'])" in preview.last.err
    assert "no held-out split" in refused("preview", model=model(), data=folder, eval_data=folder)


def test_control_characters_never_reach_the_terminal(model, cli, train, tmp_path):
    nasty = "a\x1b[2J\x07\x9b\u202e\rb"
    rows = [{"question": nasty + str(n), "answer": nasty, nasty: 1} for n in range(4)]
    data = tiny.write_rows(tmp_path / "a\x1b.jsonl", rows)
    unknown = tiny.write_rows(tmp_path / "b.jsonl", [{nasty: "a", "b": "c"}])
    train(data=data, eval_fraction=0.3, steps=1)
    for said in (
        train.last,
        cli("preview", model=model(), data=data),
        cli("generate", model=model(), data=data, max_new_tokens=2),
        cli("preview", model=model(), data=unknown, status=2),
        cli("preview", model=model(), data=nasty, status=2),
    ):
        assert not RAW.search(said.out + said.err) and "\\x1b" in said.out + said.err
