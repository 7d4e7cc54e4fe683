"""What the model will see, and which of it it will learn. Reads no weights."""

import json
import os
import re
import sys
from collections import Counter
from itertools import islice

from minilora.assemble import Assembly
from minilora.config import Config
from minilora.data.dataset import open_data
from minilora.data.examples import Example
from minilora.data.tokenizer import Tokenizer

SHOWN = 3


def marked(example: Example, tokenizer: Tokenizer, colour: bool) -> str:
    """The example's text, with the trained tokens in green or between [[ and ]]."""
    start, end = ("\x1b[32m", "\x1b[0m") if colour else ("[[", "]]")
    ids, trained = example
    cuts = [i for i in range(1, len(ids) + 1) if i == len(ids) or trained[i] != trained[i - 1]]
    text, result, done = tokenizer.decode(ids), "", 0
    for cut in cuts:
        reach = len(tokenizer.decode(ids[:cut]))  # a piece decoded alone would lose its spacing
        piece = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", lambda c: repr(c[0])[1:-1], text[done:reach])
        result, done = result + (start + piece + end if trained[cut - 1] else piece), reach
    return result


def histogram(lengths: list[int]) -> list[str]:
    low = min(lengths)
    width = (max(lengths) - low) // 8 + 1
    counts = Counter((length - low) // width for length in lengths)
    return [
        f"{low + n * width:>7,} to {low + (n + 1) * width - 1:<7,}{counts[n]:>8,} "
        + "#" * -(-40 * counts[n] // max(counts.values()))
        for n in range(max(counts) + 1)
    ]


def preview(config: Config) -> None:
    sources, held_out = open_data(config)
    parts = Assembly(config, sources + held_out)
    examples, _, _ = parts.split(sources, held_out)
    if config.json:
        for example in examples:
            print(json.dumps(example._asdict()))
        return
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"Trained tokens are {'green' if colour else 'between [[ and ]]'}.")
    for number, example in enumerate(islice(examples, SHOWN), 1):
        print(f"\n--- Example {number}: {len(example.ids)} tokens, {sum(example.trained)} trained")
        print(marked(example, parts.tokenizer, colour))
    print("\nTokens in an example:", *histogram(examples.lengths()), sep="\n")
