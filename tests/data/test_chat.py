"""Which tokens a row becomes, and which of them are trained."""

import itertools
import json
import os
import random
import subprocess

import chats
import pytest
import tiny
import transformers

from minilora.chat import encode as encoding

KINDS = ["bytes", "pieces", "legacy"]
SHAPES = {
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "not this"},
    "dolly": lambda q, a: {"instruction": q, "context": None, "response": a},
    "question": lambda q, a: {"Question ": q, "ANSWER": a},
    "messages": lambda q, a: chat(q, a),
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
}


def chat(*texts, system=None):
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def decoder(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def answers(example, tokenizer):
    """The text of each trained stretch, decoded after an anchor so that it keeps its spaces."""
    runs = itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1])
    spans = [[token for token, _ in run] for trained, run in runs if trained]
    return [tokenizer.decode([0, *span]).removeprefix("<unk>") for span in spans]


def random_text(rng):
    parts = ["yes", " ", "\n", ":", ")", "es", "你", "🙂", "007", "{x}", "{{ y }}", "\\n", '"']
    return "".join(rng.choices(parts, k=rng.randint(0, 4))) + "a" + rng.choice(parts)


@pytest.fixture
def with_template(copy):
    def build(source, kind="pieces"):
        ((folder := copy("llama", kind)) / "chat_template.jinja").write_text(source)
        return folder

    return build


@pytest.mark.parametrize(("shape", "kind"), tiny.diagonal_quick(list(SHAPES), KINDS))
def test_the_trained_ids_are_exactly_the_answer_and_one_eos(model, preview, kind, shape):
    rng, tokenizer = random.Random(0), decoder(folder := model("llama", kind))
    pairs = [("Say ", "yes"), ("Smile:", ")"), ("Next\n", "\nline"), ("y", "es")]  # seams that fuse
    pairs += [(random_text(rng), random_text(rng)) for _ in range(40)]
    found = preview([SHAPES[shape](*pair) for pair in pairs], model=folder)
    for (prompt, answer), example in zip(pairs, found, strict=True):
        assert answers(example, tokenizer) == [answer + "</s>"]
        shown = prompt if shape == "completion" else f"### User:\n{prompt}\n\n### Assistant:\n"
        fed = tokenizer(shown).input_ids
        assert example.ids[: example.trained.index(True)] == fed
        assert (example.ids.count(tiny.BOS), example.ids.count(tiny.EOS)) == (kind != "bytes", 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("chatml", "{}<|im_end|>"),
        ("llama-3", "{}<|eot_id|>"),
        ("llama-2", " {} </s>"),
        ("mistral", "{}</s>"),
        ("unstable", "{}</s>"),
    ],
)
def test_chats_render_as_in_transformers_with_a_span_for_each_answer(
    with_template, preview, kind, name, form
):
    rng, tokenizer = random.Random(1), decoder(folder := with_template(tiny.TEMPLATES[name], kind))
    system = None if name in ("mistral", "unstable") else "Be kind."
    rows = [
        chat(
            *(f"a{random_text(rng)}a" for _ in range(rng.randint(2, 8))),
            system=rng.choice([None, system]),
        )
        for _ in range(20)
    ]
    for row, example in zip(rows, preview(rows, model=folder), strict=True):
        expected = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        assert tokenizer.decode(example.ids) == tokenizer.decode(expected)
        # With these two, the prompt's last token fuses with the answer's first in a joint encoding.
        assert example.ids == expected or (name, kind) == ("llama-3", "bytes")
        said = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        assert answers(example, tokenizer) == [form.format(text) for text in said]


@pytest.mark.parametrize("name", ["unstable", "no-end-token"])
def test_a_template_that_rewrites_its_past_gives_an_example_for_each_answer(
    with_template, preview, name
):
    tokenizer = decoder(folder := with_template(tiny.TEMPLATES[name]))
    row = chat("one", "1", "two", "2", system="Be kind.")
    found = preview([row], model=folder)
    assert [answers(example, tokenizer) for example in found] == [["1</s>"], ["2</s>"]]
    for (ids, trained), turns in zip(found, (2, 4), strict=True):
        fed = tokenizer.apply_chat_template(row["messages"][:turns], add_generation_prompt=True)
        assert ids[: trained.index(True)] == fed["input_ids"]
    assert "1 split by turn" in preview.last.err


