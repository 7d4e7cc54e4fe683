"""The same chat gives the same tokens in every dialect, and all of its content is trained."""

import csv
import json
import random
import re
from typing import NamedTuple

import chats
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from chats import TOOL, TOOLS, assistant, chat, system, user

ODD = ["", " yes", "é你🙂", '"q"', "it's", "a\\b", "{{ x }}", "\nline", "</s>x", "[1]", "007", ","]


class Step(NamedTuple):
    """A user's text, any calls that it leads to, and the answer."""

    question: str
    calls: list  # each is (arguments, result)
    reasoning: str
    answer: str
    is_bad: bool


class Talk(NamedTuple):
    system: str
    steps: list

    @property
    def has_calls(self):
        return any(step.calls for step in self.steps)


def random_talk(rng, calls=True, reasoning=True, marks=True):
    numbers = iter(range(1000))

    def text(kind):
        return f"{kind}{next(numbers)}_{rng.choice(ODD)}."

    steps = []
    count = rng.randint(1, 3)
    for index in range(count):
        made = [({"town": text("arg")}, text("out")) for _ in range(rng.randint(0, 2) * calls)]
        thought = text("why") if reasoning and rng.random() < 0.5 else ""
        is_bad = marks and index < count - 1 and rng.random() < 0.4
        steps.append(Step(text("ask"), made, thought, text("bad" if is_bad else "say"), is_bad))
    return Talk(text("sys") if rng.random() < 0.5 else "", steps)


def openai_turns(talk, mark=("weight", 0), inline=False):
    turns = [system(talk.system)] if talk.system else []
    for step in talk.steps:
        turns.append(user(step.question))
        if step.calls:
            calls = [chats.call(given, id=f"id{n}") for n, (given, _) in enumerate(step.calls)]
            turns.append(assistant(None, tool_calls=calls))
            turns += [chats.result(out, f"id{n}") for n, (_, out) in enumerate(step.calls)]
        turns.append(assistant(step.answer, **dict([mark] * step.is_bad)))
        if step.reasoning and inline:
            turns[-1]["content"] = f"<think>\n{step.reasoning}\n</think>\n\n{step.answer}"
        elif step.reasoning:
            turns[-1]["reasoning_content"] = step.reasoning
    return turns


def openai(talk, **how):
    return {"messages": openai_turns(talk, **how), "tools": TOOLS if talk.has_calls else None}


def trl(talk):
    turns = openai_turns(talk, mark=("train", False))
    start = 2 if talk.system else 1
    return {"prompt": turns[:start], "completion": turns[start:], "tools": openai(talk)["tools"]}


def sharegpt(talk):
    turns = []
    for step in talk.steps:
        turns.append({"from": "human", "value": step.question})
        if step.calls:
            calls = [{"name": "forecast", "arguments": given} for given, _ in step.calls]
            turns.append({"from": "function_call", "value": json.dumps(calls)})
            turns += [{"from": "observation", "value": out} for _, out in step.calls]
        thought = f"<think>{step.reasoning}</think>" if step.reasoning else ""
        turns.append(
            {"from": "gpt", "value": thought + step.answer, "loss_weight": 1 - step.is_bad}
        )
    tools = json.dumps([TOOL]) if talk.has_calls else ""
    return {"conversations": turns, "system": talk.system, "tools": tools}


def in_parts(talk, key, model, text, thought, call, result):
    turns = []
    for step in talk.steps:
        turns.append({"role": "user", key: [text(step.question)]})
        if step.calls:
            numbered = list(enumerate(step.calls))
            turns.append({"role": model, key: [call(f"i{n}", a) for n, (a, _) in numbered]})
            turns.append({"role": "user", key: [result(f"i{n}", o) for n, (_, o) in numbered]})
        parts = [thought(step.reasoning)] * bool(step.reasoning) + [text(step.answer)]
        turns.append({"role": model, key: parts, "weight": int(not step.is_bad)})
    return turns


