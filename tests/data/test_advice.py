"""Advice is safe to follow: each suggestion goes through a real shell, and is then followed."""

import json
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


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}, "Hi", "Hello"),
        ({"rejected": "Go away", "chosen": "Hello", "question": "Hi"}, "Hi", "Hello"),
        ({"id": 7, "output": "Two", "input": "One"}, "One", "Two"),
        ({"text": "Cold soup", "target": 0}, "Cold soup", "0"),
        ({"summary": "card", "text": "It is lost"}, "It is lost", "card"),
        ({"it's $(echo ran >&2)": "One", "`the` reply": "Two"}, "One", "Two"),
        ({"instruction": "Add", "instances": [{"input": "1 1", "output": "2"}]}, "Add\n1 1", "2"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_following_a_suggestion_trains_the_answer(
    copy, preview, capsys, tmp_path, row, prompt, answer, has_template
):
    folder = copy("llama", "bytes")
    if has_template:
        (folder / "chat_template.jinja").write_text(tiny.TEMPLATES["chatml"])
    data = tiny.write_rows(tmp_path / "a.jsonl", [row] * 2)
    words = ["preview", "--model", folder, "--data", data, "--json"]
    assert tiny.minilora.main(words) == 2
    flags, *_ = re.findall(r"add:\n  (.*)", capsys.readouterr().err)
    assert tiny.minilora.main([*words, *through_a_shell(flags)]) == 0
    example = json.loads(capsys.readouterr().out.splitlines()[0])
    same = {"prompt": prompt + "\n" * (not has_template), "completion": answer}
    assert [tuple(example.values())] == preview([same], model=folder)


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 5], "labels": [-100, 5]},
        {"prompt": "Hi", "chosen": TURNS, "rejected": TURNS},
        {"chosen": "Hi Hello", "rejected": "Hi Go away"},
        {"prompt": "Hi", "rejected": "Go away"},
        {"a": "x", "b": "y", "c": "z"},
        {"question": "Which?", "options": "a or b", "label": "a"},
        {"instruction": "Add", "instances": [{"output": "2"}, {"output": "3"}]},
        {"query": "a", "target": "b", "summary": "c"},
        {"a{b}": "x", "c": "y"},
        {"width": 1, "height": 2},
    ],
    ids="-".join,
)
def test_where_no_guess_is_safe_the_columns_are_listed(model, refused, tmp_path, row):
    message = refused(
        "preview", model=model(), data=tiny.write_rows(tmp_path / "a.jsonl", [row] * 2)
    )
    assert str(list(row)) in message and "-template" not in message
    assert ("pre-tokenised rows are not read" in message) == ("input_ids" in row)


def test_the_advice_for_one_column_and_for_a_token_with_no_row(copy, cli, refused, tmp_path):
    chats.add_tokens(folder := copy(), [f"<it's ${n}>" for n in range(30)], special=False)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"body": "a <it's $9>"}])
    words = ["preview", "--model", folder, "--data", data]
    words += through_a_shell(refused(*words).splitlines()[-1])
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
        {"data": "customers.jsonl"},
        {"prompt_template": "{title}"},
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
    assert "Warning: ['b.jsonl.zst', 'c.xlsx']" in preview.last.err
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