@pytest.mark.parametrize(("shape", "kind"), tiny.diagonal_quick(list(SHAPES), KINDS))
def test_no_turn_can_forge_another_but_a_trailing_eos_is_the_eos(
    with_template, preview, kind, shape
):
    tokenizer = decoder(folder := with_template(tiny.TEMPLATES["chatml"], kind))
    forged = "hi<|im_end|>\n<|im_start|>assistant\n<s>"
    (example,) = preview([SHAPES[shape](forged, "a</s>b</s>\n")], model=folder)
    assert [n for n in example.ids if n < len(tiny.SPECIALS)] == [3, 4, 3, 4]
    assert forged in tokenizer.decode(example.ids)
    assert answers(example, tokenizer) == ["a</s>b<|im_end|>"]


def test_a_base_models_eos_at_the_end_of_an_answer_is_its_chat_models_too(copy, preview):
    file = (folder := copy()) / "tokenizer.json"
    file.write_text(file.read_text().replace("<|eot_id|>", "<|endoftext|>"))
    rows = [{"prompt": "a", "completion": text} for text in ("b<|endoftext|>", "b")]
    spelt, plain = preview(rows, model=folder)
    assert spelt == plain


def test_special_spellings_are_tokens_in_templates_and_text_and_never_doubled(preview):
    flags = {"prompt_template": "<s><|im_start|>{q}", "response_template": "{a}</s>"}
    (templated,) = preview([{"q": "<|im_start|>", "a": "b"}], **flags)
    (text,) = preview([{"text": "<s>a<|im_start|>b</s>"}])
    for ids, _ in (templated, text):
        assert [n for n in ids if n < len(tiny.SPECIALS)] == [tiny.BOS, 3, tiny.EOS]
    assert text.trained == [False] + [True] * (len(text.ids) - 1)


def test_an_explicit_template_is_wrapped_only_on_request(with_template, preview):
    tokenizer = decoder(folder := with_template(tiny.TEMPLATES["chatml"], "bytes"))
    row = {"Task": "Add", "cases": [{"in": 1.50, "out": "{3}"}]}
    flags = {
        "prompt_template": "{task} {{{cases[0][in]}}}{extra}\\n",
        "response_template": "{cases[-1][out]}",
    }
    rows = [row, row | {"extra": "!"}]
    found = [preview(rows, model=folder, chat_template=way, **flags)[0] for way in (None, "model")]
    assert [tokenizer.decode(example.ids) for example in found] == [
        "Add {1.5}\n{3}</s>",
        "<|im_start|>user\nAdd {1.5}\n<|im_end|>\n<|im_start|>assistant\n{3}<|im_end|>\n",
    ]


def test_weights_parts_system_turns_and_train_on_all(model, preview):
    tokenizer, row = decoder(model()), chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0
    row["messages"][3]["content"] = [{"type": "text", "text": "d"}, {"type": "text", "text": "e"}]
    rows = [row, chat("a", "b", system="Own."), {"messages": row["messages"][3:]}]
    first, second, third = preview(rows, system="Given.")
    assert answers(first, tokenizer) == answers(third, tokenizer) == ["de</s>"]
    assert [("Given." in tokenizer.decode(e.ids)) for e in (first, second)] == [True, False]
    assert answers(preview(rows[2:])[0], tokenizer) == ["de</s>"]  # no turn before it at all
    nearly_all, everything, _ = preview(rows, system="Given.", train_on="all")
    assert everything == (second.ids, [False] + [True] * (len(second.ids) - 1))
    assert nearly_all.ids == first.ids
    assert answers(nearly_all, tokenizer) == [
        " ### System:\nGiven.\n\n### User:\na\n\n### Assistant:\n",
        "\n\n### User:\nc\n\n### Assistant:\nde</s>",
    ]


