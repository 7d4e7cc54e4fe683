import pytest
import tiny
import torch
from torch import nn

from examples import dora, pissa
from minilora.core.adapt import add_lora, lora_disabled, lora_layers, trainable
from minilora.core.lora import LoRALinear
from minilora.core.quant import quantize
from minilora.errors import InputError
from minilora.models.layers import Linear


def random_layer(dropout=0.0):
    torch.manual_seed(0)
    layer = LoRALinear(Linear(7, 5, bias=True), rank=4, alpha=12.0, dropout=dropout)
    for param in layer.parameters():
        nn.init.normal_(param)
    return layer


def test_output_and_gradients_are_those_of_the_merged_weight():
    layer = random_layer()
    x, upstream = torch.randn(11, 7, requires_grad=True), torch.randn(11, 5)
    (y := layer(x)).backward(upstream)
    a, b = layer.lora_A.detach(), layer.lora_B.detach()
    merged, by_weight = layer.base.weight + 3 * b @ a, upstream.T @ x
    torch.testing.assert_close(y, x @ merged.T + layer.base.bias)
    torch.testing.assert_close(layer.dense(), merged)
    torch.testing.assert_close(x.grad, upstream @ merged)
    torch.testing.assert_close(layer.lora_A.grad, 3 * b.T @ by_weight)
    torch.testing.assert_close(layer.lora_B.grad, 3 * by_weight @ a.T)
    assert layer.base.weight.grad is None


@pytest.mark.parametrize("kind", ["torch", "ours", "int8"])
@pytest.mark.parametrize("shape", [(), (11,), (3, 11), (2, 3, 11)], ids=str)
def test_any_linear_and_any_leading_dimensions(kind, shape):
    torch.manual_seed(0)
    base = nn.Linear(7, 5) if kind == "torch" else random_layer().base
    weight = base.weight
    if kind == "int8":
        base = quantize(weight, "int8")
        weight = base.dense()
    layer = LoRALinear(base, rank=3, alpha=12.0)
    nn.init.normal_(layer.lora_B)
    x = torch.randn(*shape, 7, requires_grad=True)
    merged = weight + 4 * layer.lora_B @ layer.lora_A
    results = (layer(x), nn.functional.linear(x, merged, base.bias))
    leaves = [x, layer.lora_A, layer.lora_B]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(layer.dense(), merged)
    found, expected = (torch.autograd.grad(y.sin().sum(), leaves) for y in results)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert list(trainable(layer)) == ["lora_A", "lora_B"]


class Shifted(LoRALinear):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("layer", [Shifted, dora.DoRALinear, pissa.PiSSALinear])
def test_disabled_is_the_base_whatever_a_subclass_adds(model, layer):
    adapted = tiny.ours(model("opt"))
    add_lora(adapted, rank=4, alpha=12, layer=layer)
    for param in trainable(adapted).values():
        param.data += 0.1
    with lora_disabled(adapted):
        tiny.assert_same_logits(adapted, tiny.ours(model("opt")))
    with pytest.raises(AssertionError):
        tiny.assert_same_logits(adapted, tiny.ours(model("opt")))


def test_dropout_acts_only_in_training_and_only_on_the_update():
    layer, x = random_layer(0.5), torch.randn(11, 7)
    assert not torch.equal(layer(x), layer(x))
    with lora_disabled(layer):
        assert torch.equal(layer(x), layer.base(x))
    layer.eval()
    assert torch.equal(layer(x), random_layer()(x))


@pytest.mark.parametrize("variant", ["opt-post-norm", "mistral", "falcon"])
def test_all_linear_adapts_what_peft_does_and_starts_as_the_base(model, tmp_path, variant):
    add_lora(adapted := tiny.ours(model(variant)), rank=4)
    reference = tiny.peft_adapter(tmp_path, model(variant))
    count = sum(param.numel() for param in trainable(adapted).values())
    assert count == reference.get_nb_trainable_parameters()[0]
    assert count == sum(4 * (m.in_features + m.out_features) for m in lora_layers(adapted).values())
    tiny.assert_same_logits(adapted, tiny.theirs(model(variant)))


@pytest.mark.parametrize(
    "numbers", [{"rank": 0}, {"rank": 4.0}, {"rank": "4"}, {"alpha": None}, {"dropout": 1}], ids=str
)
def test_add_lora_refuses_bad_numbers(numbers):
    with pytest.raises(InputError, match="add_lora: rank is"):
        add_lora(nn.Sequential(nn.Linear(7, 5)), **numbers)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"targets": ["q_proj", "v_prj"]}, "v_prj matches nothing in this model. Valid:"),
        ({"targets": ["proj"]}, "proj matches nothing"),
        ({"targets": ["query_key_value"]}, "q_proj"),
        ({"targets": ["none", "q_proj"]}, "stands alone"),
        ({"targets": ["none"]}, "nothing to train"),
        ({"targets": ["lm_head"]}, "--unfreeze lm_head"),
        ({"layers": ["0", "2"]}, "--layers has 2, but no layer"),
        ({"layers": "1-0"}, "rising ranges"),
        ({"layers": "0-999999999"}, "below 10,000"),
        ({"layers": "first"}, "'first'"),
        ({"layers": "0", "targets": "none", "unfreeze": "all"}, "any of the targets"),
        ({"layers": "0", "targets": "1.mlp.up_proj"}, "--layers has 0, but no layer"),
        ({"unfreeze": ["embed_token"]}, "embed_tokens, "),
        ({"unfreeze": ["all"]}, "--targets none --unfreeze all"),
        ({"unfreeze": ["all"], "targets": "none", "quant": "nf4"}, "--quant none"),
    ],
)
def test_bad_module_names_are_refused_without_weights(copy, refused, data, flags, named):
    ((folder := copy()) / "model.safetensors").unlink()
    assert named in refused("train", model=folder, data=data, **flags)
