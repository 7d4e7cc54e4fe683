"""Where does the memory go?

We take one training step in five ways, and count the bytes of the tensors that each one holds.
Each way keeps the savings of the one before it, and adds one more.

Look for the columns that each saving shrinks, and for those that it leaves alone. Then double
ROWS: the activations and the logits grow with the tokens, and the other three do not.
"""

from collections.abc import Iterable

import drawing
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minilora

MODEL = "smollm2-135m"
ROWS = 2
LENGTH = 256  # the tokens of a row
RANK = 16


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The bytes at each address. Views share their memory, so this counts it only once."""
    found = [tensor.untyped_storage() for tensor in tensors]
    return {storage.data_ptr(): storage.nbytes() for storage in found}


def megabytes(tensors: Iterable[Tensor]) -> float:
    return sum(storages(tensors).values()) / 1e6


def random_examples(vocab: int) -> list[minilora.Example]:
    """Memory depends on how many tokens there are, and not on what they say."""
    rows = torch.randint(vocab, (ROWS, LENGTH + 1)).tolist()
    return [minilora.Example(ids, [False] + [True] * LENGTH) for ids in rows]


def measure(model: nn.Module, examples: list[minilora.Example], chunked: bool) -> dict[str, float]:
    """Take one step with AdamW, and return the megabytes of each kind."""
    batch = minilora.make_batch(examples)
    weights = [*model.parameters(), *model.buffers()]  # NF4's scales are buffers.
    addresses = storages(weights)
    activations = []
    logits = []

    def note(tensor: Tensor) -> Tensor:
        """Autograd calls this with each tensor that it keeps for backward."""
        tensor = tensor.detach()
        if tensor.untyped_storage().data_ptr() in addresses:
            return tensor  # A weight is counted already, and keeping it costs nothing more.
        if tensor.shape == (len(batch.targets), model.vocab):
            logits.append(tensor)
        else:
            activations.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        if chunked:
            loss = minilora.token_losses(model, batch).mean()
        else:
            loss = F.cross_entropy(minilora.token_logits(model, batch), batch.targets)
    loss.backward()

    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    optimizer.step()  # Adam makes its two running averages at its first step.
    states = [tensor for state in optimizer.state.values() for tensor in state.values()]
    sizes = {
        "weights": megabytes(weights),
        "gradients": megabytes(param.grad for param in trained),
        "optimiser": megabytes(states),
        "activations": megabytes(activations),
        "logits": megabytes(logits),
    }
    optimizer.zero_grad()
    return sizes


def main(model_name: str = MODEL) -> None:
    torch.manual_seed(0)
    results = {}
    model = minilora.load(model_name, dtype="fp32", device="cpu").model
    examples = random_examples(model.vocab)

    model.requires_grad_(True)
    results["full fine-tune"] = measure(model, examples, chunked=False)

    # LoRA (Hu et al., 2021): a frozen weight needs no gradient and no running averages.
    model.requires_grad_(False)
    minilora.add_lora(model, rank=RANK)
    results["LoRA"] = measure(model, examples, chunked=False)

    # QLoRA (Dettmers et al., 2023): the frozen linears are stored in 4 bits.
    model = minilora.load(model_name, dtype="fp32", device="cpu", quant="nf4").model
    minilora.add_lora(model, rank=RANK)
    results["QLoRA"] = measure(model, examples, chunked=False)

    # Checkpointing (Chen et al., 2016): keep only each layer's input, and run it again in backward.
    model.checkpointing = True
    results["with checkpointing"] = measure(model, examples, chunked=False)

    # The loss takes one block of the vocabulary at a time, so [targets, vocab] never exists.
    results["and a chunked loss"] = measure(model, examples, chunked=True)

    title = f"Memory held for a step of {ROWS * LENGTH:,} tokens in fp32"
    print(f"{title}, in MB:\n")
    print(" " * 18 + "".join(f"{kind:>12}" for kind in [*results["LoRA"], "total"]))
    for name, sizes in results.items():
        figures = [*sizes.values(), sum(sizes.values())]
        print(f"{name:18}" + "".join(f"{figure:12,.1f}" for figure in figures))
    print("\nA total is not a peak. It leaves out what lives only for a moment, such as the layer")
    print("that is being run again, a rebuilt NF4 matrix, or one block of logits.")
    drawing.save("memory", drawing.stacked_bars(title, "megabytes", results))


if __name__ == "__main__":
    main()
