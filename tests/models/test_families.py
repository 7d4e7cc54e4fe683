import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import minilora
from minilora.models.rope import angles, frequencies, rotate


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_match_transformers(model, variant):
    # Longer than the window, than one chunk of masked queries, and than bf16 can count.
    tiny.assert_same_logits(tiny.ours(model(variant)), tiny.theirs(model(variant)), length=600)


@pytest.mark.hub
@pytest.mark.slow
def test_real_smollm2_matches_transformers(smollm2):
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(smollm2)
    ids = tokenizer("A river runs past the mill, and the wheel turns all day. " * 8).input_ids
    tiny.assert_same_logits(tiny.ours(smollm2), tiny.theirs(smollm2), tolerance=1e-3, ids=ids)


def test_rope_settings_are_read_in_their_older_place_too(model, copy):
    folder = copy("llama-3")
    scaling = {key: value for key, value in tiny.LLAMA3.items() if key != "rope_theta"}
    tiny.edit_json(
        folder / "config.json", rope_parameters=..., rope_scaling=scaling, rope_theta=500
    )
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(model("llama-3")), length=300)


@pytest.mark.parametrize(
    ("variant", "scaling"),
    [
        ("qwen2", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}),
        ("qwen2", {"type": "yarn", "factor": 2.0}),
        ("qwen3", tiny.YARN | {"attn_factor": 0.878}),  # DeepSeek's, which transformers leaves out
        ("qwen3", tiny.YARN | {"attention_factor": 1.4, "beta_fast": 8, "beta_slow": 2}),
        ("qwen3", tiny.YARN | {"original_max_position_embeddings": 6}),  # Its ramp has no width.
        ("qwen3", tiny.YARN | {"original_max_position_embeddings": 2**20, "factor": 0.5}),
        ("qwen3.5", tiny.YARN | {"partial_rotary_factor": 0.5}),
        ("falcon", tiny.YARN),
    ],
    ids=str,
)
def test_yarn_matches_transformers(copy, variant, scaling):
    folder = copy(variant)
    tiny.edit_json(
        folder / "config.json", rope_parameters=..., rope_scaling=scaling, rope_theta=900
    )
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(folder), length=300)


@pytest.mark.parametrize(
    ("variant", "kind"), [("falcon", "RefinedWebModel"), ("falcon-40b", "RefinedWeb")]
)
def test_old_falcon_config_names(model, copy, variant, kind):
    folder = copy(variant)
    new = ("num_hidden_layers", "num_attention_heads", "num_kv_heads", "new_decoder_architecture")
    old = {"model_type": kind, "n_layer": 2, "n_head": 6, "n_head_kv": 2}
    tiny.edit_json(folder / "config.json", **dict.fromkeys(new, ...), **old)
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(model(variant)))


def test_an_absent_mistral_window_is_4096_and_null_is_none(model, copy):
    tiny.edit_json((folder := copy("mistral")) / "config.json", sliding_window=...)
    assert tiny.ours(folder).pattern.window == 4096
    assert tiny.ours(model("mistral-no-window")).pattern.window is None


def test_rope_turns_each_pair_in_the_complex_plane():
    x = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0))
    positions = torch.tensor([0, 1, 7, 2, 90])
    speeds = frequencies({}, 8, 2048)
    angle = positions[:, None, None] * torch.tensor(speeds.of_pairs)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angle)
    found = rotate(x, angles(speeds, positions, x.dtype))
    torch.testing.assert_close(found, torch.cat([turned.real, turned.imag], -1))


@pytest.mark.parametrize("variant", ["llama", "opt"])
def test_the_compute_dtype_follows_a_cast_of_the_model(model, variant):
    reference = tiny.theirs(model(variant)).bfloat16().float()
    cast = tiny.ours(model(variant), dtype="bf16").float()
    assert cast.dtype == torch.float32
    if variant == "opt":  # transformers rounds Llama's RoPE frequencies along with its weights.
        tiny.assert_same_logits(cast, reference)
    assert cast.half().embed(torch.tensor([5]), torch.tensor([0])).dtype == torch.float16
    assert cast.to(torch.bfloat16).dtype == torch.bfloat16


