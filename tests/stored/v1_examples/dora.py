"""DoRA: LoRA sets the direction of each row of a weight, and a trained vector sets its length."""

from typing import Any

import torch
from torch import Tensor, nn

import minilora


class DoRALinear(minilora.LoRALinear):
    """m * (W + s B A) / |W + s B A|, row by row. As in the paper, the norm takes no gradient."""

    def __init__(self, base: Any, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__(base, rank, alpha, dropout)
        self.magnitude = nn.Parameter(base.dense().norm(dim=1))  # so it starts as the base

    def gain(self) -> Tensor:
        return self.magnitude / super().dense().detach().norm(dim=1)

    def forward(self, x: Tensor) -> Tensor:
        bias = 0 if self.base.bias is None else self.base.bias
        return (super().forward(x) - bias) * self.gain().to(x.dtype) + bias

    def dense(self) -> Tensor:
        """What a merged model gets."""
        return super().dense() * self.gain()[:, None]


def main(name: str = "smollm2-135m") -> list[float]:
    loaded = minilora.load(name)
    model, losses = loaded.model, []
    minilora.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], layer=DoRALinear)
    rows = [{"prompt": f"Spell {word}.", "response": "-".join(word)} for word in ("oak", "fern")]
    batch = minilora.make_batch(loaded.encode(rows), model.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(10):
        loss = minilora.token_losses(model, batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    loaded.save("runs/dora", merged=True, overwrite=True)
    return losses


if __name__ == "__main__":
    print(main())