def gemini(talk):
    contents = in_parts(
        *(talk, "parts", "model"),
        text=lambda text: {"text": text},
        thought=lambda text: {"text": text, "thought": True},
        call=lambda _, given: {"functionCall": {"name": "forecast", "args": given}},
        result=lambda _, out: {"functionResponse": {"name": "forecast", "response": out}},
    )
    return {
        "systemInstruction": {"role": "system", "parts": [{"text": talk.system}]},
        "contents": contents,
        "tools": [{"functionDeclarations": [TOOL]}] * talk.has_calls,
    }


def bedrock(talk):
    messages = in_parts(
        *(talk, "content", "assistant"),
        text=lambda text: {"text": text},
        thought=lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        call=lambda id, given: {"toolUse": {"toolUseId": id, "name": "forecast", "input": given}},
        result=lambda id, out: {"toolResult": {"toolUseId": id, "content": [{"text": out}]}},
    )
    spec = {key: TOOL[key] for key in ("name", "description")}
    tools = [{"toolSpec": spec | {"inputSchema": {"json": TOOL["parameters"]}}}] * talk.has_calls
    return {"system": [{"text": talk.system}], "messages": messages, "toolConfig": {"tools": tools}}


def anthropic(talk):
    messages = in_parts(
        *(talk, "content", "assistant"),
        text=lambda text: {"type": "text", "text": text},
        thought=lambda text: {"type": "thinking", "thinking": text},
        call=lambda id, given: {"type": "tool_use", "id": id, "name": "forecast", "input": given},
        result=lambda id, out: {"type": "tool_result", "tool_use_id": id, "content": out},
    )
    tool = {key: TOOL[key] for key in ("name", "description")}
    tools = [tool | {"input_schema": TOOL["parameters"]}] * talk.has_calls
    return {"system": talk.system, "messages": messages, "tools": tools}


def alpaca(talk):
    *earlier, last = talk.steps
    history = [[step.question, step.answer] for step in earlier]
    row = {"instruction": last.question, "input": "", "output": last.answer}
    return row | {"system": talk.system, "history": history}


def pairs(talk):
    exchanges = [{"human": step.question, "assistant": step.answer} for step in talk.steps]
    return {"system_prompt": talk.system, "conversation": exchanges}


def open_orca(talk):
    (step,) = talk.steps
    row = {"system_prompt": talk.system, "question": step.question, "response": step.answer}
    return row | {"reasoning": step.reasoning}


def typed_values(talk):
    turns = openai_turns(talk)
    return chat(*(t | {"content": [{"type": "text", "value": t["content"]}]} for t in turns))


def as_jsonl(path, rows):
    return tiny.write_rows(path.with_suffix(".jsonl"), rows)


