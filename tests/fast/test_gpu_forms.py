"""The forms that only a GPU takes, made to run on the CPU or traced on the meta device."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from fast.forms import PLAIN
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import minilora
from minilora.core import device, kernels, quant
from minilora.core.adapt import trainable
from minilora.core.attention import AttentionPattern, Rows
from minilora.core.batch import Example, make_batch
from minilora.core.loss import token_losses
from minilora.fast import decode, head, integers, layers
from minilora.models.layers import Linear


def as_a_gpu(monkeypatch, kind):
    monkeypatch.setattr(layers, "HAS_FUSED_NORM", (kind,))
    monkeypatch.setattr(decode, "HAS_FUSED_PRODUCT", (kind,))


def losses_and_gradients(model, examples):
    losses = token_losses(model.train(), make_batch(examples, model.device))
    return losses, torch.autograd.grad(losses.mean(), list(trainable(model).values()))


def adapted(base, folder, **settings):
    tiny.peft_adapter(folder, base)
    return tiny.ours(adapter=folder, **settings)


def assert_alike(found, expected, tolerance):
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert a.dtype == b.dtype and (a - b).norm() <= tolerance * b.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 0.02)])
@pytest.mark.parametrize(("variant", "checkpointing"), [("llama", 0.5), ("falcon-rw", False)])
def test_a_gpus_forms_give_the_plain_results(
    model, tmp_path, monkeypatch, variant, checkpointing, dtype, tolerance
):
    ours = adapted(model(variant), tmp_path, dtype=dtype)
    ours.checkpointing = checkpointing
    examples = tiny.random_examples(random.Random(0), 3)
    expected = losses_and_gradients(ours, examples)
    as_a_gpu(monkeypatch, "cpu")
    assert_alike(losses_and_gradients(ours, examples), expected, tolerance)


class Kernels(TorchDispatchMode):
    """Each operation that a GPU would launch, with the shapes that it takes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        is_free = function.is_view or "empty" in name or name in ("_unsafe_view", "device")
        if not is_free:
            self.calls.append((name, *(tuple(tensor.shape) for tensor in tensors)))
        return function(*args, **kwargs or {})


class OneKernelEachWay(torch.autograd.Function):
    """It stands for one of torch's fused CUDA kernels, which the meta device takes apart."""

    @staticmethod
    def forward(ctx, x, *others):
        ctx.shapes = [other.shape for other in others]
        return x.neg()

    @staticmethod
    def backward(ctx, grad):
        return grad.neg(), *(grad.new_empty(shape) for shape in ctx.shapes)


def kernels_of_a_pass(folder, depth, **settings):
    ours = tiny.ours(tiny.write_model(folder / str(depth), num_hidden_layers=depth), **settings)
    minilora.add_lora(ours)
    ours.to("meta")
    rows = [[row] * 20 for row in range(3)]
    examples = [Example(ids, [False] + [True] * 19) for ids in rows]
    # A fake tensor has no values, so any wait for one is an error.
    with FakeTensorMode(allow_non_fake_inputs=True), Kernels() as traced:
        losses_and_gradients(ours, examples)
    return Counter(call[0] for call in traced.calls)


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"dtype": "bf16"}, 142),
        pytest.param({"dtype": "fp16", "quant": "int8"}, 170, marks=pytest.mark.slow),
        pytest.param({"quant": "nf4"}, 184, marks=pytest.mark.slow),
    ],
)
def test_a_layer_launches_few_kernels_and_never_waits(tmp_path, monkeypatch, settings, most):
    as_a_gpu(monkeypatch, "meta")
    fused = OneKernelEachWay.apply
    monkeypatch.setattr(F, "rms_norm", lambda x, *_: fused(x))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **_: fused(*a[:3]))
    settings = {"dtype": "bf16", "attention": "flash"} | settings
    of_a_layer = kernels_of_a_pass(tmp_path, 3, **settings) - kernels_of_a_pass(
        tmp_path, 2, **settings
    )
    assert of_a_layer.total() <= most, of_a_layer


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("width", "fused"), [(128, True), (80, False)])
def test_a_few_rows_take_bitsandbytes_fused_product(monkeypatch, kind, width, fused):
    torch.manual_seed(0)
    layer = quant.quantize(torch.randn(192, width) * torch.rand(192, 1), kind)
    layer.bias = torch.nn.Parameter(torch.randn(192))
    x = torch.randn(3, width)
    weight = PLAIN[quant, "dequantize_4bit"](layer, layer.packed, torch.float32)
    as_a_gpu(monkeypatch, "cpu")
    with torch.no_grad(), Kernels() as traced:
        found = layer(x)
    torch.testing.assert_close(found, x @ weight.T + layer.bias, atol=1e-4, rtol=0)
    assert ([call[0] for call in traced.calls] == ["gemm_4bit", "add_"]) == fused


def test_int8_is_rebuilt_in_one_kernel_to_the_same_bits(monkeypatch):
    layer = quant.quantize(torch.randn(24, 40), "int8")
    expected = layer.dense(torch.float16)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with Kernels() as traced:
        found = layer.dense(torch.float16)
    assert torch.equal(found, expected)
    assert [call[0] for call in traced.calls if (24, 40) in call] == ["mul"]


