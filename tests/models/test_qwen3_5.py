"""What is particular to Qwen3.5. Its variant in tiny.py is in all the families' tests too."""

import json
import random
import shutil

import chats
import pytest
import seeing
import tiny
import torch
import transformers
from chats import TOOLS, assistant, call, chat, result, user
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5

import minilora
from minilora.core.adapt import lora_layers, trainable
from minilora.core.batch import flatten
from minilora.core.cache import Cache
from minilora.fast.decode import cache_for
from minilora.models.load import skeleton
from minilora.system.hub import locate


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return seeing.write_model(tmp_path_factory.mktemp("qwen"), "qwen3_5")


def uneven_examples(prefix):
    """Rows of several chunks, which part inside the convolution's reach and at a chunk's edge."""
    examples = []
    for ids, trained in tiny.random_examples(random.Random(0), 3):
        examples.append(minilora.Example(tiny.random_ids(prefix) + ids, [False] * prefix + trained))
    for shared in (0, 1, 2, 64, 65):
        ids = examples[0].ids[:shared] + tiny.random_ids(3 + 30 * (shared % 5), seed=1 + shared)
        examples.append(minilora.Example(ids, [False] + [True] * (len(ids) - 1)))
    return examples


@pytest.mark.parametrize(("prefix", "checkpointing"), [(0, 0), (140, 0.5)])
def test_gradients_match_pefts_on_each_row_alone(qwen, tmp_path, prefix, checkpointing):
    reference = tiny.peft_adapter(tmp_path, qwen, modules_to_save=["conv1d", "norm"])
    examples = uneven_examples(prefix)
    expected = tiny.their_loss(reference, examples)
    expected.backward()
    ours = tiny.ours(adapter=tmp_path)
    ours.checkpointing = checkpointing
    loss = minilora.token_losses(ours, minilora.make_batch(examples)).mean()
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = {
        name.replace(".default.weight", "").replace("modules_to_save", "weight"): param.grad
        for name, param in reference.base_model.model.named_parameters()
        if param.requires_grad
    }
    found = {name: param.grad for name, param in trainable(ours).items()}
    torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-5)


def test_all_linear_is_pefts(qwen, tmp_path):
    reference = tiny.peft_adapter(tmp_path, qwen)
    minilora.add_lora(ours := tiny.ours(qwen))
    assert sorted(lora_layers(ours)) == sorted(reference.base_model.targeted_module_names)
    assert "model.layers.0.linear_attn.in_proj_a" in lora_layers(ours)


def test_heads_that_forget_at_once_lose_no_digits(qwen, tmp_path, monkeypatch):
    """transformers' chunks subtract large sums of decays there, so its loop is the oracle."""
    folder = shutil.copytree(qwen, tmp_path / "model")
    weights = seeing.tensors(folder)
    save_file({k: v + 5 * ("A_log" in k) for k, v in weights.items()}, folder / seeing.SHARD)
    by_token = modeling_qwen3_5.torch_recurrent_gated_delta_rule
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", by_token)
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(folder), length=200)


def test_bf16_is_no_further_from_fp32_than_in_transformers(tmp_path):
    folder = seeing.write_model(tmp_path / "model", "qwen3_5", torch.bfloat16)
    ids = tiny.random_ids(500)
    exact = tiny.logits(tiny.theirs(folder), ids)
    ours = tiny.logits(tiny.ours(folder, dtype="bf16"), ids)
    theirs = tiny.logits(tiny.theirs(folder, dtype=torch.bfloat16), ids)
    assert (ours - exact).norm() <= (theirs - exact).norm()


