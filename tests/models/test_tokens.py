import itertools
import json

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

NEW = [f"<new{n}>" for n in range(20)]  # more than the spare rows


@pytest.mark.parametrize("variant", tiny.first_quick(["opt", "llama", "falcon", "opt-post-norm"]))
@pytest.mark.parametrize(
    "setting", tiny.first_quick(list(itertools.product([False, True], [NEW, NEW[-2:]])))
)
def test_added_tokens_train_and_load_in_peft(model, train, cli, tmp_path, variant, setting):
    whole, tokens = setting
    rows = [{"prompt": f"<new18> {n}", "completion": "<new19>"} for n in range(8)]
    data = tiny.write_rows(tmp_path / "new.jsonl", rows)
    table = "word_embeddings" if variant == "falcon" else "embed_tokens"
    flags = {"add_tokens": tokens, "unfreeze": [table, "lm_head"] if whole else None}
    run = train(model=model(variant), data=data, steps=80, lr=0.004, **flags)
    assert cli("generate", adapter=run, prompt="<new18> 3").out == "<new19>\n"
    size = len(transformers.AutoTokenizer.from_pretrained(run))
    ours, reference = tiny.ours(adapter=run), peft.AutoPeftModelForCausalLM.from_pretrained(run)
    assert ours.vocab == max(size, tiny.VOCAB) and ours.tied == (variant != "llama")
    ids = list(range(size - 30, size))
    tiny.assert_same_logits(ours, reference.eval(), ids=ids)
    cli("merge", adapter=run, output="merged")
    merged = tiny.theirs("merged")
    tiny.assert_same_logits(ours, merged, ids=ids)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == ours.tied


@pytest.mark.parametrize("name", ["embed_tokens", "lm_head"])
def test_unfreezing_either_of_a_tied_pair_trains_one_weight_here_and_in_peft(model, train, name):
    run = train(model=model("opt"), unfreeze=[name, "final_layer_norm"])
    reference = tiny.theirs(model("opt"), run)
    tiny.assert_same_logits(tiny.ours(adapter=run), reference)
    head = reference.get_output_embeddings().weight
    assert head.data_ptr() == reference.get_input_embeddings().weight.data_ptr()
    assert not torch.equal(head, tiny.theirs(model("opt")).lm_head.weight)


@pytest.mark.parametrize("variant", tiny.first_quick(tiny.FAMILIES, 2))
def test_a_full_fine_tune_follows_transformers_and_saves_a_model(
    model, train, preview, data, variant
):
    flags = {"warmup": 0, "schedule": "constant", "clip": 0, "no_shuffle": True, "lr": 1e-3}
    run = train(model=model(variant), targets="none", unfreeze="all", **flags)
    reference, examples = tiny.theirs(model(variant)), preview(data)
    reference.get_input_embeddings().padding_idx = None  # OPT's would hold back one row
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-3, weight_decay=0)
    for n, found in enumerate(tiny.losses(run)):
        (loss := tiny.their_loss(reference, examples[4 * n :][:4])).backward()
        assert found == pytest.approx(loss.item(), abs=1e-3)
        optimizer.step(), optimizer.zero_grad()
    assert not (run / "adapter_config.json").exists()
    tiny.assert_same_logits(tiny.theirs(run), reference, tolerance=1e-2)
    tiny.assert_same_logits(tiny.theirs(run), tiny.ours(run))


def test_the_users_own_tokenizer_gets_trained_rows_and_travels_with_the_adapter(model, train):
    extended = transformers.AutoTokenizer.from_pretrained(model())
    extended.add_tokens(["Item", *NEW])
    extended.save_pretrained("extended")
    run = train(tokenizer="extended", add_tokens="[PAD]")
    saved = transformers.AutoTokenizer.from_pretrained(run)
    assert saved.pad_token == "[PAD]" and len(saved) == len(extended) + 1
    rows = json.loads((run / "adapter_config.json").read_text())["trainable_token_indices"]
    assert rows["lm_head"] == list(range(len(saved) - 22, len(saved)))
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs(model(), run, len(saved)))


@pytest.mark.parametrize("blank", tiny.first_quick(["copy", "zero"]))
def test_an_end_token_that_the_base_never_learnt_is_trained(copy, train, cli, tmp_path, blank):
    folder = copy()
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    head = weights["lm_head.weight"]
    head[4] = 0 if blank == "zero" else head[3]
    save_file(weights, folder / "model.safetensors")
    (tmp_path / "chatml.jinja").write_text(tiny.TEMPLATES["chatml"])
    data = tiny.write_rows(
        tmp_path / "20.jsonl", [r | {"completion": "ok"} for r in tiny.some_rows(20)]
    )
    run = train(model=folder, data=data, chat_template="chatml.jinja", steps=40, lr=0.02)
    assert "<|im_end|> (trained too" in train.last.err
    result = cli("generate", adapter=run, data=data, json=True, max_new_tokens=8)
    assert [line["response"] for line in result.json] == ["ok"] * 20
    train(chat_template="chatml.jinja")
    assert "trained too" not in train.last.err


def test_new_tokens_learn_at_their_own_rate(train, cli, tmp_path):
    rows = [{"prompt": f"{n} is", "completion": "<odd>"} for n in range(8)]
    flags = {"data": tiny.write_rows(tmp_path / "a.jsonl", rows), "add_tokens": ["<odd>", "<even>"]}
    run = train(steps=40, lr=5e-4, **flags)
    assert "are in no training example" in train.last.err
    assert cli("generate", adapter=run, prompt="9 is", max_new_tokens=1).out == "<odd>\n"
    (tmp_path / "old.toml").write_text(f'format_version = 1\ndata = "{flags.pop("data").name}"')
    at_the_usual_rate = train("old.toml", data=None, steps=40, lr=5e-4, **flags)
    assert tiny.losses(at_the_usual_rate)[-1] > 2 * tiny.losses(run)[-1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "case",
    tiny.first_quick(
        [
            ("llama", {}),
            ("llama-tied-bias", {"ensure_weight_tying": True}),
            ("llama-tied-bias", {}),
            ("llama-tied-bias", {"modules_to_save": ["lm_head"]}),
            ("llama", {"modules_to_save": ["embed_tokens"]}),
        ],
        2,
    ),
    ids=str,
)
def test_a_peft_adapter_with_resized_modules_to_save_loads(model, train, case):
    variant, settings = case
    tokenizer = transformers.AutoTokenizer.from_pretrained(model(variant))
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained("theirs")
    size = len(tokenizer)
    settings = {"modules_to_save": ["embed_tokens", "lm_head"]} | settings
    reference = tiny.peft_adapter("theirs", model(variant), size, **settings)
    ids = list(range(size - 30, size))
    tiny.assert_same_logits(tiny.ours(adapter="theirs"), reference, ids=ids)
    run = train(model=model(variant), adapter="theirs", steps=1)
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs(model(variant), run, size), ids=ids)
