"""Why do these four errors meet so many people who fine-tune, and what prevents them?

Each is made to happen in a few lines of plain torch. Then minilora does the same job, and we print
the line of its source that makes the difference. docs/errors.md has fixes for your own code.

Look for what they share: each arises far from the choice that caused it.
"""

import contextlib
import inspect
import io
import tempfile
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import minilora
from minilora.core.attention import attention, plain_attention
from minilora.core.quant import quantize

MODEL = "smollm2-135m"
WIDTH = 64  # With Llama-7B's 4,096, the second message has its well-known 8388608.


# 1. "expected scalar type Half but found Float"


class Int8Matmul(torch.autograd.Function):
    """A frozen int8 layer. It keeps no float copy of W, so backward must rebuild one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor) -> Tensor:
        ctx.codes = codes
        ctx.dtype = x.dtype
        return F.linear(x, codes.to(x.dtype) / 127)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ (ctx.codes.to(ctx.dtype) / 127), None


def half_and_float() -> None:
    """Autocast made the output fp16, so its gradient is fp16 too. But backward runs outside
    autocast, and rebuilds the weight in the input's dtype, which was fp32."""
    x = torch.randn(2, WIDTH, requires_grad=True)
    codes = torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8)
    with torch.autocast("cpu", dtype=torch.float16):
        y = Int8Matmul.apply(x, codes)
    y.sum().backward()


def int8_in_minilora() -> str:
    # minilora never turns autocast on. We do, to give its layer the same trouble.
    layer = quantize(torch.randn(WIDTH, WIDTH), "int8")
    x = torch.randn(2, WIDTH, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.float16):
        y = layer(x)
    y.sum().backward()
    exact = layer.dense().sum(dim=0).expand_as(x)
    return f"backward runs, and its gradient is within {error(x.grad, exact):.2%} of fp32's."


# 2. "mat1 and mat2 shapes cannot be multiplied"


def packed_weight() -> None:
    """A 4-bit weight is one column of bytes, with two codes in each. Code that was written for a
    dense layer takes that column for the matrix."""
    weight = torch.zeros(WIDTH * WIDTH // 2, 1, dtype=torch.uint8)  # as bitsandbytes packs it
    x = torch.randn(2, WIDTH)
    F.linear(x, weight.to(x.dtype))


def nf4_in_minilora() -> str:
    base = quantize(torch.randn(WIDTH, WIDTH), "nf4")
    y = minilora.LoRALinear(base, rank=4, alpha=8)(torch.randn(2, WIDTH))
    return f"LoRA gives an output {list(y.shape)} from packed bytes {list(base.packed.shape)}."


# 3. "Attempting to unscale FP16 gradients"


def fp16_parameter() -> None:
    """A gradient has its parameter's dtype. Unscaling it in fp16 would round to zero the small
    values that scaling had saved, so the scaler refuses."""
    embedding = nn.Embedding(10, WIDTH, dtype=torch.float16)  # as in a model loaded in fp16
    optimizer = torch.optim.AdamW(embedding.parameters())
    scaler = torch.amp.GradScaler("cpu")
    loss = embedding(torch.tensor([3])).float().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)


def new_token_in_minilora(model_name: str) -> str:
    """One step of the real trainer in fp16, with a new token and an embedding that trains."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text('{"text": "Hello <new>"}\n', encoding="utf-8")
        unread = io.StringIO()  # The run's own report would bury the lesson's.
        with contextlib.redirect_stdout(unread), contextlib.redirect_stderr(unread):
            result = minilora.train(
                model_name,
                data=str(data),
                output=str(Path(folder, "run")),
                device="cpu",
                dtype="fp16",
                add_tokens=["<new>"],
                unfreeze=["embed_tokens"],
                steps=1,
                batch_size=1,
                eval_fraction=0,
            )
        trained = load_file(result.folder / "adapter_model.safetensors")
        dtypes = {tensor.dtype for tensor in trained.values()}
        del trained  # It maps the file, which Windows could then not remove.
    scale = result.history[0]["loss_scale"]
    return f"an fp16 step runs with a loss scale of {scale:,.0f}. What trains is {dtypes}."


# 4. "No available kernel"


def attention_inputs() -> tuple[Tensor, Tensor]:
    """A GPU's flash kernel declines any mask. A CPU's declines one that has three dimensions."""
    x = torch.randn(1, 2, 8, 16)  # [rows, heads, length, head_dim]
    mask = torch.full((2, 8, 8), -torch.inf).triu(1)  # [heads, queries, keys]
    return x, mask


def only_flash() -> None:
    """Each fast kernel takes only some calls. Forcing one turns off the others, and with them
    the plain one, which takes every call."""
    x, mask = attention_inputs()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), warnings.catch_warnings(action="ignore"):
        F.scaled_dot_product_attention(x, x, x, mask)


def flash_in_minilora() -> str:
    x, mask = attention_inputs()
    y = attention(x, x, x, mask, kernel="flash")
    exact = plain_attention(x, x, x, mask)
    return f"the same call runs, and is within {error(y, exact):.2%} of plain attention."


def error(value: Tensor, exact: Tensor) -> float:
    return ((value - exact).norm() / exact.norm()).item()


def say(heading: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=f"{heading:10}", subsequent_indent=" " * 10))


def fail(reproduce: Callable[[], None]) -> None:
    """Print the error that `reproduce` raises, and its docstring as the reason."""
    print()
    try:
        reproduce()
    except (RuntimeError, ValueError) as raised:
        say("Error", f"{type(raised).__name__}: {raised}")
        say("Why", inspect.getdoc(reproduce))
    else:
        say("No error", f"This version of torch runs {reproduce.__name__}().")


def point_to(file: str, line: str) -> None:
    """Print a line of minilora with its number. This fails if the line is no longer there."""
    source = (Path(minilora.__file__).parent / file).read_text(encoding="utf-8")
    number = [text.strip() for text in source.splitlines()].index(line) + 1
    say("Thanks to", f"minilora/{file}:{number}")
    print(" " * 10 + line)


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)

    fail(half_and_float)
    say("minilora", int8_in_minilora())
    point_to("core/kernels.py", "return matmul(grad, ctx.dense(grad.dtype).T), None")

    fail(packed_weight)
    say("minilora", nf4_in_minilora())
    point_to("core/lora.py", "y = self.base(x)")

    fail(fp16_parameter)
    say("minilora", new_token_in_minilora(model_name))
    point_to("models/stream.py", "dtype = master if param.requires_grad else model.dtype")

    fail(only_flash)
    say("minilora", flash_in_minilora())
    point_to(
        "core/attention.py",
        '"flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],',
    )


if __name__ == "__main__":
    main()