FIRST_CALL = """
import os, sys, torch
from minilora.models.opt import OPT
if sys.argv[1] == "model":
    sizes = ("vocab_size", "hidden_size", "ffn_dim", "num_hidden_layers", "num_attention_heads")
    OPT(dict.fromkeys(sizes, 2))
os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"  # If MKL has yet to choose, it takes the coarse kernels.
x = torch.linspace(0, 9, 999)
errors = [f(x) / f(x.double()) - 1 for f in (torch.cos, torch.exp, torch.sqrt)]
print(max(error.abs().nanmedian().item() for error in errors))
"""


@pytest.mark.slow
def test_building_a_model_settles_mkls_choice_of_kernels():
    def error(built):
        command = [sys.executable, "-c", FIRST_CALL, built]
        return float(
            subprocess.run(command, env=tiny.environment(), capture_output=True).stdout or 0
        )

    if error("nothing") < 1e-6:
        pytest.skip("this MKL, or this CPU, has no coarse kernel to force")
    assert 0 < error("model") < 1e-7


def test_rotary_angles_survive_a_cast_to_bf16(model):
    cast = tiny.ours(model()).to(torch.bfloat16)
    cos, sin = angles(cast.frequencies, torch.tensor([4095]), torch.bfloat16)
    exact = 4095 * 10000 ** (-torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    torch.testing.assert_close(cos[0, 0, 4:].double(), exact.cos(), atol=2**-8, rtol=0)
    torch.testing.assert_close(sin[0, 0, 4:].double(), exact.sin(), atol=2**-8, rtol=0)
    assert cast.frequencies == frequencies({}, 8, 2048)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"rope_scaling": tiny.YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale"),
        ({"rope_scaling": tiny.YARN | {"truncate": False}}, "truncate"),
        ({"rope_scaling": tiny.YARN | {"attention_factor": "1"}}, "attention_factor"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks 'factor'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"hidden_size": ...}, "lacks 'hidden_size'"),
        ({"num_attention_heads": "six"}, "num_attention_heads is 'six', but must be"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_without_weights(copy, refused, change, named):
    tiny.edit_json((folder := copy()) / "config.json", **change)
    (folder / "model.safetensors").unlink()
    assert named in refused("train", model=folder)


@pytest.mark.parametrize("attention", ["tiled", "flash", "math"])
def test_huge_biases_in_the_slowest_rope_pair_cost_bf16_no_more_than_in_transformers(
    copy, attention
):
    """As in Qwen 2: all scores gain about 4,000, where bf16 has steps of 16."""
    folder = copy("qwen2")
    tiny.edit_json(
        folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e12}
    )
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        for kind, size in (("q", 64), ("k", 176)):
            if f"{kind}_proj.bias" in name:
                weights[name] = (
                    weights[name].view(-1, 8).index_fill(1, torch.tensor([3]), size).flatten()
                )
            if f"{kind}_proj.weight" in name:  # So that the large channel is itself exact in bf16.
                weights[name] = (
                    weights[name].view(-1, 8, 48).index_fill(1, torch.tensor([3]), 0).flatten(0, 1)
                )
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    ids = tiny.random_ids(200)
    exact = tiny.logits(tiny.theirs(folder), ids)
    tiny.assert_same_logits(
        tiny.ours(folder, attention=attention), tiny.theirs(folder), tolerance=0.01
    )

    ours = tiny.ours(folder, dtype="bf16", attention=attention)
    batch = minilora.make_batch([minilora.Example([*ids, 0], [False] + [True] * 200)])
    their_error = (tiny.logits(tiny.theirs(folder, dtype=torch.bfloat16), ids) - exact).norm()
    assert (minilora.token_logits(ours, batch) - exact).norm() < 1.5 * their_error