@pytest.mark.parametrize("prefix", [0, 100])
@torch.no_grad()
def test_a_cache_gives_each_row_its_own_logits_while_others_end(qwen, prefix):
    ours, reference = tiny.ours(qwen), tiny.theirs(qwen)
    start = tiny.random_ids(prefix)
    rows = [start + end for end in ([5], [5, 6], tiny.random_ids(70, seed=1), [5], [7, 8, 9])]
    make_cache = cache_for(ours, rows)
    assert (make_cache is Cache) == (not prefix)
    for _ in range(2):  # A prefix serves several batches.
        growing = [list(row) for row in rows]
        cache = make_cache(growing, prefix + 80, ours.device)
        hidden = ours(cache.ids, cache)[cache.slots[:, -1]]
        for step in range(7):
            expected = torch.stack([tiny.logits(reference, row)[-1] for row in growing])
            torch.testing.assert_close(ours.lm_head(hidden), expected, atol=1e-4, rtol=0)
            tokens = {row: 10 * step + row for row in range(len(growing)) if row != step - 1}
            growing = [[*growing[row], token] for row, token in tokens.items()]
            cache.advance(tokens)
            hidden = ours(cache.ids, cache)


@torch.no_grad()
def test_in_bf16_all_that_a_row_carries_is_fp32_and_does_not_grow(qwen):
    ours = tiny.ours(qwen, dtype="bf16")
    cache = Cache([[4, 5, 6], [7]], 9, ours.device)
    for _ in range(3):
        assert ours(cache.ids, cache).dtype == torch.bfloat16
        assert {state.dtype for state in cache.states} == {torch.float32}
        # Each of two layers has three sums of the convolution, and a state.
        assert [state.shape for state in cache.states] == ([(2, 96)] * 3 + [(2, 6, 12, 8)]) * 2
        assert list(cache.layers) == [1, 3]
        cache.advance({0: 8, 1: 9})


class Written(TorchDispatchMode):
    """Counts the values in all the tensors that are made, which bounds both time and memory."""

    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        made = operation(*arguments, **options or {})
        if isinstance(made, torch.Tensor) and not operation.is_view:
            self.values += made.numel()
        return made


def test_a_recurrent_layers_work_grows_in_line_with_the_row(tmp_path):
    sizes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    minilora.add_lora(ours := tiny.ours(tiny.write_model(tmp_path, "qwen3.5", **sizes)))

    def work(length):
        with Written() as written:
            ours(*flatten([tiny.random_ids(length)], "cpu")).sum().backward()
        return written.values

    assert 7 < work(2048) / work(256) < 8.2


@pytest.mark.parametrize("whole", ["linear_attn", "conv1d"])
def test_unfrozen_parts_of_a_recurrent_layer_load_in_peft(qwen, train, whole):
    run = train(model=qwen, targets="up_proj", unfreeze=whole, lr=1e-3)
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs(qwen, run))


def test_a_part_of_a_module_is_saved_only_in_a_merge(qwen):
    loaded = minilora.load(qwen, dtype="fp32", device="cpu")
    minilora.add_lora(loaded.model)
    loaded.model.layers[0].linear_attn.A_log.requires_grad_().data += 1
    with pytest.raises(minilora.RunFailed, match=r"A_log without all of .* Merge it"):
        loaded.save("adapter")
    loaded.save("merged", merged=True)
    tiny.assert_same_logits(loaded.model, tiny.theirs("merged"))


def test_a_resumed_run_ends_as_an_unbroken_one(qwen, train, cli, at_step):
    flags = {"model": qwen, "eval_fraction": 0.2, "dropout": 0.1, "quant": "nf4"}
    whole = train(**flags)
    at_step(3, tiny.stop)
    run = train(**flags, status=1)
    cli("train", output=run, resume=True)
    tiny.assert_same_run(whole, run)


def test_dpos_loss_is_a_plain_loops(qwen, train, preview, tmp_path):
    pairs = tiny.some_pairs(4)
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    flags = {"model": qwen, "data": data, "objective": "dpo", "beta": 0.3}
    flags |= {"schedule": "constant", "warmup": 0}
    policy = tiny.theirs(qwen, train(**flags, steps=1))
    reference = tiny.theirs(qwen)
    gains = [
        sum(one.trained) * (tiny.their_loss(reference, [one]) - tiny.their_loss(policy, [one]))
        for one in preview(pairs, model=qwen, objective="dpo")
    ]
    margins = torch.stack(gains[::2]) - torch.stack(gains[1::2])
    expected = -torch.nn.functional.logsigmoid(0.3 * margins).mean().item()
    assert tiny.losses(train(**flags, steps=2))[1] == pytest.approx(expected, abs=1e-4)


