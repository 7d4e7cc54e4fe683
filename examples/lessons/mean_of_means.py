"""Why is a mean of micro-batch means the wrong loss?

A step that does not fit in memory is split into micro-batches, and their gradients are added up.
That should change nothing. It is tempting to take the mean loss of each micro-batch, and then the
mean of those. But then a token counts for less the more tokens share its micro-batch.

Look for the way whose loss and gradient stay the same, however the step is split. The second table
is the control: with equally many targets in each row, the two ways should agree.
"""

import torch
from torch import Tensor, nn

import minilora

MODEL = "smollm2-135m"
ROWS = [
    {"prompt": "Is ice cold?", "response": "Yes."},
    {"prompt": "What is six times seven?", "response": "It is 42."},
    {
        "prompt": "Why is the sky blue?",
        "response": "Air scatters blue light more than red, so blue reaches us from all sides.",
    },
    {
        "prompt": "How do I boil an egg?",
        "response": "Lower it into boiling water, and wait for seven minutes. Then cool it under "
        "the tap, so that it stops cooking and the shell comes off in a few large pieces.",
    },
]
SPLITS = (1, 2, 4)  # how many micro-batches the step is split into

Examples = list[minilora.Example]


def count_targets(examples: Examples) -> int:
    return sum(sum(example.trained) for example in examples)


def step(model: nn.Module, examples: Examples, split: int, by_means: bool) -> tuple[float, Tensor]:
    """The step's loss and its gradient, added up over `split` micro-batches."""
    model.zero_grad()
    total = 0.0
    for number in range(split):
        start = number * len(examples) // split
        end = (number + 1) * len(examples) // split
        batch = minilora.make_batch(examples[start:end])
        losses = minilora.token_losses(model, batch)  # [targets]
        # minilora divides by the whole step's targets, in training/loop.py:train_step.
        loss = losses.sum() / count_targets(examples)
        if by_means:
            loss = losses.mean() / split  # This is the mistake.
        loss.backward()
        total += loss.item()
    grads = [param.grad.flatten() for param in model.parameters() if param.requires_grad]
    return total, torch.cat(grads)


def with_first_targets(example: minilora.Example, count: int) -> minilora.Example:
    """The example, cut after `count` targets of its answer."""
    end = example.trained.index(True) + count
    return minilora.Example(example.ids[:end], example.trained[:end])


def compare(model: nn.Module, examples: Examples) -> None:
    _, whole = step(model, examples, split=1, by_means=False)
    print(f"Targets in each row: {[sum(example.trained) for example in examples]}\n")
    print("                        mean of means    sum / step's targets")
    print("micro-batches     loss   gradient off     loss   gradient off")
    for split in SPLITS:
        line = f"{split:13}"
        for by_means in (True, False):
            loss, grad = step(model, examples, split, by_means)
            error = (grad - whole).norm() / whole.norm()
            line += f"{loss:9.4f}{error:15.1%}"
        print(line)
    print()


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)
    loaded = minilora.load(model_name, dtype="fp32", device="cpu")
    minilora.add_lora(loaded.model)
    examples = loaded.encode(ROWS)
    counts = [sum(example.trained) for example in examples]

    compare(loaded.model, examples)
    compare(loaded.model, [with_first_targets(example, min(counts)) for example in examples])
    ratio = max(counts) / min(counts)
    print("With one row in each micro-batch, a mean of means gives a token of the shortest answer")
    print(f"{ratio:.1f} times the weight of a token of the longest.")


if __name__ == "__main__":
    main()
