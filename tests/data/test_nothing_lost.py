"""What a user wrote is trained, or the file is refused with the flags that settle it."""

import json
import random
import shlex
from pathlib import Path

import chats
import pytest
import tiny
from chats import TOOLS, assistant, call, chat, result, system, user

from minilora.chat import answers, jinja

CHATML = tiny.TEMPLATES["chatml"]
ROW = {"question": "Open?", "answer": "No"}
TURNS = [user("Open?"), assistant("No")]


@pytest.fixture
def folder(copy):
    folder = copy("llama", "bytes")
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


@pytest.fixture
def follow(cli, folder, tmp_path):
    """The rows are refused. It returns the text that each of the refusal's remedies gives."""

    def run(*rows):
        flags = {"model": folder, "data": tiny.write_rows(tmp_path / "a.jsonl", rows), "json": True}
        run.said = cli("preview", status=2, **flags).err
        remedies = [part.splitlines()[0] for part in run.said.split("add:\n")[1:]]
        found = [cli("preview", *shlex.split(words), **flags).json[-1] for words in remedies]
        return [chats.shown(folder, example.values()) for example in found]

    return run


def exchange(prompt, answer="No"):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n[[{answer}<|im_end|>]]\n"


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        ({"passage": "It shuts at noon."}, "It shuts at noon."),
        ({"text": "It shuts at noon."}, "It shuts at noon."),
        ({"source_code": "open = 0"}, "open = 0"),
        ({"target_language": "French"}, "French"),
        ({"options": ["Yes", "No"]}, '["Yes", "No"]'),
        ({"answer_choices": "Yes or No"}, "Yes or No"),
        ({"A": 4, "B": 6}, "4\n6"),
        ({"is_correct": False}, "false"),
    ],
    ids=str,
)
def test_a_column_that_could_matter_is_used_or_left_out_by_a_flag(
    follow, preview, folder, columns, text
):
    assert follow(ROW | columns) == [exchange("Open?")]
    assert follow(ROW | dict.fromkeys(columns, ""), ROW | columns) == [exchange("Open?")]
    assert "--prompt-template" in follow.said
    template = "\\n".join(f"{{{name}}}" for name in ["question", *columns])
    flags = {"model": folder, "prompt_template": template, "chat_template": "model"}
    assert chats.shown(folder, *preview([ROW | columns], **flags)) == exchange(f"Open?\n{text}")


def test_beside_a_chat_or_a_plain_text_too(follow):
    assert follow(chat(*TURNS, documents=[{"text": "Shut."}])) == [exchange("Open?")]
    assert follow({"text": "Open?", "target": "No"}) == ["O[[pen?</s>]]"]
    assert follow({"text": "Open?", "spam": 1})[-1] == "O[[pen?</s>]]"
    own = "<|im_start|>system\nA<|im_end|>\n"
    assert follow(chat(system("A"), *TURNS, system="B")) == [own + exchange("Open?")]


def test_a_prompt_template_keeps_the_reasoning(preview, folder):
    row = ROW | {"input": "Today", "hours": "Nine to five", "reasoning": "Late."}
    flags = {"prompt_template": "{question}\\n{input}\\n{hours}", "chat_template": "model"}
    found = chats.shown(folder, *preview([row], model=folder, **flags))
    assert found == exchange("Open?\nToday\nNine to five", "<think>\nLate.\n</think>\n\nNo")


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "a b", "Unnamed: 0": 3, "question_id": "q", "ticket": "T-17", "uuid": "abc"},
        {"source": "The shop's own page", "url": "https://example.org", "created_at": "1 May"},
        {"category": "opening hours", "score": 0.3, "metadata": {"by": "a model"}, "lang": "en"},
        {"chosen": "Sadly not.", "answer_2": "Nope", "gpt_response": "It is not.", "label": 3},
        {"text": "Q: Open? A: No", "asked_as": "Open?", "hint": "", "choices": []},
    ],
    ids=str,
)
def test_ids_sources_repeats_and_further_answers_refuse_nothing(preview, columns):
    assert preview([ROW | columns]) == preview([ROW])
    assert preview([chat(*TURNS) | columns]) == preview([ROW])


def test_an_adapter_brings_its_ignored_columns_and_generate_checks_too(train, cli, refused, model):
    data = tiny.write_rows(Path("a.jsonl"), [ROW | {"mood": "calm"}])
    assert "'mood'" in refused("generate", model=model(), data=data)
    run = train(data=data, ignore_columns="Mood")
    assert cli("generate", adapter=run, data=data, max_new_tokens=1).out


@pytest.mark.parametrize(
    "row",
    [
        chat(user("Open?"), assistant("No", reasoning_content="Late.")),
        chat(user("Open?"), assistant("<think>Late.</think>No", thinking="Late.")),
        ROW | {"Complex_CoT": "Late."},
        ROW | {"rationale": "Late."},
    ],
)
def test_reasoning_is_trained_where_the_template_has_no_place_for_it(preview, folder, row):
    (example,) = preview([row], model=folder)
    assert chats.shown(folder, example) == exchange("Open?", "<think>\nLate.\n</think>\n\nNo")


