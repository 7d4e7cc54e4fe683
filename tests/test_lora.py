import pytest
import tiny
import torch
from torch import nn

from minilora.lora import LoRALinear, add_lora, lora_disabled, lora_layers
from minilora.models.layers import Linear
from minilora.models.trainable import trainable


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
    ("flags", "named"),
    [
        ({"targets": ["q_proj", "v_prj"]}, "Did you mean v_proj? Valid: all-linear, down_proj"),
        ({"targets": ["proj"]}, "proj matches nothing"),
        ({"targets": ["query_key_value"]}, "q_proj"),
        ({"targets": ["none", "q_proj"]}, "stands alone"),
        ({"targets": ["none"]}, "nothing to train"),
        ({"targets": ["lm_head"]}, "--unfreeze lm_head"),
        ({"unfreeze": ["embed_token"]}, "Did you mean embed_tokens?"),
        ({"unfreeze": ["all"]}, "--targets none --unfreeze all"),
        ({"unfreeze": ["all"], "targets": "none", "quant": "nf4"}, "--quant none"),
    ],
)
def test_bad_module_names_are_refused_without_weights(copy, refused, flags, named):
    ((folder := copy()) / "model.safetensors").unlink()
    assert named in refused("train", model=folder, **flags)
