"""What does fp16 lose, and why does it need a loss scaler and fp32 masters?

Mixed precision (Micikevicius et al., 2018) guards against two losses. A gradient below fp16's range
becomes zero, and an update that is small beside its weight is rounded away.

Look for how the error grows with the size of the step, how a scale undoes that, and what too large
a scale does. In the second table, look for the weights that never move.
"""

import json
from pathlib import Path

import drawing
import torch
from torch import Tensor, nn

import minilora

MODEL = "smollm2-135m"
DATA = Path(minilora.__file__).parent / "data/sample.jsonl"  # model-written rows
ROWS = 4  # They are one pass of a larger step.
TARGETS = 16_384  # in the whole step
SCALE = 2**16  # the scale that torch's GradScaler starts with
HUGE_SCALE = 2**32
LAYER = "model.layers.15.self_attn.q_proj"  # the one whose weights are updated
RATES = (2e-4, 2e-5)


def backward(
    model: nn.Module, examples: list[minilora.Example], factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The adapter's gradient for `factor` times the summed loss, and all that reached the linears.

    Most CPUs are very slow in fp16. So we compute in fp32, and round the gradient to `dtype` at
    each linear's output. Real fp16 rounds in more places, so its error is larger still.
    """
    flowing = []

    def round_gradient(grad: Tensor) -> Tensor:
        rounded = grad.to(dtype).to(grad.dtype)
        flowing.append(rounded.flatten())
        return rounded

    def watch(module: nn.Module, inputs: tuple, output: Tensor) -> None:
        output.register_hook(round_gradient)

    linears = [module for module in model.modules() if isinstance(module, minilora.LoRALinear)]
    hooks = [linear.register_forward_hook(watch) for linear in linears]
    loss = minilora.token_losses(model, minilora.make_batch(examples)).sum() * factor
    params = [param for param in model.parameters() if param.requires_grad]
    grads = torch.autograd.grad(loss, params)
    for hook in hooks:
        hook.remove()
    return torch.cat([grad.flatten() for grad in grads]), torch.cat(flowing)


def share_unmoved(weight: Tensor, dtype: torch.dtype, lr: float) -> float:
    """Adam moves a weight by about lr at each step. We take 100 such steps, all the same way."""
    start = weight.detach().to(dtype)
    moved = start.clone()
    for _ in range(100):
        moved = (moved.float() - lr).to(dtype)  # The sum is fine. Storing it is what rounds.
    return (moved == start).float().mean().item()


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)
    loaded = minilora.load(model_name, dtype="fp32", device="cpu")
    model = loaded.model
    minilora.add_lora(model)
    lines = DATA.read_text(encoding="utf-8").splitlines()
    examples = loaded.encode([json.loads(line) for line in lines[:ROWS]])
    in_pass = sum(sum(example.trained) for example in examples)

    exact, flowing = backward(model, examples, 1.0, torch.float32)
    nonzero = flowing != 0  # Some gradients are zero in fp32 too, and those are no loss.
    print("The gradients that fp16 turns to zero, and the error of the adapter's gradient:\n")
    print("targets in the step      loss scale   turned to zero     error")
    for targets, scale in ((in_pass, 1), (TARGETS, 1), (TARGETS, SCALE), (TARGETS, HUGE_SCALE)):
        # The loss is a mean, so the more targets a step has, the smaller each one's gradient is.
        factor = scale / targets
        grad, rounded = backward(model, examples, factor, torch.float16)
        lost = (rounded[nonzero] == 0).float().mean()
        error = (grad / factor - exact).norm() / exact.norm()  # We unscale in fp32.
        figures = f"{lost:16.2%} {error:9.2%}" if error.isfinite() else f"{'overflow':>26}"
        print(f"{targets:19,} {scale:15,} {figures}")

    layer = model.get_submodule(LAYER)
    print(f"\nThe weights of {LAYER} that 100 updates leave unmoved:\n")
    print("matrix   mean size     rate      fp32      fp16      bf16")
    for name, weight in (("W", layer.base.weight), ("A", layer.lora_A)):
        for lr in RATES:
            dtypes = (torch.float32, torch.float16, torch.bfloat16)
            shares = "".join(f"{share_unmoved(weight, dtype, lr):10.1%}" for dtype in dtypes)
            print(f"{name:6} {weight.abs().mean():11.3f} {lr:8.0e}{shares}")
    draw(flowing[nonzero].abs() / TARGETS)


def draw(sizes: Tensor) -> None:
    percents = 100 * sizes.log10().histc(80, min=-14, max=6) / len(sizes)
    centres = torch.logspace(-14 + 1 / 8, 6 - 1 / 8, 80)  # Four bins make a factor of ten.
    histograms = {}
    for name, scale in (("no scale", 1), (f"scaled by {SCALE:,}", SCALE)):
        histograms[name] = list(zip((centres * scale).tolist(), percents.tolist(), strict=True))
    fp16 = torch.finfo(torch.float16)
    ends = [fp16.smallest_normal * fp16.eps, fp16.max]  # 6e-8 and 65,504
    marks = {"fp16's range": ends, "fewer bits below here": [fp16.smallest_normal]}
    x = drawing.Axis("size of a gradient", [10.0**n for n in range(-14, 7, 2)], log=True)
    y = drawing.from_zero("% of the gradients in a bin", percents.max().item())
    title = f"The gradients at the linears' outputs, in a step of {TARGETS:,} targets"
    drawing.save("fp16", drawing.chart(title, x, y, histograms, marks, filled=True))


if __name__ == "__main__":
    main()