def test_a_system_text_or_tools_with_no_place_are_refused(folder, preview, refused):
    calls = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls else '' }}"
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    (folder / "chat_template.jinja").write_text(template.replace("{{ m.content }}", calls))
    rows = {"Be kind.": chat(system("Be kind."), *TURNS), "Tells the": chat(*TURNS, tools=TOOLS)}
    for text, row in rows.items():
        data = tiny.write_rows(Path("a.jsonl"), [row])
        assert "Add --chat-template tools" in refused("preview", model=folder, data=data)
        (example,) = preview(data, model=folder, chat_template="tools")
        assert text in chats.shown(folder, example)
    assert "no place for a system" in refused("generate", model=folder, prompt="a", system="Be")


def test_chats_after_completions_get_a_chat_format(train, cli, preview, refused, model):
    run = train()
    cli("merge", adapter=run, output="merged")
    rows = [chat(*TURNS, user("Later?"), assistant("Yes"))]
    assert preview(rows, adapter=run) == preview(rows, model="merged") == preview(rows)
    assert preview(rows, adapter=train(adapter=run, data="given.jsonl")) == preview(rows)
    assert "with no roles" in refused("evaluate", adapter=run, data="given.jsonl")
    # A pair of answers to such a prompt keeps the format that was learnt.
    pair = preview([{"prompt": "a:", "chosen": "b", "rejected": "c"}], adapter=run, objective="dpo")
    assert pair == preview([{"prompt": "a:", "completion": text} for text in "bc"])


def test_a_rendered_prompt_is_templated_once(follow):
    prompt = exchange("Open?").partition("[[")[0]
    assert follow({"prompt": prompt, "completion": "No"}) == [prompt + "[[No</s>]]"]


@pytest.mark.parametrize("name", ["split", "Subset"])
def test_a_column_of_splits_is_heeded(preview, train, cli, name):
    rows = tiny.some_rows(6)
    splits = ["train", "Test", "train", "validation", "", "dev"]
    data = tiny.write_rows(
        Path("a.jsonl"), [r | {name: s} for r, s in zip(rows, splits, strict=True)]
    )
    assert preview(data) == preview(rows[::2])
    assert "These are 4 rows" in cli("evaluate", adapter=train(data=data), data=data).out


@pytest.mark.parametrize("mark", ["loss", "kto_tag", "weight"])
@pytest.mark.parametrize("no", [0, "0", 0.0, False])
def test_a_zero_leaves_a_row_or_a_turn_out(preview, model, mark, no):
    assert preview([ROW | {mark: 1}, ROW | {"answer": "Shoo", mark: no}]) == preview([ROW])
    row = chat(user("a"), assistant("Shoo", **{mark: no}), *TURNS)
    assert chats.trained(model(), preview([row])) == ["No</s>"]


@pytest.mark.parametrize("mark", [{"weight": -1}, {"loss_weight": 0.01}, {"label": 0}, {"loss": 2}])
def test_a_mark_that_is_neither_yes_nor_no_is_refused(follow, mark):
    assert follow(ROW | mark) == [exchange("Open?")]
    assert follow(chat(user("Open?"), assistant("No", **mark))) == []
    assert f"its {next(iter(mark))} is" in follow.said


def test_a_part_of_the_type_tool_call_is_a_call(preview):
    value = json.dumps({"name": "forecast", "arguments": {"town": "Bray"}})
    parts = [{"type": "reasoning", "value": "Ask."}, {"type": "tool_call", "value": value}]
    same = assistant("", reasoning_content="Ask.", tool_calls=[call({"town": "Bray"})])
    rows = [chat(user("a"), turn, tools=TOOLS) for turn in (assistant(parts), same)]
    first, second = preview(rows, chat_template="tools")
    assert first == second


def long_chat(exchanges, seed=0):
    rng = random.Random(seed)
    turns = [system("S")]
    for n in range(exchanges):
        turns.append(user(f"q{n} "))
        for _ in range(rng.randint(0, 2)):
            turns += [assistant(None, tool_calls=[call({"n": n})]), result(f"r{n}")]
        turns.append(assistant(f"a{n}", weight=int(n == 0 or rng.random() < 0.8)))
    return chat(*turns, tools=TOOLS)


@pytest.mark.parametrize("limit", [None, 300])
@pytest.mark.parametrize("template", tiny.TEMPLATES)
def test_a_long_chat_gets_the_tokens_of_rendering_each_prompt_whole(
    preview, folder, monkeypatch, template, limit
):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATES[template])
    tiny.edit_json(folder / "config.json", max_position_embeddings=9000)
    flags = {"model": folder, "chat_template": "tools", "max_length": limit}
    rows = [long_chat(12, seed) for seed in range(2)]
    found = preview(rows, **flags)
    monkeypatch.setattr(answers, "FEW_ANSWERS", 10**6)
    assert found == preview(rows, **flags)


@pytest.mark.parametrize("limit", [None, 1024])
def test_the_turns_that_are_rendered_grow_in_line_with_a_chat(preview, folder, monkeypatch, limit):
    tiny.edit_json(folder / "config.json", max_position_embeddings=2**17)
    real, rendered = jinja.ChatTemplate.render, []

    def render(self, messages, **variables):
        rendered.append(len(messages))
        return real(self, messages=messages, **variables)

    monkeypatch.setattr(jinja.ChatTemplate, "render", render)
    row = long_chat(200)
    preview([row], model=folder, chat_template="tools", max_length=limit)
    assert sum(rendered) < 20 * len(row["messages"])
