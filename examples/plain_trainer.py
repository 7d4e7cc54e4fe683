"""LoRA with no tricks: one row at a time, full logits, and attention and AdamW written out."""

import json
import math
import sys

import torch
from torch import Tensor, nn

import minilora

RANK = 16
ALPHA = 32
TARGETS = ("q_proj", "v_proj")
BATCH_SIZE = 4
LR = 1e-3
CLIP = 1.0


class LoRA(nn.Module):
    """y = W x + (alpha / rank) B A x, where only A and B train."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base
        outputs, inputs = base.weight.shape
        bound = inputs**-0.5
        self.a = nn.Parameter(torch.empty(RANK, inputs).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + ALPHA / RANK * x @ self.a.T @ self.b.T


class OneRow:
    """What a model asks of a batch: each token's position, and a way to attend."""

    def __init__(self, length: int) -> None:
        self.positions = torch.arange(length)

    def attend(self, pattern: object, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tokens, heads, head_dim = q.shape
        k = k.repeat_interleave(heads // k.shape[1], dim=1)  # Several heads share each key.
        v = v.repeat_interleave(heads // v.shape[1], dim=1)
        scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(head_dim)  # [heads, tokens, tokens]
        future = self.positions[None, :] > self.positions[:, None]
        weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
        return torch.einsum("hij,jhd->ihd", weights, v).reshape(tokens, heads * head_dim)


def row_loss(model: nn.Module, example: minilora.Example) -> Tensor:
    """The sum of -log p(token | the tokens before it), over the row's trained tokens."""
    ids = torch.tensor(example.ids)
    trained = torch.tensor(example.trained)
    logits = model.lm_head(model(ids, OneRow(len(ids))))  # [tokens, vocab]
    log_p = logits[:-1].log_softmax(dim=-1)  # Each token predicts the next one.
    next_log_p = log_p.gather(1, ids[1:, None])[:, 0]  # [tokens - 1]
    return -next_log_p[trained[1:]].sum()


def train(model_name: str, rows: list[dict[str, str]], steps: int) -> list[float]:
    loaded = minilora.load(model_name, dtype="fp32", device="cpu")
    model = loaded.model
    examples = loaded.encode(rows)

    torch.manual_seed(0)
    for path, module in list(model.named_modules()):
        if path.endswith(TARGETS):
            model.set_submodule(path, LoRA(module))
    params = [param for param in model.parameters() if param.requires_grad]
    means = [torch.zeros_like(param) for param in params]
    squares = [torch.zeros_like(param) for param in params]

    losses = []
    for step in range(1, steps + 1):
        batch = examples[(step - 1) * BATCH_SIZE : step * BATCH_SIZE]
        tokens = sum(sum(example.trained) for example in batch)
        loss = sum(row_loss(model, example) for example in batch) / tokens
        grads = torch.autograd.grad(loss, params)

        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        grads = [grad * min(1, CLIP / (norm + 1e-6)) for grad in grads]
        lr = LR * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        for param, grad, mean, square in zip(params, grads, means, squares, strict=True):
            # Adam keeps running averages of the gradient and of its square.
            mean.lerp_(grad, 1 - 0.9)
            square.lerp_(grad**2, 1 - 0.999)
            # Both began at zero, so they are too small at first, and are corrected for that.
            direction = mean / (1 - 0.9**step)
            size = (square / (1 - 0.999**step)).sqrt() + 1e-8
            param.data -= lr * direction / size

        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        train("smollm2-135m", [json.loads(line) for line in file], steps=10)
