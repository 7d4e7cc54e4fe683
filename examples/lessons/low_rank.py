"""Why is a low rank enough?

LoRA (Hu et al., 2021) bets that what fine-tuning adds to a matrix is close to a matrix of low rank.
To test that, we train every matrix in full, cut each update to rank r, and measure the loss.

Look for how few directions bring the loss down, and how much more of the update lies in those
directions than of a random matrix. Then try more steps, or rows of your own.
"""

import itertools
import json
from pathlib import Path

import drawing
import torch
from torch import Tensor, nn

import minilora

MODEL = "smollm2-135m"
DATA = Path(minilora.__file__).parent / "data/sample.jsonl"  # model-written rows
STEPS = 8
BATCH_SIZE = 5
LR = 2e-4
HELD_OUT = 20  # rows, from the end of the file
RANKS = (1, 2, 4, 16, 64)
SHOWN = "model.layers.15.self_attn.q_proj.weight"  # the matrix whose whole spectrum is drawn


def fine_tune(model: nn.Module, examples: list[minilora.Example]) -> int:
    """Train whatever requires a gradient. Returns how many tokens went through the model."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, LR, weight_decay=0, fused=True)
    tokens = 0
    rows = itertools.cycle(examples)
    for _ in range(STEPS):
        batch = minilora.make_batch([next(rows) for _ in range(BATCH_SIZE)])
        minilora.token_losses(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tokens += len(batch.ids)
    return tokens


def factors(update: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """B [out, rank] and A [rank, in], whose product is the update's largest directions in order."""
    # The SVD gives the nearest matrix of each rank (Eckart and Young, 1936). This randomised
    # form finds only the first directions, which is far quicker (Halko et al., 2011).
    u, singular_values, v = torch.svd_lowrank(update, q=rank + 8)
    return u[:, :rank] * singular_values[:rank], v[:, :rank].T


def spectrum(matrix: Tensor) -> Tensor:
    """The singular values, largest first, scaled so that their squares add up to 1."""
    singular_values = torch.linalg.svdvals(matrix)
    return singular_values / singular_values.norm()


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)
    loaded = minilora.load(model_name, dtype="fp32", device="cpu")
    model = loaded.model
    lines = DATA.read_text(encoding="utf-8").splitlines()
    examples = loaded.encode([json.loads(line) for line in lines])
    held_out = minilora.make_batch(examples[-HELD_OUT:])

    def held_out_loss() -> float:
        return minilora.token_losses(model, held_out).mean().item()

    # Only the norms' gains stay frozen. They are vectors, so they have no rank to cut.
    weights = {name: param for name, param in model.named_parameters() if param.ndim == 2}
    originals = {name: weight.clone() for name, weight in weights.items()}
    before = held_out_loss()
    for weight in weights.values():
        weight.requires_grad_(True)
    tokens = fine_tune(model, examples[:-HELD_OUT])
    model.requires_grad_(False)
    after = held_out_loss()

    updates = {name: weights[name] - originals[name] for name in weights}
    pairs = {name: factors(update, max(RANKS)) for name, update in updates.items()}
    learnt = spectrum(updates[SHOWN])
    noise = spectrum(torch.randn_like(updates[SHOWN]))  # the control

    print(f"Held-out loss: {before:.3f} before, {after:.3f} after training all the matrices.")
    print("Each row cuts every update to that rank. The last two columns are the share of the sum")
    print(f"of squares that the cut keeps, for {SHOWN}.\n")
    print("rank   held-out loss   of the gain   its update   a random matrix")
    losses = []
    for rank in RANKS:
        for name, (b, a) in pairs.items():
            weights[name].copy_(originals[name] + b[:, :rank] @ a[:rank])  # W + B A, as in LoRA
        loss = held_out_loss()
        losses.append((rank, loss))
        gain = (before - loss) / (before - after)
        of_update = learnt[:rank].square().sum()
        of_noise = noise[:rank].square().sum()
        print(f"{rank:4} {loss:15.3f} {gain:13.1%} {of_update:12.1%} {of_noise:17.1%}")

    # Each token adds a matrix of rank 1 to a gradient, so a few tokens would prove nothing.
    print(f"\nTraining saw {tokens:,} tokens, and that matrix's full rank is {len(learnt)}.")
    print("A short run on one narrow task is the easy case. A broader task may need a higher rank.")
    draw(learnt, noise, losses, before, after)


def draw(
    learnt: Tensor, noise: Tensor, losses: drawing.Points, before: float, after: float
) -> None:
    spectra = {
        "the update": list(enumerate(learnt.tolist(), start=1)),
        "a random matrix": list(enumerate(noise.tolist(), start=1)),
    }
    x = drawing.doubling("direction, largest first", len(learnt))
    y = drawing.from_zero("singular value / matrix's norm", learnt[0].item())
    upper = drawing.chart(f"The spectrum of {SHOWN}", x, y, spectra)
    curves = {
        "cut to this rank": losses,
        "before training": [(1, before), (max(RANKS), before)],
        "the whole update": [(1, after), (max(RANKS), after)],
    }
    x = drawing.doubling("rank", max(RANKS))
    y = drawing.from_zero("held-out loss", before)
    drawing.save("low_rank", upper, drawing.chart("The loss with every update cut", x, y, curves))


if __name__ == "__main__":
    main()
