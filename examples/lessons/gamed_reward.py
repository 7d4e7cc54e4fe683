"""What does a model learn from a reward: what we meant, or what we wrote?

We want a short question about a given noun. We have no answers to show, but we can check one. So
GRPO samples answers, and makes those that pass likelier.

The first check seems to say it all. Look at its score, and then at its answers: the cheapest way to
name the noun in a question is to hand the prompt back. The second check closes that gap.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import minilora

MODEL = "smollm2-135m-instruct"
PROMPT = "Ask one short question about a {}."
SETTINGS: dict[str, Any] = {"batch_size": 4, "steps": 24, "max_new_tokens": 20, "seed": 0}
FOLDER = Path("runs/lessons/gamed_reward")
WORDS = """
river bicycle teacher candle garden piano tiger winter castle doctor mirror forest rocket kitchen
island violin dragon market bridge farmer window desert robot camera harbor letter monkey tunnel
pirate blanket volcano library ladder spider village clock sailor pumpkin tower rabbit hammer
circus glacier lantern soldier bakery whale train meadow painter wallet storm turtle church guitar
planet basket wizard valley horse museum pencil queen beach parrot factory compass baker cave
dolphin tent king lake button snake theater rainbow dentist boat cookie mountain wolf school
feather truck dancer moon bottle penguin farm sword nurse cloud table lion prison flower captain
map frog hotel diamond singer tree phone bear palace drum student star carpet fox station cake
knight pond shoe camel temple kite hunter comet chair duck city ring judge jungle lamp shark
cottage book thief ship coin goat park ghost key mouse road crown pilot door
"""
NOUNS = WORDS.split()
HELD_OUT = NOUNS[::3]


def is_a_question(response: str, row: dict[str, Any], ended: bool) -> bool:
    is_one_question = bool(re.fullmatch(r'[A-Z][^.?!:"\n]+\?', response))
    return ended and is_one_question and row["noun"] in response.lower()


def echoes(response: str) -> bool:
    return bool(re.search(r"\b(ask|short|question)", response.lower()))


def is_its_own_question(response: str, row: dict[str, Any], ended: bool) -> bool:
    return is_a_question(response, row, ended) and not echoes(response)


def write_rows(name: str, nouns: list[str]) -> Path:
    """The model sees only the prompt. The noun is for the reward."""
    path = FOLDER / name
    rows = [{"prompt": PROMPT.format(noun), "noun": noun} for noun in nouns]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def learn(model: str, reward: Callable[..., bool]) -> tuple[list[float], list[str]]:
    """The held-out reward at each evaluation, and the trained model's held-out answers."""
    result = minilora.train(
        model,
        data=write_rows("train.jsonl", [noun for noun in NOUNS if noun not in HELD_OUT]),
        eval_data=write_rows("held-out.jsonl", HELD_OUT),
        objective="grpo",
        reward=reward,
        output=FOLDER / reward.__name__,
        overwrite=True,
        **SETTINGS,
    )
    scores = [record["eval_reward"] for record in result.history if "eval_reward" in record]
    prompts = [PROMPT.format(noun) for noun in HELD_OUT]
    trained = minilora.load(adapter=result.folder)
    return scores, trained.generate(prompts, max_new_tokens=SETTINGS["max_new_tokens"])


def main(model: str = MODEL) -> None:
    results = {reward: learn(model, reward) for reward in (is_a_question, is_its_own_question)}
    print(f"\n{'reward':<20}{'before':>8}{'after':>8}{'echoes':>8}   an answer")
    for reward, (scores, answers) in results.items():
        shares = (scores[0], scores[-1], fmean(map(echoes, answers)))
        cells = "".join(f"{share:>8.0%}" for share in shares)
        print(f"{reward.__name__:<20}{cells}   {answers[1]!r}")


if __name__ == "__main__":
    main()
