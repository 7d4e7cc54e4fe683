"""`preview`: what the model will see, and which of it it will learn. It reads no weights."""

import json
from itertools import chain, groupby, islice

from minilora.chat.tokenizer import Tokenizer
from minilora.core.batch import Example
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.checkpoint import new_progress
from minilora.run.prepare import read_data
from minilora.system.terminal import printable

EXAMPLES_SHOWN = 3


def preview(config: Config, plugins: Plugins) -> None:
    description, data = read_data(config, plugins, new_progress())
    examples = chain.from_iterable(data.whole)
    if config.json:
        for example in examples:
            print(json.dumps(example._asdict()))
        return

    print("Trained tokens are between [[ and ]].")
    for number, example in enumerate(islice(examples, EXAMPLES_SHOWN), 1):
        print(f"\n--- Example {number}: {len(example.ids)} tokens, {sum(example.trained)} trained")
        print(marked(example, description.tokenizer))
    lengths = sorted(data.whole.lengths())
    print(
        f"\nHalf of the examples have at most {lengths[len(lengths) // 2]:,} tokens, and 95% at "
        f"most {lengths[len(lengths) * 19 // 20]:,}. The longest has {lengths[-1]:,}."
    )


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with the trained tokens between [[ and ]]."""
    text = tokenizer.decode(example.ids)
    result = ""
    tokens_done = 0
    start = 0
    for is_trained, stretch in groupby(example.trained):
        tokens_done += len(list(stretch))
        # A piece that is decoded alone would lose its spacing, so we decode up to its end.
        end = len(tokenizer.decode(example.ids[:tokens_done]))
        piece = printable(text[start:end])
        result += f"[[{piece}]]" if is_trained else piece
        start = end
    return result
