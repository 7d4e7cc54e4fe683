import json
import random

import pytest
import tiny
import transformers

from minilora.chat.tokenizer import Tokenizer, load_tokenizer


def test_vocab_and_merges_as_opt_has_them(tmp_path):
    model = tiny.tokenizer_spec("bytes")["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    merges = "".join(f"{a} {b}\n" for a, b in model["merges"])
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")
    end = {"__type": "AddedToken", "content": "</s>"}
    about = {"add_bos_token": True, "bos_token": end, "eos_token": end, "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(about | {"pad_token": None}))
    ours, text = load_tokenizer(tmp_path), "yes yes:) 你</s>\n\n"
    expected = transformers.GPT2Tokenizer.from_pretrained(tmp_path)(text).input_ids
    assert ours.encode(ours.bos + text) == expected and expected[0] == tiny.EOS
    ours.save(tmp_path / "saved", None)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(text).input_ids == expected
    )


def test_truncation_and_padding_left_in_the_file_are_not_obeyed(copy):
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 30}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    folder = copy("llama", "bytes")
    tiny.edit_json(folder / "tokenizer.json", truncation=cut, padding=pad | {"pad_token": "<unk>"})
    assert len(load_tokenizer(folder).encode("abcdfg")) == 6


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "single_word"])
def test_encoding_in_stretches_equals_encoding_whole(kind, flag):
    spec, rng = tiny.tokenizer_spec(kind), random.Random(0)
    spec["added_tokens"][3][flag] = True
    tokenizer = Tokenizer(spec, {})
    parts = ["yes", " ", "\n", "<s>", "<|im_start|>", tokenizer.escape("</s>"), "<"]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 9))) for _ in range(300)]
    for text in texts:
        assert tokenizer.encode_exchange(text, "") == (tokenizer.encode(text), [])


def test_the_default_of_several_templates_and_the_file_that_beats_it(tmp_path):
    listed = [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]
    tiny.write_tokenizer(tmp_path, chat_template=listed)
    assert load_tokenizer(tmp_path).chat_template == "b"
    (tmp_path / "chat_template.jinja").write_text("c")
    assert load_tokenizer(tmp_path).chat_template == "c"


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("tokenizer.model", "", "save_pretrained"),
        ("tokenizer.json", '{"a": 1}', "damaged"),
        ("x", "", "--tokenizer"),
    ],
)
def test_an_unusable_tokenizer_is_refused_and_another_can_stand_in(
    copy, model, cli, refused, name, content, named
):
    ((folder := copy()) / "tokenizer.json").unlink()
    (folder / name).write_text(content)
    assert named in refused("preview", model=folder)
    assert cli("preview", model=folder, tokenizer=model()).out == cli("preview", model=model()).out
