"""DPO: make the better of two answers likelier. The reference is the model with LoRA off."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minilora

PAIRS = [  # a prompt, the better answer, and the worse
    ("Is ice cold?", "Yes.", "Well, that depends on a great many things."),
    ("Name a colour.", "Green.", "There are so many colours that I could name."),
]


def log_likelihoods(model: nn.Module, examples: list[minilora.Example]) -> Tensor:
    """log p(answer | prompt) for each. The two answers to a prompt share its computation."""
    batch = minilora.make_batch(examples, model.device)
    losses = minilora.token_losses(model, batch)
    return -torch.stack([row.sum() for row in losses.split(batch.counts)])


def dpo_loss(model: nn.Module, examples: list[minilora.Example], beta: float = 0.1) -> Tensor:
    """`examples` alternate: a better answer, then the worse one to the same prompt."""
    with torch.no_grad(), minilora.lora_disabled(model):
        reference = log_likelihoods(model, examples)
    better, worse = (log_likelihoods(model, examples) - reference).view(-1, 2).T
    return -F.logsigmoid(beta * (better - worse)).mean()


def main(name: str = "smollm2-135m-instruct") -> list[float]:
    loaded = minilora.load(name)
    model, losses = loaded.model, []
    minilora.add_lora(model)
    rows = [{"prompt": prompt, "response": text} for prompt, *texts in PAIRS for text in texts]
    examples = loaded.encode(rows)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
    for _ in range(8):
        loss = dpo_loss(model, examples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    loaded.save("runs/dpo", overwrite=True)
    return losses


if __name__ == "__main__":
    print(main())
