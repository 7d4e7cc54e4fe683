"""A score is of the final answer, and of the rows that it says."""

import json
import re
from pathlib import Path

import pytest
import tiny

import minilora

EMPTY = "<think>\n\n</think>\n\n"
# Like Qwen 3's, it puts a block before each answer, even an empty one.
THINKER = tiny.TEMPLATES["chatml"].replace(
    "{{ m.content }}",
    "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' "
    "if m.role == 'assistant' else '' }}{{ m.content }}",
)


def rows(name, answer, **columns):
    made = [{"question": f"{n}?", "answer": answer} | columns for n in range(4)]
    return tiny.write_rows(Path(name), made)


def test_an_empty_block_is_trained_but_neither_scored_nor_printed(train, cli, preview, model):
    Path("t.jinja").write_text(THINKER)
    run = train(data=rows("a.jsonl", "Rye"), chat_template="t.jinja", steps=120, lr=0.02)
    (example, *_) = preview("a.jsonl", adapter=run)
    assert EMPTY + "Rye" in minilora.load(adapter=run).tokenizer.decode(example.ids)
    flags = {"adapter": run, "metric": ["bleu", "exact"], "json": True, "predictions": "p.jsonl"}
    (result,) = cli("evaluate", data=rows("b.jsonl", "Oats"), **flags).json
    assert result["bleu"] == result["exact"] == 0
    line = json.loads(Path("p.jsonl").read_text().splitlines()[0])
    assert (line["reference"], line["response"]) == ("Oats", "Rye")
    assert cli("generate", adapter=run, prompt="1?").out == "Rye\n"
    assert minilora.load(adapter=run, dtype="fp32").generate(["1?"]) == ["Rye"]


def test_the_answer_after_the_reasoning_is_scored(train, cli):
    run = train(data=rows("a.jsonl", "12", reasoning="3 x 4"), steps=120, lr=0.02)
    assert cli("generate", adapter=run, prompt="1?").out == "<think>\n3 x 4\n</think>\n\n12\n"
    cli("merge", adapter=run, output="merged")
    for source in ({"adapter": run}, {"model": "merged"}):
        for data in (rows("b.jsonl", "12"), rows("c.jsonl", "12", reasoning="6 + 6")):
            assert cli("evaluate", data=data, metric="exact", json=True, **source).json[0]["exact"]
    # Reasoning that is cut short has no answer, whatever number it stopped at.
    flags = {"data": rows("d.jsonl", "4"), "metric": "number", "max_new_tokens": 13, "json": True}
    assert cli("evaluate", adapter=run, **flags).json[0]["number"] == 0


def test_what_the_earlier_run_learnt_is_scored_again(train, cli):
    def tickets(name, label):
        return tiny.write_rows(
            Path(name), [{"text": f"{label[0]}{n}", "label": label} for n in range(30)]
        )

    first = train(data=tickets("a.jsonl", "cat"), steps=50, eval_fraction=None)
    flags = {"adapter": first, "data": tickets("b.jsonl", "dog"), "steps": 50}
    train(**flags)
    assert re.search("Earlier exact +100.0% before, 0.0% after", train.last.out)
    second = train(json=True, **flags)
    cli("evaluate", adapter=first, predictions="p.jsonl")
    lines = map(json.loads, Path("p.jsonl").read_text().splitlines())
    held = tiny.write_rows(
        Path("held.jsonl"), [{"text": x["prompt"], "label": "cat"} for x in lines]
    )
    (now,) = cli("evaluate", adapter=second, data=held, json=True).json
    assert train.last.json[0]["earlier_loss"] == pytest.approx(now["loss"], rel=1e-4)
    Path("a.jsonl").unlink()
    train(**flags | {"steps": 1})
    assert (
        "Earlier" not in train.last.out and "no held-out rows that can be found" in train.last.err
    )


def test_predictions_are_never_data_and_an_edited_file_is_the_users(train, cli, refused, preview):
    Path("tickets").mkdir()
    expected = preview(rows("tickets/a.jsonl", "Rye"))
    flags = {"adapter": train(), "data": "tickets", "metric": "exact", "max_new_tokens": 2}
    flags["predictions"] = path = Path("tickets/out.jsonl")
    cli("evaluate", **flags)
    written = path.read_text()
    assert preview("tickets") == expected
    for edited in (written.replace("}", ', "ok": 1}'), written.replace("Rye", "Oat", 1)):
        path.write_text(edited)
        assert "--overwrite" in refused("evaluate", **flags) and path.read_text() == edited
        assert preview("tickets") == expected
    cli("evaluate", overwrite=True, **flags)
    cli("evaluate", **flags)
    assert path.read_text() == written
