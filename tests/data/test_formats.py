"""Tools, first tokens, and the format that an adapter hands on to `generate` and to later runs."""

import json

import chats
import pytest
import tiny
import transformers
from chats import TOOLS, assistant, call, chat, result, system, user

import minilora
from minilora.commands import generate
from minilora.run import loaded

CHATML = tiny.TEMPLATES["chatml"]
# Its prompt closes the block of reasoning, unless thinking is switched on.
HYBRID = (
    CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
    ).removesuffix("{% endif %}")
    + "<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
)


@pytest.fixture
def with_template(copy):
    def build(source, kind="pieces"):
        tiny.edit_json(
            (folder := copy("llama", kind)) / "tokenizer_config.json", chat_template=source
        )
        return folder

    return build


@pytest.fixture
def fed(cli, monkeypatch):
    """The ids that a `generate` command feeds to the model."""
    prompts = []

    def record(model, batch, *rest):
        prompts.extend(batch)
        return iter([(0, tiny.EOS)])

    for module in (generate, loaded):
        monkeypatch.setattr(module, "new_tokens", record)

    def run(*words, **flags):
        cli("generate", *words, **flags)
        return prompts[-1]

    return run


def prompt_of(example):
    return example.ids[: example.trained.index(True)]


def flights(count):
    return [
        chat(system("Fly."), user(f"To {n}"), assistant(None, tool_calls=[call({"town": "a"})]))
        | {"tools": TOOLS}
        for n in range(count)
    ]


@pytest.mark.parametrize("source", [None, CHATML, tiny.TEMPLATES["mistral"]], ids=range(3))
def test_shared_tools_and_system_reach_every_way_to_generate(
    with_template, train, preview, cli, refused, fed, tmp_path, source
):
    folder = with_template(source)
    data = tiny.write_rows(tmp_path / "calls.jsonl", flights(4))
    if source != tiny.TEMPLATES["mistral"]:
        assert "--chat-template tools" in refused("train", model=folder, data=data)
    run = train(model=folder, data=data, chat_template="tools", steps=1)
    expected = prompt_of(preview(data, model=folder, chat_template="tools")[0])
    assert "Tells the weather" in chats.decode(folder, expected)
    assert fed(adapter=run, prompt="To 0") == expected
    bare = tiny.write_rows(tmp_path / "bare.jsonl", [{"question": "To 0"}])
    assert fed(adapter=run, data=bare) == expected
    other = chats.decode(folder, fed(adapter=run, prompt="To 0", system="Walk."))
    assert "Walk." in other and "Fly." not in other and "Tells the weather" in other

    minilora.load(adapter=run, device="cpu", dtype="fp32").save("again")
    cli("merge", adapter="again", output="merged")
    assert fed(model="merged", prompt="To 0") == expected
    theirs = transformers.AutoTokenizer.from_pretrained("merged")
    assert (
        theirs.apply_chat_template([user("To 0")], add_generation_prompt=True).input_ids == expected
    )


def test_what_only_some_rows_have_is_not_saved(model, train, fed, tmp_path):
    rows = [*flights(3), chat(system("Sail."), user("a"), assistant("b"))]
    run = train(data=tiny.write_rows(tmp_path / "a.jsonl", rows), chat_template="tools", steps=1)
    prompt = chats.decode(model(), fed(adapter=run, prompt="a"))
    assert prompt == "<s> ### User:\na\n\n### Assistant:\n"


def test_a_model_trained_to_reason_is_prompted_to(
    with_template, train, preview, cli, fed, tmp_path
):
    folder = with_template(HYBRID)
    rows = [chat(user("Why?"), assistant("So.", reasoning="Hm."))]
    (example,) = preview(rows, model=folder)
    assert chats.shown(folder, example).endswith("<think>[[Hm.</think>So.<|im_end|>]]\n")
    run = train(model=folder, data=tmp_path / "given.jsonl", steps=1)
    cli("merge", adapter=run, output="merged")
    assert (
        fed(adapter=run, prompt="Why?") == fed(model="merged", prompt="Why?") == prompt_of(example)
    )