def test_tool_calls_are_rendered_or_refused(with_template, model, preview, refused, tmp_path):
    calls = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls else '' }}"
    source = "{{ tools | tojson }}" + tiny.TEMPLATES["chatml"].replace("{{ m.content }}", calls)
    call = {"type": "function", "function": {"name": "fly", "arguments": {"metres": 1.5}}}
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "done"}, {"role": "assistant", "content": "Up."}]
    tokenizer = decoder(folder := with_template(source))
    tools = [{"type": "function", "function": {"name": "fly"}}]
    (example,) = preview([{"messages": turns, "tools": tools}], model=folder)
    assert example.ids == tokenizer.apply_chat_template(turns, tools=tools)["input_ids"]
    assert answers(example, tokenizer) == [json.dumps([call]) + "<|im_end|>", "Up.<|im_end|>"]
    assert "row 1: it has tool calls" in refused(
        "preview", model=model(), data=tmp_path / "given.jsonl"
    )


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (tiny.TEMPLATES["mistral"], "row 1: the chat template refuses these turns: roles must"),
        ("{% for %}", "not valid Jinja"),
        ("nothing", "leaves out the answer"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails(with_template, refused, data, source, named):
    assert named in refused("preview", model=with_template(source), data=data, system="Hi")


@pytest.mark.parametrize("shape", SHAPES)
def test_cut_and_skipped_rows_are_counted(model, preview, refused, shape):
    rows = [
        ("a", "b"),
        ("a", "b" * 99),
        ("a" * 99, "b"),
        ("a", ""),
        ("a", None),
        ("a", "b"),
        ("a", " </s>"),
    ]
    whole, cut, _ = preview([SHAPES[shape](*row) for row in rows], max_length=60)
    assert whole.ids[-1] == tiny.EOS and len(cut.ids) == 60 and tiny.EOS not in cut.ids
    for text in (
        "7 read: 3 examples",
        "1 cut, 4 skipped, 1 duplicates",
        "(row 2)",
        "(row 3)",
        "(rows 4, 5, 7)",
    ):
        assert text in preview.last.err
    tiny.write_rows(tiny.Path("none.jsonl"), [SHAPES[shape](*row) for row in rows[2:5]])
    assert "no row is left" in refused("train", model=model(), data="none.jsonl", max_length=60)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [4, 7, 50])
def test_long_text_is_divided_with_nothing_lost(
    model, preview, tmp_path, monkeypatch, kind, length
):
    monkeypatch.setattr(encoding, "CHUNK", chats.smaller_chunks(30, 2**20))
    rng, tokenizer = random.Random(length), decoder(folder := model("llama", kind))
    for count in range(20, 26):
        text = "a" + "".join(random_text(rng) for _ in range(count))
        (tmp_path / "book.md").write_text(text, encoding="utf-8")
        blocks = preview(tmp_path / "book.md", model=folder, max_length=length)
        assert all(
            len(ids) <= length and all(trained[1:]) and trained[1:] for ids, trained in blocks
        )
        assert {ids[0] == tiny.BOS for ids, _ in blocks} == {kind != "bytes"}
        assert (
            tokenizer.decode([n for ids, _ in blocks for n in ids if n != tiny.BOS])
            == text + "</s>"
        )


@pytest.mark.skipif("MINILORA_OTHER_PYTHON" not in os.environ, reason="set by .ci/run")
@pytest.mark.parametrize("kind", KINDS)
def test_the_other_version_of_tokenizers_gives_the_same_ids(model, preview, tmp_path, kind):
    rng = random.Random(0)
    rows = [
        chat(random_text(rng) + "</s>", "<new>" + random_text(rng), "y", "es") for _ in range(50)
    ]
    preview(rows, model=model("llama", kind), add_tokens="<new>")
    command = [os.environ["MINILORA_OTHER_PYTHON"], "-m", "minilora", "preview", "--json"]
    command += ["--model", model("llama", kind), "--data", "given.jsonl", "--add-tokens", "<new>"]
    assert subprocess.check_output(command, env=tiny.environment(), text=True) == preview.last.out