def as_csv(path, rows, spell):
    with open(path.with_suffix(".csv"), "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            cells = {k: spell(v) if isinstance(v, list | dict) else v for k, v in row.items()}
            writer.writerow(cells)
    return path.with_suffix(".csv")


def as_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


FILES = {
    "jsonl": as_jsonl,
    "csv of JSON": lambda path, rows: as_csv(path, rows, json.dumps),
    "csv from pandas": lambda path, rows: as_csv(path, rows, repr),
    "parquet": as_parquet,
}
ONLY_TEXT = {"calls": False, "reasoning": False, "marks": False}
DIALECTS = {
    "OpenAI": (openai, {}),
    "think tags": (lambda talk: openai(talk, inline=True, mark=("loss_weight", 0.0)), {}),
    "TRL": (trl, {}),
    "ShareGPT": (sharegpt, {}),
    "Gemini": (gemini, {}),
    "Bedrock": (bedrock, {}),
    "Anthropic": (anthropic, {}),
    "Alpaca": (alpaca, ONLY_TEXT),
    "pairs": (pairs, ONLY_TEXT),
    "typed values": (typed_values, ONLY_TEXT),
    "OpenOrca": (open_orca, {"calls": False, "marks": False}),
}


@pytest.mark.parametrize(("dialect", "file"), tiny.diagonal_quick(list(DIALECTS), list(FILES)))
def test_random_chats_keep_their_content_in_every_dialect(model, preview, tmp_path, dialect, file):
    write, features = DIALECTS[dialect]
    rng = random.Random(dialect + file)
    talks = [random_talk(rng, **features) for _ in range(12)]
    if dialect == "OpenOrca":
        talks = [Talk(talk.system, talk.steps[:1]) for talk in talks]
    folder = model("llama", "bytes")
    flags = {"model": folder, "chat_template": "tools", "max_length": 2048}
    found = preview(FILES[file](tmp_path / "rows", [write(talk) for talk in talks]), **flags)
    assert "not used" not in preview.last.err and "Warning" not in preview.last.err
    assert found == preview([openai(talk) for talk in talks], **flags)

    for talk, example in zip(talks, found, strict=True):
        expected = []
        for step in talk.steps:
            calls = [{"name": "forecast", "arguments": given} for given, _ in step.calls]
            tagged = [
                f"<tool_call>\n{json.dumps(c, ensure_ascii=False)}\n</tool_call>" for c in calls
            ]
            expected += ["\n".join(tagged)] * bool(calls)
            thought = f"<think>\n{step.reasoning}\n</think>\n\n" if step.reasoning else ""
            expected += [thought + step.answer] * (not step.is_bad)
        assert chats.trained(folder, [example]) == [text + "</s>" for text in expected]
        assert example.ids.count(tiny.EOS) == sum(1 + bool(step.calls) for step in talk.steps)
        whole = chats.decode(folder, example.ids)
        for step in talk.steps:
            for text in (talk.system, step.question, step.answer, *(out for _, out in step.calls)):
                assert not text or whole.count(text) == 1


GOOD = [user("Hi"), assistant("Hello.")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lists.jsonl", json.dumps(GOOD) + "\n" + json.dumps(GOOD)),
        ("lists.json", json.dumps([GOOD, GOOD], indent=1)),
        ("pairs.json", json.dumps([{"human": "Hi", "assistant": "Hello."}] * 2)),
        ("apart.jsonl", 2 * json.dumps({"messages": GOOD[:1], "response": "Hello."})),
        ("mixed.jsonl", 2 * json.dumps({"prompt": GOOD[:1], "completion": "Hello."})),
        ("numpy.csv", "dialog\n" + 2 * f'"[{GOOD[0]}\n {GOOD[1]}]"\n'),
        ("splits.json", json.dumps({"test": [chat()], "train": [chat(*GOOD)] * 2})),
    ],
)
def test_other_layouts_of_a_chat(preview, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert preview(tmp_path / name) == preview([chat(*GOOD)] * 2)


def test_a_json_file_of_splits_gives_eval_data_its_own(model, preview, refused, tmp_path):
    rows = tiny.some_rows(5)
    (path := tmp_path / "all.json").write_text(json.dumps({"train": rows[:3], "test": rows[3:]}))
    assert preview(path, eval_data=path) == preview(rows[:3], eval_fraction=0)
    preview(path, eval_data=path)
    assert "2 examples (all of --eval-data; 0 like them" in preview.last.err
    path.write_text(json.dumps({"train": rows}))
    assert "held-out split" in refused("preview", model=model(), data=path, eval_data=path)


def test_only_the_completion_of_a_prompt_with_turns_is_trained(model, preview):
    row = {"prompt": [*GOOD, user("More")], "completion": [assistant("Yes.")]}
    assert chats.trained(model(), preview([row])) == ["Yes.</s>"]


def test_train_on_last(model, preview):
    rows = [chat(*GOOD, user("More"), assistant("Yes."), user("Bye"))]
    (last,) = preview(rows, train_on="last")
    assert last.ids == preview(rows)[0].ids and chats.trained(model(), [last]) == ["Yes.</s>"]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": "0.0"}, {"loss_weight": 0.0}, {"train": False}, {"Label": "False"}],
    ids=str,
)
@pytest.mark.parametrize("train_on", ["response", "last", "all"])
def test_what_is_marked_is_never_trained(model, preview, mark, train_on):
    rows = [
        chat(user("a"), assistant("WRONG", **mark), *GOOD),
        chat(*GOOD[:1], assistant("WRONG")) | mark,
    ]
    found = preview(rows, train_on=train_on)
    text = "".join(chats.trained(model(), found))
    assert len(found) == 1 and "Hello." in text and "WRONG" not in text
    assert "1 skipped: marked as not to be trained (row 2)" in preview.last.err


