"""Metrics say whether answers are right, which a loss cannot. For each, higher is better."""

import importlib.util
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple, SupportsFloat

from minilora.errors import InputError, did_you_mean
from minilora.formats.record import plugin_name

# A user's own metric takes the responses and their references.
Function = Callable[[list[str], list[str]], float]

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
TAKEN = (
    *("loss", "perplexity", "token_accuracy", "trained_tokens", "reward_accuracy", "reward_margin"),
    *("prompt", "reference", "response", "skipped_rows", "cut_rows"),
)


class Answered(NamedTuple):
    prompt_ids: tuple[int, ...]
    response: str  # Neither text has reasoning, end tokens, or white space around it.
    reference: str


class Metric(NamedTuple):
    name: str
    overall: Callable[[list[Answered]], float]
    by_row: Callable[[list[Answered]], Sequence[float | None]]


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


def share_that(name: str, is_right: Callable[[str, str], bool]) -> Metric:
    def by_row(rows: list[Answered]) -> list[float]:
        return [float(is_right(row.response, row.reference)) for row in rows]

    return Metric(name, lambda rows: fmean(by_row(rows)), by_row)


def references_by_prompt(rows: list[Answered]) -> dict[tuple[int, ...], list[str]]:
    references = defaultdict(list)
    for row in rows:
        references[row.prompt_ids].append(row.reference)
    return references


def bleu_for(rows: list[Answered]) -> Any:
    """BLEU (Papineni et al., 2002), over the words or the characters of these references."""
    import sacrebleu

    text = "".join(row.reference for row in rows)
    words = "13a"
    for script, tokenizer in ((CHINESE, "zh"), (OTHER_UNSPACED, "char")):
        if len(script.findall(text)) > len(text) / 10:
            words = tokenizer
    # Without the effective order, answers of under four words would score 0 even if right.
    return sacrebleu.BLEU(lowercase=True, tokenize=words, effective_order=True)


def corpus_bleu(rows: list[Answered]) -> float:
    """A prompt counts once, with all its rows as its references."""
    references = references_by_prompt(rows)
    responses = {row.prompt_ids: row.response for row in rows}
    streams = list(zip_longest(*references.values()))  # None where a prompt has fewer references
    return bleu_for(rows).corpus_score(list(responses.values()), streams).score


def sentence_bleus(rows: list[Answered]) -> list[float]:
    bleu = bleu_for(rows)
    references = references_by_prompt(rows)
    responses = {row.prompt_ids: row.response for row in rows}
    scores = {}
    for prompt, response in responses.items():
        scores[prompt] = bleu.sentence_score(response, references[prompt]).score
    return [scores[row.prompt_ids] for row in rows]


BUILT_IN = {
    "exact": share_that("exact", is_exact),
    "number": share_that("number", has_same_number),
    "bleu": Metric("bleu", corpus_bleu, sentence_bleus),
}


def call(function: Function, rows: list[Answered]) -> float:
    score = function([row.response for row in rows], [row.reference for row in rows])
    with suppress(TypeError, ValueError, RuntimeError):  # An array of several values raises these.
        if isinstance(score, SupportsFloat):
            return float(score)
    raise InputError(
        f"The metric {plugin_name(function)} returned a {type(score).__name__}. It must return "
        "one number for all rows."
    )


def call_on_each(function: Function, rows: list[Answered]) -> list[float | None]:
    """A figure such as a correlation has no value for one row alone."""
    scores: list[float | None] = []
    for row in rows:
        try:
            scores.append(call(function, [row]))
        except (ArithmeticError, ValueError):
            scores.append(None)
    return scores


def choose_metrics(wanted: Sequence[str | Function]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    for entry in wanted:
        if isinstance(entry, str):
            metric = built_in(entry)
        else:
            metric = Metric(plugin_name(entry), partial(call, entry), partial(call_on_each, entry))
        if metric.name in TAKEN or metrics.setdefault(metric.name, metric) is not metric:
            raise InputError(
                f"A metric is called {metric.name!r}, and so is another figure. Give the function "
                "a __name__ of its own."
            )
    return list(metrics.values())


def built_in(name: str) -> Metric:
    if name not in BUILT_IN:
        guess = did_you_mean(name, BUILT_IN)
        raise InputError(f"--metric is {name!r}. {guess}Valid: {', '.join(BUILT_IN)}.")
    if name == "bleu" and importlib.util.find_spec("sacrebleu") is None:
        raise InputError("--metric bleu needs sacrebleu. Run `pip install sacrebleu`.")
    return BUILT_IN[name]
