import json
import random
from fractions import Fraction

import pytest
import sacrebleu

from minilora.errors import InputError
from minilora.run.metrics import Answer, choose_metrics


def score(name, responses, references, prompts=None):
    prompts = prompts or range(len(responses))
    triples = list(zip(prompts, responses, references, strict=True))
    rows = [Answer((p,), a, b, [c for q, _, c in triples if q == p]) for p, a, b in triples]
    (metric,) = choose_metrics([name]).values()
    return metric(rows), [metric([row]) for row in rows]


@pytest.mark.parametrize(
    ("response", "reference", "right"),
    [
        ("card_arrival", "card_arrival", 1),
        ("Card_arrival", "card_arrival", 0),
        ("a  b", "a b", 0),
        ('{"b":[1,2.0],\n "a":"\\u00e9"}', '{"a": "é", "b": [1.00, 2]}', 1),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": 0}', '{"a": false}', 0),
        ('{"a": "1"}', '{"a": 1}', 0),
        ("[1]", "[[1]]", 0),
        ("[1, 2]", "[2, 1]", 0),
        ('{"a": 1} and more', '{"a": 1}', 0),
        ('"yes"', "yes", 0),
        ("007", "7", 0),
        ("12345678901234567890.1", "12345678901234567890.2", 0),
        ("NaN", "NaN", 1),
        ("1e99999999999999999999", "1", 0),
        pytest.param("[" * 100_000, "[]", 0, id="deep"),
    ],
)
def test_exact(response, reference, right):
    assert score("exact", [response], [reference]) == (right, [right])


@pytest.mark.parametrize(
    ("response", "reference", "right"),
    [
        ("So 3 + 4 make 7.", "3+4=<<3+4=7>>7\n#### 7", 1),
        ("7, and not 8", "7", 0),
        ("$1,234.50", "1234.5", 1),
        ("1,2,3", "3", 1),
        ("1,2345", "2345", 0),
        ("2/7", "5/7", 0),
        (r"\frac{2}{7}", r"\dfrac{5}{7}", 0),
        (r"\boxed{\frac{1}{8}}", "0.125", 1),
        (r"-\frac12", "-0.5", 1),
        (r"2\frac{1}{2}", "2 1/2", 1),
        ("2 1/2", "3 1/2", 0),
        ("0.2", "1/5", 1),
        ("1/0", "2/0", 0),
        ("7,5", "4,5", 0),
        ("7,5", "7.5", 1),
        ("0,750", "750", 0),
        ("2.234,56", "1.234,56", 0),
        ("at 9:15", "8:15", 0),
        ("at 9:15.", "9:15", 1),
        ("2020-01-05", "2021-01-05", 0),
        ("2^3", "5^3", 0),
        ("结果是-8", "8", 0),
        ("结果是-8", "-8", 1),
        ("12{,}300", "12300", 1),
        ("10 000", "20 000", 0),
        ("10\u202f000", "10,000", 1),
        ("-5", "5", 0),
        ("it is −5", "-5", 1),
        ("a loss of -$5", "-5", 1),
        ("pages 10-15", "15", 1),
        (".5", "0.50", 1),
        ("so...5", "5", 1),
        ("2e-3", "0.002", 1),
        ("18%", "18", 1),
        ("9007199254740993", "9007199254740992", 0),
        ("none", "none", 0),
        ("", "0", 0),
    ],
)
def test_number(response, reference, right):
    assert score("number", [response], [reference]) == (right, [right])


@pytest.mark.parametrize("seed", range(5))
def test_shares_follow_the_values_that_the_texts_were_written_from(seed):
    rng = random.Random(seed)
    values = [Fraction(rng.randint(-(10**7), 10**7), 4) for _ in range(3)]
    pairs = [(rng.choice(values), rng.choice(values)) for _ in range(40)]
    share = sum(a == b for a, b in pairs) / len(pairs)
    said = [f"From {rng.randint(0, 99)} we get {float(a):,.3f}." for a, _ in pairs]
    assert score("number", said, [str(float(b)) for _, b in pairs])[0] == pytest.approx(share)
    said = [json.dumps({"y": None, "x": float(a)}, indent=rng.choice([0, 2])) for a, _ in pairs]
    wanted = [json.dumps({"x": float(b), "y": None}) for _, b in pairs]
    assert score("exact", said, wanted)[0] == pytest.approx(share)


def test_bleu_takes_the_rows_of_one_prompt_as_its_references():
    oak, elm = "The Oak is a pub by the river.", "The Elm serves cheap food in town."
    wanted = [
        "the oak is a pub near the river .",
        "The Elm has cheap food in town.",
        "By the river.",
    ]
    overall, by_row = score("bleu", [oak, elm, oak], wanted, prompts=[1, 2, 1])
    streams = [wanted[:2], [wanted[2], wanted[1]]]  # A repeated reference changes nothing.
    assert 20 < overall == sacrebleu.corpus_bleu([oak, elm], streams, lowercase=True).score < 90
    assert by_row[0] == by_row[2] == sacrebleu.sentence_bleu(oak, wanted[::2], lowercase=True).score


def test_mistakes_are_named(monkeypatch):
    def loss(responses, references):
        return [1.0]

    with pytest.raises(InputError, match="Valid: exact, number, bleu"):
        choose_metrics(["BLEU"])
    for twins in ([loss], [lambda a, b: 0, lambda a, b: 1]):
        with pytest.raises(InputError, match="__name__"):
            choose_metrics(twins)
    with pytest.raises(InputError, match="returned a list"):
        score(lambda a, b: loss(a, b), ["a"], ["a"])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install sacrebleu"):
        choose_metrics(["bleu"])


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("今天天气很好", "明日有雨"),
        ("これはとてもたのしい", "あすゆきがふる"),
        ("สวัสดีตอนเช้า", "ขุมพลัง"[:3]),
        ("Rye", "Oats"),
    ],
)
def test_bleu_is_100_for_the_same_text_in_any_script(text, other):
    assert score("bleu", [text], [text]) == (pytest.approx(100), [pytest.approx(100)])
    assert score("bleu", [other], [text])[0] < 10
