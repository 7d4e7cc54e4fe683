"""What other programs need in order to serve a result, and the note when they cannot."""

import json
import shlex
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny

import minilora

NOTE = "take only plain LoRA as an adapter"
TURNS = [{"role": "user", "content": "yes or no"}]
# Its turns end in a token that is not the base's EOS, and whose name no server knows.
OWN_END = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|done|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)


class Unstated(minilora.LoRALinear):
    """It states no peft_settings, so it is saved in its own form."""


def note_in(printed):
    """The note's own line, and the line after it."""
    assert printed.count(NOTE) == 1
    lines = [*printed.splitlines(), ""]
    index = next(n for n, line in enumerate(lines) if NOTE in line)
    return lines[index], lines[index + 1].strip()


def settings_of(folder):
    return json.loads(Path(folder, "tokenizer_config.json").read_text())


def their_prompt(folder, turns=TURNS):
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    "flags",
    tiny.first_quick(
        [{"add_tokens": "<x>", "json": True}, {"unfreeze": ["input_layernorm", "lm_head"]}]
    ),
    ids=str,
)
def test_a_run_says_once_to_merge_and_its_command_works(train, cli, flags):
    run = train(eval_fraction=0.2, eval_every=1, save_every=1, **flags)
    _, command = note_in(train.last.err)
    assert NOTE not in train.last.out
    _, *words = shlex.split(command)
    cli(*words)
    tiny.assert_same_logits(tiny.theirs(f"{run}-merged"), tiny.ours(adapter=words[2]))


def test_rows_that_the_run_chose_to_train_count_too(train, copy):
    folder = copy()
    weights = tiny.load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["lm_head.weight"][tiny.EOS] = 0
    tiny.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    train(model=folder)
    assert NOTE in train.last.err


@pytest.mark.parametrize(
    "flags", [{}, {"quant": "nf4", "layers": 1}, {"targets": "none", "unfreeze": "all"}], ids=str
)
def test_plain_adapters_and_whole_models_get_no_note(train, flags):
    train(**flags)
    assert NOTE not in train.last.err


def test_a_custom_layer_is_merged_by_what_has_its_class(train):
    train(plugins={"layer": Unstated})
    assert not note_in(train.last.err)[1].startswith("minilora ")


@pytest.mark.parametrize(
    ("variant", "settings", "needed"),
    [
        ("llama", {"use_dora": True}, True),
        ("llama", {"modules_to_save": ["norm"]}, True),
        ("llama", {"alpha_pattern": {"q_proj": 5}}, True),
        ("llama-tied-bias", {"target_modules": ["lm_head"]}, True),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("llama", {"rank_pattern": {"q_proj": 2}}, False),
    ],
    ids=str,
)
def test_save_says_when_to_merge(model, capsys, variant, settings, needed):
    tiny.peft_adapter("theirs", model(variant), **settings)
    loaded = minilora.load(adapter="theirs", device="cpu")
    loaded.save("whole", merged=True)
    assert NOTE not in capsys.readouterr().err
    loaded.save("ours")
    assert (NOTE in capsys.readouterr().err) == needed


def test_frozen_tables_of_a_resized_vocabulary_count(model, capsys):
    tiny.peft_adapter("theirs", model(), vocab=tiny.VOCAB + 8)
    tiny.write_tokenizer(Path("theirs"))
    minilora.load(adapter="theirs", device="cpu").save("ours")
    assert NOTE in capsys.readouterr().err


def test_the_merged_tokenizer_names_the_token_that_ends_a_turn(train, cli):
    Path("own.jinja").write_text("{{ eos_token }}" + OWN_END)
    run = train(chat_template="own.jinja", add_tokens="<|done|>")
    cli("merge", adapter=run, output="merged")
    settings = settings_of("merged")
    assert settings["eos_token"] == "<|done|>"
    # The template still writes the EOS that it wrote in training.
    assert their_prompt("merged") == "</s>user:yes or no<|done|>assistant:"
    trained, merged = minilora.load(adapter=run), minilora.load("merged")
    (new_id,) = trained.tokenizer.encode("<|done|>")
    assert settings["added_tokens_decoder"][str(new_id)]["content"] == "<|done|>"
    assert merged.description.form.stops == [new_id, tiny.EOS]
    assert merged.encode(tiny.some_rows(2)) == trained.encode(tiny.some_rows(2))