def with_calls(arguments, before=""):
    calls = "{% for c in m.tool_calls or [] %}" + before + "{{ c.function.name }}" + arguments
    tools = "{% for t in tools %}{{ t.function.description }}{% endfor %}"  # It fails for None.
    return tools + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls + "{% endfor %}")


NINE = "{{ raise_exception('nine') if c.id | length != 9 }}"


@pytest.mark.parametrize(
    "source",
    [
        with_calls("{{ c.function.arguments | tojson }}"),
        with_calls("{{ '' + c.function.arguments }}"),
        with_calls("{{ c.function.arguments }}"),
        with_calls("{{ c.function.arguments | tojson }}", before=NINE),
        [
            {"name": "default", "template": CHATML},
            {"name": "tool_use", "template": with_calls("{{ c.function.arguments | tojson }}")},
        ],
    ],
    ids=["object", "string", "printed", "short ids", "second template"],
)
def test_each_template_gets_arguments_as_it_wants_them(with_template, preview, source):
    folder = with_template(source)
    written = call({}) | {"function": {"name": "pay", "arguments": '{"to":"Ré","sum":1.50}'}}
    turns = [user("a"), assistant(None, tool_calls=[written]), result("ok"), assistant("b")]
    found = preview([chat(*turns, tools=TOOLS), chat(user("a"), assistant("c"))], model=folder)
    expected = ['pay{"to": "Ré", "sum": 1.50}', "b", "c"]
    assert chats.trained(folder, found) == [text + "<|im_end|>" for text in expected]


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        ("m.content[:12]", 2, "no place for an answer"),
        ("m.content * 2", 2, "twice"),
        ("m.content if m.role != 'system' else ''", 2, "no place for a system turn"),
        ("m.content.replace('  ', ' ')", 0, "white space that the chat template changes"),
    ],
)
def test_no_template_changes_content_in_silence(
    with_template, cli, tmp_path, content, status, said
):
    folder = with_template(CHATML.replace("m.content", content))
    rows = [chat(system("Be kind."), user("Hi"), assistant("A long,  long answer."))]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    assert said in cli("preview", model=folder, data=data, status=status).err


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
@pytest.mark.parametrize("text", ["yes no", " yes", "\nyes", "Item 1"])
def test_every_format_starts_as_the_tokenizer_does(copy, preview, fed, tmp_path, kind, text):
    chats.add_tokens(folder := copy("llama", kind), ["Item"], special=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer(text).input_ids
    (plain,) = preview([{"text": text}], model=folder)
    (pair,) = preview([{"prompt": text, "completion": "!"}], model=folder)
    (filled,) = preview([{"a": text, "answer": "!"}], model=folder, prompt_template="{a}")
    (divided,) = preview([{"text": text + "!"}], model=folder, answer_after=text)
    assert plain.ids[:-1] == prompt_of(pair) == prompt_of(filled) == prompt_of(divided) == expected
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text}])
    assert fed(model=folder, prompt=text) == fed(model=folder, data=texts) == expected
    (turns,) = preview([{"question": text, "answer": "!"}], model=folder)
    assert prompt_of(turns) == tokenizer(f"### User:\n{text}\n\n### Assistant:\n").input_ids


def test_answer_after(model, train, preview, fed, tmp_path):
    texts = ["Q: a\nA: b\nQ: c\nA: d", "Q: e\nA: f</s>", "no marker", "Q: g\nA:"]
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    found = preview(data, answer_after="\\nA:")
    assert [chats.shown(model(), example) for example in found] == [
        "<s> Q: a\nA: b\nQ: c\nA:[[ d</s>]]",
        "<s> Q: e\nA:[[ f</s>]]",
    ]
    assert "for --answer-after (row 3)" in preview.last.err and "2 skipped" in preview.last.err
    run = train(data=data, answer_after="\\nA:", steps=1)
    typed = fed(adapter=run, prompt="Q: a\nA: b\nQ: c\nA:")
    assert typed == fed(adapter=run, data=data, max_rows=1) == prompt_of(found[0])


