import io
import json

import pytest
import tiny
import torch

import minilora
from minilora.core.cache import Cache
from minilora.models.generate import next_tokens

PROMPTS = ["yes: the tall oak", "a", "yes: the tall oak by the river bank", "yes: the", "a"]


def greedy(folder, prompt, count):
    tokenizer, reference = (
        tiny.transformers.AutoTokenizer.from_pretrained(folder),
        tiny.theirs(folder),
    )
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    spare = list(range(len(tokenizer), tiny.VOCAB))
    made = reference.generate(ids, max_new_tokens=count, do_sample=False, suppress_tokens=spare)
    return made[0, ids.shape[1] :].tolist(), tokenizer


@pytest.mark.parametrize("variant", tiny.VARIANTS)
@torch.no_grad()
def test_cached_logits_match_transformers_past_the_window(model, variant):
    ours, ids = tiny.ours(model(variant)), tiny.random_ids(40)
    cache = Cache([ids[:11]], 40, ours.device)
    hidden = [ours(cache.ids, cache)]
    for token in ids[11:]:
        cache.advance({0: token})
        hidden.append(ours(cache.ids, cache))
    expected = tiny.logits(tiny.theirs(model(variant)), ids)
    torch.testing.assert_close(ours.lm_head(torch.cat(hidden)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", tiny.first_quick([*tiny.FAMILIES, "falcon-rw"]))
def test_each_row_of_a_batch_gets_what_it_gets_alone_and_any_stop_id_ends_it(
    copy, cli, tmp_path, variant
):
    folder = copy(variant, "bytes")
    stops = [greedy(folder, prompt, 12)[0][place] for prompt, place in ((PROMPTS[0], 3), ("a", 6))]
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[*stops, tiny.EOS])
    tiny.edit_json(folder / "tokenizer_config.json", eos_token=...)  # or plain tokens are no stops
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    found = cli(
        "generate", model=folder, data=data, json=True, max_new_tokens=12, batch_size=4
    ).json
    assert [line["prompt"] for line in found] == PROMPTS
    for prompt, line in zip(PROMPTS, found, strict=True):
        ids, tokenizer = greedy(folder, prompt, 12)
        expected = tokenizer.decode([n for n in ids if n not in (*stops, tiny.EOS)])
        assert line["response"] == expected
        assert (
            cli("generate", model=folder, prompt=prompt, max_new_tokens=12).out == expected + "\n"
        )


@pytest.mark.parametrize("kind", ["bytes", "pieces", "legacy"])
def test_streamed_pieces_join_to_the_text_with_no_broken_characters(model, kind):
    form = tiny.minilora.load(model("llama", kind), device="cpu").description.form
    text = "yes  你好 ye 🙂🙂 é\n\nyes"
    pieces = list(form.text_pieces(form.tokenizer.encode(text)))
    assert "".join(pieces) == text and len(pieces) > 10


def test_sampling_follows_temperature_and_top_p():
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20000, 4)
    for temperature, top_p, weights in (
        (1, 0.7, [0, 2, 0, 1]),
        (0.5, 1, [1, 25, 2.25, 6.25]),
        (1, 1e-9, [0, 1, 0, 0]),
    ):
        tokens = next_tokens(logits, temperature, top_p, [torch.default_generator] * 20000)
        shares = tokens.bincount(minlength=4) / 20000
        assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=0.015)


def test_the_seed_decides_a_sample(cli, model):
    flags = {"model": model(), "prompt": "a", "temperature": 1, "max_new_tokens": 20}
    first, again, other = (cli("generate", seed=seed, **flags).out for seed in (1, 1, 2))
    assert first == again != other


def test_the_length_limit(cli, refused, tmp_path):
    folder = tiny.write_model(tmp_path / "m", "opt", "bytes", max_position_embeddings=16)
    assert "has 20 tokens, and the model takes 16" in refused(
        "generate", model=folder, prompt="a" * 20
    )
    assert "The answer did not end" in cli("generate", model=folder, prompt="a" * 14).err
    assert "empty" in refused("generate", model=folder, prompt="")
    assert "at most 16" in refused("train", model=folder, max_length=17)


FORMATS = [
    {},
    {"system": 'Be "brief" 🙂.'},
    {"prompt_template": "<s>{{{{ Q }}}} 'x\" {prompt}\\nA: ", "response_template": "{completion}"},
    {"prompt_template": "Q: {prompt}", "chat_template": "chatml.jinja", "system": "Hi."},
]


@pytest.mark.parametrize("flags", FORMATS, ids=str)
def test_generate_and_the_merged_model_feed_the_training_prefix(
    train, cli, preview, data, monkeypatch, tmp_path, flags
):
    (tmp_path / "chatml.jinja").write_text(tiny.TEMPLATES["chatml"])
    run, (ids, trained) = train(**flags), preview(data, **flags)[0]
    (tmp_path / "chatml.jinja").unlink()
    prefix, prompt, fed = ids[: trained.index(True)], tiny.some_rows(1)[0]["prompt"], []
    cli("merge", adapter=run, output="merged")
    monkeypatch.setattr("minilora.models.generate.check_prompt", lambda ids, _: fed.append(ids))
    cli("generate", adapter=run, prompt=prompt, max_new_tokens=1)
    cli("generate", adapter=run, data=data, max_rows=1, max_new_tokens=1)
    cli("generate", model="merged", prompt=prompt, max_new_tokens=1)
    assert fed == [prefix] * 3
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained("merged")
    turn = [{"role": "user", "content": prompt}]
    assert tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"] == prefix
    assert "dict(" not in tokenizer.chat_template  # llama.cpp cannot run that
    stops = json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"]
    assert stops == ([4, tiny.EOS] if "chat_template" in flags else tiny.EOS)


def test_a_chat_remembers_its_turns_until_told_to_forget(cli, model, monkeypatch):
    fed = []
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/new\nthree\n"))
    monkeypatch.setattr(
        "minilora.commands.generate.stream",
        lambda loaded, ids, _: fed.append(loaded.tokenizer.decode(ids)) or "ok",
    )
    cli("generate", model=model())
    first = "<s> ### User:\none\n\n### Assistant:\n"
    second = first + "ok</s>\n\n### User:\ntwo\n\n### Assistant:\n"
    assert fed == [first, second, first.replace("one", "three")]


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "falcon-rw"])
def test_a_long_shared_start_is_read_once_for_all_batches(copy, variant):
    folder = copy(variant, "bytes")
    prompts = ["Be brief. " * 8 + end for end in ("", "a", "then b", "then c, and d", "e")]
    loaded = minilora.load(folder, device="cpu", dtype="fp32")
    read = []
    loaded.model.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0])))
    found = loaded.generate(prompts, max_new_tokens=6, batch_size=2)
    assert read[0] >= 79 and max(read[1:]) < 79
    assert found == [loaded.generate([prompt], max_new_tokens=6)[0] for prompt in prompts]