def test_in_fp16_a_sure_token_keeps_its_gradient(monkeypatch):
    torch.manual_seed(0)
    weight = (0.05 * torch.randn(300, 64)).half()
    targets = torch.arange(5)
    hidden = (weight[targets] * 160).requires_grad_()
    exact = hidden.detach().double().requires_grad_()
    losses = F.cross_entropy(exact @ weight.double().T, targets, reduction="none")
    assert losses.min() < 1e-7  # fp16 has nothing between 0 and 6e-8.
    (expected,) = torch.autograd.grad(losses.sum() * 2**20, exact)
    model = SimpleNamespace(lm_head=Linear(64, 300).half())
    model.lm_head.weight.copy_(weight)
    monkeypatch.setattr(head, "head_inputs", lambda *_: hidden)
    found = head.chunked_losses(model, SimpleNamespace(targets=targets))
    (found,) = torch.autograd.grad(found.sum() * 2**20, hidden)
    assert ((found - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


def test_chunks_past_a_window_share_their_keys_and_have_aligned_masks():
    q, k, v = (torch.randn(2100, heads, 8, requires_grad=True) for heads in (8, 2, 2))
    rows = Rows([list(range(2100))], "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        rows.attend(AttentionPattern(8, window=1500), 0, q, k, v)
    masks = {mask.untyped_storage() for mask in rows.masks.values()}
    kept = sum(storage.nbytes() for storage in {t.untyped_storage() for t in saved} - masks)
    assert kept < 4.2 * q.nbytes  # q, k and v at the query's heads, the output, and its sums
    assert len(masks) == 5 and all(mask.stride(-2) % 16 == 0 for mask in rows.masks.values())


@pytest.mark.parametrize("variant", tiny.first_quick(["mistral", "opt", "llama", "falcon-rw"]))
def test_rounded_shapes_change_no_loss_gradient_or_answer(
    either_form, model, tmp_path, monkeypatch, variant
):
    tiny.peft_adapter(tmp_path, model(variant))
    loaded = minilora.load(adapter=tmp_path, device="cpu", dtype="fp32", attention="math")
    uneven = tiny.random_examples(random.Random(1), 4)
    shared = [Example([9] * 200 + ids, [False] * 200 + trained) for ids, trained in uneven]
    prompts = ["a" * 70 + "b", "a" * 70 + "cde", "x"]

    def results():
        passes = [losses_and_gradients(loaded.model, rows) for rows in (uneven, shared, uneven[:1])]
        return passes, loaded.generate(prompts, max_new_tokens=5, batch_size=2)

    expected, answers = results()
    monkeypatch.setattr(device, "COMPILES_EACH_SHAPE", ("cpu",))
    found, same_answers = results()
    assert len(make_batch(uneven).ids) % 32 == 0 and same_answers == answers
    assert_alike(found, expected, 1e-5)


@pytest.mark.slow
def test_with_rounded_shapes_a_run_meets_few_products(train, monkeypatch):
    def products():
        with Kernels() as traced:
            train(data=None, steps=16, batch_size=2, attention="math")
        return {call for call in traced.calls if call[0] in ("mm", "bmm", "addmm_")}

    plain = products()
    monkeypatch.setattr(device, "COMPILES_EACH_SHAPE", ("cpu",))
    assert len(products()) < len(plain) / 3


def test_rounding_adds_at_most_an_eighth_and_only_on_a_mac():
    for size in range(1, 5000):
        assert size <= device.rounded_up(size, "mps") <= max(size + 31, size * 9 / 8)
        assert device.rounded_up(size, "cuda") == size


class Calls(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.seen.append((function, arguments, options or {}))
        return function(*arguments, **options or {})


def test_off_the_cpu_products_take_only_the_layouts_that_are_safe_there(either_form):
    codes = torch.empty(24, 40, dtype=torch.int8, device="meta")
    grad = torch.empty(32, 24, dtype=torch.bfloat16, device="meta")
    with Calls() as calls:
        assert kernels.matmul(grad, codes.bfloat16().T).shape == (32, 40)
        assert integers.int_mm(grad.to(torch.int8), codes).shape == (32, 40)
    assert F.linear not in [function for function, _, _ in calls.seen]
    ((a, b),) = [arguments for function, arguments, _ in calls.seen if function is torch._int_mm]
    assert a.is_contiguous() and b.T.is_contiguous()


def test_only_cuda_copies_a_mask_without_waiting():
    rows = make_batch(
        [Example([1] * 300 + [n, 2], [False] * 301 + [True]) for n in range(9)], "meta"
    ).rows
    x = torch.empty(309, 2, 8, device="meta")
    with Calls() as calls:
        rows.attend(AttentionPattern(8, kernel="math"), 0, x, x, x)
    flags = [options["non_blocking"] for _, _, options in calls.seen if "non_blocking" in options]
    assert flags and not any(flags)
