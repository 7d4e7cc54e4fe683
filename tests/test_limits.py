"""Past a limit there is one message. Below it, what is cut is never tokenised."""

import gzip
import json
import tracemalloc

import pytest
import tiny
from chats import assistant, chat, smaller_chunks, user

from minilora.chat import encode, tokenizer
from minilora.system import disk

ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"


def repeated(start, step, times=64, shown="n.x"):
    loop = f"{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ {shown} }}}}"


TEMPLATES = {
    "loops": "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    "calls": "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(50) }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "output": "{% for a in range(9999) %}" + "a" * 9999 + "{% endfor %}",
    "kept output": "{% set x %}{% for a in range(9999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}",
    "sum": repeated("'a'", "n.x + n.x"),
    "tilde": repeated("'a'", "n.x ~ n.x"),
    "sum of lists": repeated("[1]", "n.x + n.x"),
    "nested lists": repeated("[1]", "[n.x, n.x]", shown="n.x | tojson"),
    "join": repeated("'ab'", "n.x | join(n.x)"),
    "join method": repeated("'ab'", "n.x.join(n.x)"),
    "replace": repeated("'aa'", "n.x.replace('a', n.x)"),
    "square": repeated("3", "n.x * n.x"),
    "product": "{{ 'a' * 10 ** 10 }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "center": "{{ 'a' | center(10000000000) }}",
    "ljust": "{{ 'a'.ljust(10000000000) }}",
    "indent": "{{ ('a\n' * 99999) | indent(99999) }}",
    "percent": "{{ '%9999999999s' % 'a' }}",
    "format": "{{ '{:>9999999999}'.format('a') }}",
    "deep": "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
    "long": "a" * 2**20,
}
SLOW = ("calls", "nested lists")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in TEMPLATES]
)
def test_a_template_past_a_limit(model, refused, data, tmp_path, name):
    (tmp_path / "t.jinja").write_text(TEMPLATES[name] + ECHO)
    assert "past a limit" in refused("preview", model=model(), data=data, chat_template="t.jinja")


@pytest.mark.parametrize(
    ("source", "named"), [("{% break %}", "not valid Jinja"), ("{{ '\\ud83d' }}", "surrogates")]
)
def test_faults_that_jinja_lets_through(model, refused, data, tmp_path, source, named):
    (tmp_path / "t.jinja").write_text(source + ECHO)
    assert named in refused("preview", model=model(), data=data, chat_template="t.jinja")


def test_gzip_is_refused_before_it_is_kept(model, refused, monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "ALWAYS_UNPACKED", 2**25)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 10**5) * 50)
    tracemalloc.start()
    message = refused("train", model=model(), data="a.jsonl.gz", max_rows=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "unpacks to more than 32 MiB" in message and peak < 2**25


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (chat(*[user("a"), assistant("b")] * 501), "more than 1,000 turns"),
        ({"conversation": [["a", "b"]] * 501}, "more than 1,000 turns"),
        ({"messages": "[" * 10**5}, "nested more than 64"),
        ({"messages": "[" * 99 + "]" * 99}, "nested more than 64"),
        ({"messages": "[{'a': 1}, " + "1, " * 10**6 + "]"}, "Store it as JSON"),
        ({"messages": json.dumps([user("a\ud83d")])}, "half of"),
        ({"messages": repr([user("a\ud83d")])}, "half of"),
    ],
    ids=range(7),
)
def test_a_row_past_a_limit(model, refused, tmp_path, row, named):
    data = tiny.write_rows(tmp_path / "a.jsonl", [row])
    assert named in refused("preview", model=model(), data=data)


@pytest.mark.parametrize("template", ["chatml", "unstable"])
def test_what_is_cut_is_not_tokenised_and_changes_no_token(
    preview, monkeypatch, tmp_path, template
):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATES[template])
    rows = [
        chat(user("a"), assistant("yes: " * 40_000)),
        chat(user("yes: " * 40_000), assistant("a")),
        chat(user("a"), assistant("b"), user("yes: " * 40_000)),
        chat(*[user("a question"), assistant("an answer")] * 100),
    ]
    flags = {"chat_template": "t.jinja", "system": "S", "max_length": 80}
    lengths = []
    real = tokenizer.Tokenizer.encode

    def watched(self, text):
        lengths.append(len(text))
        return real(self, text)

    monkeypatch.setattr(tokenizer.Tokenizer, "encode", watched)
    found = preview(rows, **flags)
    assert max(lengths) <= 2000 and "2 cut, 1 skipped" in preview.last.err
    monkeypatch.setattr(tokenizer, "USUAL_TOKEN", 10**6)
    assert preview(rows, **flags) == found and "2 cut, 1 skipped" in preview.last.err


def test_a_text_with_no_line_ends_goes_in_chunks(preview, monkeypatch):
    rows = [{"text": "yes es: " * 100}]
    expected = preview(rows)
    monkeypatch.setattr(encode, "CHUNK", smaller_chunks(30, 20))
    assert preview(rows) == expected
    assert max(map(len, encode.CHUNK.findall("a" * 500))) == 50


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**7},
        {"vocab_size": 10**12},
        {"head_dim": 10**9},
        {"intermediate_size": -1},
        {"num_attention_heads": 0},
        {"rms_norm_eps": "1e-5"},
    ],
    ids=str,
)
def test_a_models_declared_sizes(copy, refused, change):
    tiny.edit_json((folder := copy()) / "config.json", **change)
    ((name, value),) = change.items()
    assert f"{name} is {value!r}, but must be" in refused("train", model=folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"target_modules": r"(.*.*)*(.*)*X"}, "match no linear"),
        ({"target_modules": "(.*)" * 12 + r"\1\2\3\4\5\6\7\8\9\d"}, "timed out"),
        ({"rank_pattern": {"((a{999}){999}){999}": 4}}, "its repeats may"),
        ({"exclude_modules": "a" * 10**5}, "its length and"),
        ({"alpha_pattern": {"(": 4}}, "is no regular expression"),
        ({"rank_pattern": [1]}, "rank_pattern cannot be [1]"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_adapters_patterns(model, refused, monkeypatch, data, tmp_path, change, named):
    monkeypatch.setattr("minilora.files.peft_config.MAX_SECONDS", 0.2)
    tiny.peft_adapter("theirs", model())
    tiny.edit_json(tmp_path / "theirs/adapter_config.json", **change)
    assert named in refused("evaluate", adapter="theirs", data=data)


@pytest.mark.parametrize("depth", [99, 10**5])
def test_deep_nesting_in_settings(copy, refused, tmp_path, depth):
    nested = "[" * depth + "]" * depth
    ((folder := copy()) / "config.json").write_text(f'{{"a": {nested}}}')
    assert "nested" in refused("train", model=folder)
    for text in (f"data = {nested}", "a." * depth + "a = 1"):
        (tmp_path / "a.toml").write_text(text)
        assert "nested" in refused("train", "a.toml")


@pytest.mark.parametrize("flag", ["model", "adapter", "data", "output", "chat_template"])
def test_a_path_that_is_too_long(model, refused, flag):
    assert "no usable path" in refused("train", **{"model": model(), flag: "a" * 300})
    assert "a" * 300 in refused("train", **{"model": model(), flag: "new/sub/" + "a" * 300})


def test_too_few_epochs_for_a_step(model, data, refused):
    assert "rounds to no step" in refused("train", model=model(), data=data, epochs=1e-12)
