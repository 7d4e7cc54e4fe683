"""Metrics say whether answers are right, which a loss cannot. For each, higher is better."""

import importlib.util
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from minilora.errors import InputError
from minilora.files.record import plugin_name
from minilora.options.plugins import Function

# A number, with all that is joined to it: 1,234.5 or 1 1/2, but also 11:30 and 2024-01-05.
NUMBER = re.compile(
    r"""(?:(?<![a-z\d)]) (?P<minus>[-−]) [$€£]?)?    # A dash after a word, as in 3-4, is no sign.
    (?P<digits>
        \d+-\d+-\d+
        | (?<!\d,) \d+ (?:\.\d{3})* , \d+ (?!,?\d)      # 2,5 is one number, and 1,2,3 are three
        | (?: \d+ [ ] (?=\d+/\d) | (?<![\w.]) \. )?
          \d+ (?: [.:/^] \d+ )* (?: e[-+]?\d{1,3} (?!\d) )?
    )""",
    re.VERBOSE | re.IGNORECASE,
)
GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:[, \xa0\u202f]|\{,\}|\\,|,\\!)\d{3})+(?!\d)")
LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
# These scripts put no spaces between words. sacrebleu's `zh` tokenizer knows only the first.
CHINESE = re.compile("[\u3400-\u9fff]")
OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")  # Thai, kana, ...
# Results have these keys already, so a function cannot be logged under them.
# fmt: off
TAKEN = (
    "loss", "perplexity", "token_accuracy", "trained_tokens", "reward_accuracy", "reward_margin",
    "reward", "prompt", "reference", "response", "skipped_rows", "cut_rows",
)
# fmt: on


class Answer(NamedTuple):
    """No text here has reasoning, end tokens, or white space around it."""

    prompt_ids: tuple[int, ...]
    response: str
    reference: str
    references: list[str]  # of all rows with this prompt
    reward: float = 0  # in a run that has one


Metric = Callable[[list[Answer]], float]


def is_exact(response: str, reference: str) -> bool:
    if response == reference:
        return True
    with suppress(ValueError, ArithmeticError, RecursionError):
        return json_value(response) == json_value(reference)
    return False


def json_value(text: str) -> Any:
    """Each number is wrapped, since in Python `true` would otherwise equal 1."""

    def wrapped(number: str) -> tuple[Decimal]:
        return (Decimal(number),)

    return json.loads(text, parse_int=wrapped, parse_float=wrapped)


def last_number(text: str) -> Fraction | str | None:
    """Its value, or else its spelling, as for a time or a date."""
    text = GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)  # as in 1 1/2
    found = NUMBER.findall(LATEX_FRACTION.sub(r"\1\2/\3\4", text))
    if not found:
        return None
    minus, digits = found[-1]
    digits = digits.replace(",", ".")  # Any comma that is left is a decimal one.
    with suppress(ValueError, ZeroDivisionError):
        return sum(map(Fraction, digits.split()), Fraction()) * (-1 if minus else 1)
    return minus + digits


def has_same_number(response: str, reference: str) -> bool:
    wanted = last_number(reference)
    return wanted is not None and last_number(response) == wanted


def share_right(is_right: Callable[[str, str], bool], answers: list[Answer]) -> float:
    return fmean(is_right(answer.response, answer.reference) for answer in answers)


def mean_reward(answers: list[Answer]) -> float:
    return fmean(answer.reward for answer in answers)


def bleu(answers: list[Answer]) -> float:
    """BLEU (Papineni et al., 2002). A prompt counts once, with all its rows as its references."""
    import sacrebleu

    text = "".join(answer.reference for answer in answers)
    words = "13a"
    for script, tokenizer in ((CHINESE, "zh"), (OTHER_UNSPACED, "char")):
        if len(script.findall(text)) > len(text) / 10:
            words = tokenizer
    distinct = {answer.prompt_ids: answer for answer in answers}.values()
    streams = list(zip_longest(*(answer.references for answer in distinct)))
    # Without the effective order, answers of under four words would score 0 even if right.
    scorer = sacrebleu.BLEU(lowercase=True, tokenize=words, effective_order=True)
    return scorer.corpus_score([answer.response for answer in distinct], streams).score


BUILT_IN: dict[str, Metric] = {
    "exact": partial(share_right, is_exact),
    "number": partial(share_right, has_same_number),
    "bleu": bleu,
}


def call_function(function: Function, answers: list[Answer]) -> float:
    score = function([one.response for one in answers], [one.reference for one in answers])
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):
        return score.__float__()  # Unlike float(), this takes no text.
    raise InputError(
        f"The metric {plugin_name(function)} returned a {type(score).__name__}. It must return "
        "one number for all rows."
    )


def choose_metrics(wanted: Sequence[str | Function]) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for entry in wanted:
        if callable(entry):
            name, metric = plugin_name(entry), partial(call_function, entry)
        elif entry not in BUILT_IN:
            raise InputError(f"--metric is {entry!r}. Valid: {', '.join(BUILT_IN)}.")
        elif entry == "bleu" and importlib.util.find_spec("sacrebleu") is None:
            raise InputError("--metric bleu needs sacrebleu. Run `pip install sacrebleu`.")
        else:
            name, metric = entry, BUILT_IN[entry]  # type: ignore[assignment]
        if name in TAKEN or metrics.setdefault(name, metric) is not metric:
            raise InputError(
                f"A metric is called {name!r}, and so is another figure. Give the function "
                "a __name__ of its own."
            )
    return metrics