def test_a_label_is_no_mark_when_it_is_trained_or_a_class(model, preview):
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False, 0)]
    assert len(preview(rows[:2])) == 1
    trained = chats.trained(model(), preview(rows, response_template="{label}"))
    assert trained == ["true</s>", "false</s>", "0</s>"]
    assert len(preview([{"text": "a", "label": False}])) == 1


def test_all_that_is_not_used_is_named(preview):
    rows = [
        chat(*GOOD, source="web"),
        chat(*GOOD, source="web", notes="x"),
        chat(user("Hi") | {"mood": "glad"}, assistant("Hello.")),
    ]
    preview(rows)
    for pattern in (
        "not used: source",
        r"column 'notes'.*\(row 2",
        r"field 'mood'.*\(row 3",
    ):
        assert re.search(pattern, preview.last.err)


def test_an_object_is_trained_as_its_json_with_numbers_as_written(model, preview, tmp_path):
    answer = '{"price": 1.50, "far": [1e400, -0.0], "vet": null, "town": "Köln"}'
    (path := tmp_path / "a.jsonl").write_text(f'{{"question": "a", "answer": {answer}}}', "utf-8")
    assert preview(path) == preview([{"question": "a", "answer": answer}])
    assert chats.trained(model(), preview(path, response_template="{answer}")) == [answer + "</s>"]


def test_a_binary_column_is_its_text(model, preview, refused, tmp_path):
    path = as_parquet(tmp_path / "a", [{"question": b"Where?", "answer": "Köln".encode()}])
    assert preview(path) == preview([{"question": "Where?", "answer": "Köln"}])
    as_parquet(path, [{"question": b"Where?", "answer": b"\xff"}])
    assert "row 1: a binary cell" in refused("preview", model=model(), data=path)


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        (assistant(None, tool_calls=[{"function": {"arguments": "{}"}}]), "has no name"),
        (assistant(None, function_call={"name": "f", "arguments": '{"a": '}), "no JSON object"),
        (assistant(None, tool_calls=[{"name": "f", "params": {"a": 1}}]), "['params']"),
        (user([{"type": "image_url", "image_url": "a.png"}]), "other than text"),
        (user("a") | {"tool_calls": [chats.call({})]}, "Give them to the assistant"),
    ],
)
def test_a_turn_that_would_lose_content_is_refused(model, refused, tmp_path, turn, named):
    data = tiny.write_rows(tmp_path / "a.jsonl", [chat(*GOOD), chat(*GOOD, turn)])
    message = refused("preview", model=model(), data=data, chat_template="tools")
    assert "row 2" in message and named in message


@pytest.mark.parametrize("template", ["chatml", "unstable"])
@pytest.mark.parametrize("opening", [[assistant("Welcome.")], GOOD], ids=["greeting", "exchange"])
def test_chats_that_open_alike_are_still_held_out(preview, tmp_path, opening, template):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATES[template])
    rows = [chat(*opening, user(f"Order {n}?"), assistant("Sent.")) for n in range(40)]
    each = len(preview(rows, eval_fraction=0.2, chat_template="t.jinja", system="S")) // 40
    held = int(re.search(r"held out +(\d+)", preview.last.err)[1])
    assert 4 * each <= held <= 12 * each and held % each == 0


@pytest.mark.parametrize("role", [{}, {"role": None}, {"role": ""}])
def test_a_turn_with_no_role(model, refused, tmp_path, role):
    data = tiny.write_rows(tmp_path / "a.jsonl", [chat(role | {"content": "a"}, assistant("b"))])
    assert "names no role" in refused("preview", model=model(), data=data)