def test_trusted_special_tokens_are_tokens_also_in_generation(model, train, preview, fed, tmp_path):
    prompt = "<|im_start|>user\nHi<|im_end|>\n"
    rows = [{"prompt": prompt, "completion": "a<|eot_id|>b</s>"}]
    (example,) = preview(rows, trust_special_tokens=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model())
    assert example.ids == tokenizer(prompt + rows[0]["completion"]).input_ids
    run = train(data=tmp_path / "given.jsonl", trust_special_tokens=True, steps=1)
    assert fed(adapter=run, prompt=prompt) == prompt_of(example)


def test_a_new_special_token_is_its_id_unless_the_format_writes_it(copy, model, preview):
    chats.add_tokens(folder := copy(), ["<|YES|>", "<|turn|>"])
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="<|turn|>" + CHATML)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (example,) = preview([{"question": "<|turn|>", "answer": "<|YES|>"}], tokenizer=folder)
    yes, turn = tokenizer.convert_tokens_to_ids(["<|YES|>", "<|turn|>"])
    assert example.ids[len(prompt_of(example))] == yes and example.ids.count(turn) == 1


@pytest.mark.parametrize("through", ["adapter", "merged"])
def test_plain_text_chooses_no_chat_format(
    with_template, train, preview, cli, fed, tmp_path, through
):
    folder = with_template(CHATML)
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "Pumps run."}])
    first = {"adapter": train(model=folder, data=texts, steps=1), "model": folder}
    if through == "merged":
        cli("merge", output="merged", **first)
        first = {"model": "merged"}
    assert chats.decode(folder, fed(prompt="Pumps", **first)) == "<s> Pumps"
    data = tiny.write_rows(tmp_path / "chats.jsonl", [chat(user("Hi"), assistant("Hello."))])
    (expected,) = preview(data, model=folder)
    assert preview(data, **first) == [expected]
    assert fed(adapter=train(data=data, steps=1, **first), prompt="Hi") == prompt_of(expected)


def test_a_tokenizer_that_changes_text_is_reported_with_its_row(copy, preview):
    rows = [{"prompt": "a", "completion": "b c"}]
    preview(rows, model=(folder := copy("llama", "bytes")))
    assert "Warning" not in preview.last.err
    doubling = {"type": "Replace", "pattern": {"String": " "}, "content": "  "}
    tiny.edit_json(folder / "tokenizer.json", normalizer=doubling)
    preview(rows, model=folder)
    assert "this tokenizer changes" in preview.last.err and "(row 1)" in preview.last.err


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_learns_to_call_tools(smollm2, cli, tmp_path):
    towns = ["Cork", "Oslo", "Lima", "Pune", "Graz", "Kyoto", "Accra", "Perth"]
    asks = ["Weather in {}?", "Is it raining in {}?", "Do I need a coat in {}?", "How warm is {}?"]
    rows = [
        chat(
            user(ask.format(town)), assistant(None, tool_calls=[call({"town": town})]), tools=TOOLS
        )
        for town in towns
        for ask in asks
    ]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    flags = {"batch_size": 4, "lr": 1e-3, "epochs": 3, "eval_fraction": 0, "output": "run"}
    cli("train", model=smollm2, data=data, chat_template="tools", **flags)
    answer = cli("generate", adapter="run", prompt="Weather in Paris?").out.strip()
    made = json.loads(answer.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    assert made == {"name": "forecast", "arguments": {"town": "Paris"}}


def test_many_spelt_ends_and_starts_count_as_one(preview):
    """Taking them off one at a time would copy the text for each."""
    clean = preview([{"text": "Say yes"}])
    assert preview([{"text": "<s>" * 300_000 + "Say yes" + "</s> " * 300_000}]) == preview(
        [{"text": "<s>Say yes</s>"}]
    )
    assert clean[0].ids[-1] == preview([{"text": "Say yes</s>\n</s>"}])[0].ids[-1]