@pytest.mark.parametrize(
    ("tokenizer", "template", "expected"),
    [
        ("pieces", "none", {"add_prefix_space": False}),
        ("pieces", "own.jinja", {"add_prefix_space": False, "add_bos_token": False}),
        ("legacy", "none", {}),  # This kind does put a space after BOS, as llama.cpp does.
        ("bytes", "own.jinja", {}),
    ],
    ids=str,
)
def test_a_server_is_told_to_add_nothing_to_the_templates_text(
    model, tokenizer, template, expected
):
    Path("own.jinja").write_text(tiny.TEMPLATES["chatml"])
    minilora.load(model("llama", tokenizer), chat_template=template).save("merged", merged=True)
    settings = settings_of("merged")
    found = {key: settings[key] for key in ("add_prefix_space", "add_bos_token") if key in settings}
    assert found == expected
    # transformers, which needs no telling, still encodes as the base does.
    load = tiny.transformers.AutoTokenizer.from_pretrained
    assert load("merged")("yes no") == load(model("llama", tokenizer))("yes no")


def test_plain_text_keeps_its_bos_and_its_space(train, cli, tmp_path):
    rows = tiny.write_rows(tmp_path / "text.jsonl", [{"text": f"yes {n}"} for n in range(8)])
    cli("merge", adapter=train(data=rows), output="merged")
    assert not {"add_prefix_space", "add_bos_token"} & settings_of("merged").keys()


@pytest.mark.parametrize(
    ("text", "prompt"), [("yes", "<s> yes"), (" yes", "<s> yes"), ("<unk>yes", "<s><unk>yes")]
)
def test_the_merged_template_gives_startswith_no_tuple(model, text, prompt):
    templates = {"prompt_template": "{prompt}", "response_template": "{completion}"}
    loaded = minilora.load(model(), trust_special_tokens=True, **templates)
    assert "startswith((" in loaded.description.form.source
    loaded.save("merged", merged=True)
    assert "startswith((" not in settings_of("merged")["chat_template"]  # llama.cpp refuses that
    assert their_prompt("merged", [{"role": "user", "content": text}]) == prompt


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


@contextmanager
def llama_server(*arguments):
    """Yields a function that sends a request to a server of our own, on a free loopback port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with opener.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    address = ["--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen([program("llama-server"), *address, "--threads", "1", *arguments])
    try:
        for _ in range(600):
            assert process.poll() is None, "llama-server refused the model"
            try:
                post("/tokenize", content="")
                break
            except OSError:
                time.sleep(0.1)
        yield post
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"system": "Be brief."},
        {"chat_template": "own.jinja", "add_tokens": "<|done|>"},
        {"prompt_template": "<s>Q: {prompt}", "response_template": "{completion}"},
    ],
    ids=str,
)
def test_llama_cpp_gets_the_prompt_and_stops(train, cli, tmp_path, flags):
    converter = program("convert_hf_to_gguf.py")
    program("llama-server")
    # The converter takes no spare rows from a tokenizer of this kind.
    vocab = len(tiny.tokenizer_spec("pieces")["model"]["vocab"])
    base = tiny.write_model(tmp_path / "base", vocab_size=vocab)
    rows = [{"prompt": f"yes {n}", "completion": "ok"} for n in range(16)]
    rows = tiny.write_rows(tmp_path / "ok.jsonl", rows)
    Path("own.jinja").write_text("{{ bos_token }}" + OWN_END)
    cli("merge", adapter=train(model=base, data=rows, steps=60, **flags), output="merged")
    subprocess.run([converter, "merged", "--outtype", "f32", "--outfile", "m.gguf"], check=True)

    turns = [{"role": "user", "content": "yes 3"}]
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained("merged")
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    with llama_server("--model", "m.gguf") as post:
        prompt = post("/apply-template", messages=turns)["prompt"]
        assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected
        reply = post("/v1/chat/completions", messages=turns, temperature=0, max_tokens=9)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("ok", "stop")