def test_a_run_says_that_vllm_needs_a_merge(qwen, train):
    train(model=qwen, steps=1)
    assert "vLLM has other names" in train.last.err and "merge --adapter" in train.last.err


def test_a_gpu_without_bf16_gets_fp32(qwen, cli, data):
    flags = {"model": qwen, "dry_run": True, "dtype": "auto", "data": data}
    assert "overflows in fp16" in cli("train", device="t4", **flags).err
    assert "compute       bf16" in cli("train", device="h100", **flags).err


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink"])
def test_its_template_trains_reasoning_and_calls(qwen, preview, train, cli, tmp_path, template):
    folder = shutil.copytree(qwen, tmp_path / "model")
    source = (seeing.TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    # The config's end token is not the one that ends a turn, and there is no generation_config.
    tiny.write_tokenizer(folder, "bytes", chat_template=source, bos_token=None)
    chats.add_tokens(folder, ["<think>", "</think>", "<tool_call>", "</tool_call>"], special=False)
    calling = assistant("", tool_calls=[call({"town": "Cork"})], reasoning_content="Look it up")
    turns = [user("Rain?"), calling, result("wet"), assistant("Yes", reasoning_content="Wet")]
    examples = preview([chat(*turns, tools=TOOLS)], model=folder)
    assert chats.trained(folder, examples) == [
        "Look it up\n</think>\n\n<tool_call>\n<function=forecast>\n<parameter=town>\nCork\n"
        "</parameter>\n</function>\n</tool_call><|im_end|>",
        "Wet\n</think>\n\nYes<|im_end|>",
    ]
    data = tiny.write_rows(tmp_path / "chats.jsonl", [chat(*turns, tools=TOOLS)])
    cli("merge", adapter=train(model=folder, data=data, steps=1), output="merged")
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    prompt = merged.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    assert prompt == chats.stretches(folder, examples[0])[0][1] and "forecast" in prompt
    stops = transformers.GenerationConfig.from_pretrained("merged").eos_token_id
    assert merged.convert_tokens_to_ids("<|im_end|>") in stops


def test_absent_keys_mean_what_they_mean_in_transformers():
    sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 80}
    sizes |= {"num_hidden_layers": 9, "num_attention_heads": 16, "model_type": "qwen3_5_text"}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**sizes)
        reference = transformers.AutoModelForCausalLM.from_config(config)
    ours = skeleton(sizes)
    assert ours.stored_shapes == {name: p.shape for name, p in reference.named_parameters()}
    assert len(ours.frequencies.of_pairs) == len(reference.model.rotary_emb.inv_freq)
    assert ours.sizes.positions == config.max_position_embeddings


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen3_5_moe_text"}, "'qwen3_5_moe_text' is not supported"),
        ({"model_type": "qwen3_5_moe_text"}, "no mixture of experts"),
        ({"linear_num_value_heads": 5}, "linear_num_value_heads"),
        ({"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ({"linear_conv_kernel_dim": 10**6}, "linear_conv_kernel_dim"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"layer_types": None, "full_attention_interval": 0}, "full_attention_interval"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_what_it_cannot_compute_is_refused_by_name(qwen, refused, tmp_path, change, named):
    config = json.loads((qwen / "config.json").read_text())
    config["text_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert named in refused("train", model=tmp_path)


def test_aliases():
    assert locate("qwen3.5-0.8b") == "Qwen/Qwen3.5-0.8B"
    assert locate("Qwen3.5-9B-Base") == "Qwen/Qwen3.5-9B-Base"
