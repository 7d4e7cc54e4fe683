"""What a run has to show: its size, a sample answer, and a prompt to try."""

from minilora.core.adapt import trainable
from minilora.core.quant import QuantLinear
from minilora.data.chat import Format
from minilora.data.dataset import Source
from minilora.data.examples import Examples
from minilora.data.templates import RowTemplate
from minilora.errors import InputError
from minilora.loading.loaded import Loaded, complete
from minilora.models.decoder import Decoder
from minilora.models.sampling import Sampling
from minilora.system.messages import chose

SAMPLE_TOKENS = 48


def count_parameters(model: Decoder) -> tuple[int, int]:
    """How many train, and how many there are. A quantised layer counts as its whole matrix."""
    total = sum(param.numel() for param in model.parameters())
    for module in model.modules():
        if isinstance(module, QuantLinear):
            total += module.in_features * module.out_features - module.packed.numel()
    trained = sum(param.numel() for param in trainable(model).values())
    chose("parameters", f"{trained:,} trainable of {total:,}", f"{trained / total:.2%}")
    return trained, total


def sample_prompt(examples: Examples) -> list[int]:
    """The first example up to its first answer, or the start of a plain text."""
    ids = examples[0].ids
    length = examples.prompt_lengths[0] or min(32, len(ids) // 2)
    return ids[:length]


def sample_answer(loaded: Loaded, prompt: list[int]) -> str:
    (answer,) = complete(loaded, [prompt], Sampling(SAMPLE_TOKENS))
    return answer.text if answer.ended else f"{answer.text} [...]"


def prompt_to_try(source: Source, form: Format) -> str:
    """The start of the data's first prompt, as a user would type it."""
    shape = source.shape
    row = source.first
    if isinstance(shape.prompt, RowTemplate):
        text = next((cell for cell in shape.prompt.cells(row) if cell), "")
    else:
        # This row may be one that was skipped, and so was never read.
        try:
            content = source.reading.read_prompt(row, shape, str)
        except InputError:
            content = ""
        marker = form.wording.answer_after
        if isinstance(content, str) and marker and marker in content:
            return content.rpartition(marker)[0].lstrip("-")[-1000:] + marker
        if isinstance(content, str):
            text = content[:60]
        else:
            text = next((turn.text for turn in content.turns if turn.role == "user"), "")
    one_line = " ".join(text.split())[:200]
    return one_line.lstrip("- ") or "Hello"  # A leading dash would read as a flag.
