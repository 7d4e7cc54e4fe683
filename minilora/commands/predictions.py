"""The worst few of the examples that `evaluate` has scored."""

from minilora.data.questions import Question
from minilora.system.disk import Json

WORST_SHOWN = 5
LONGEST_TEXT = 200


def worst_rows(
    questions: list[Question], lines: list[Json], ranked: list[int], metric: str | None
) -> str:
    """Among the examples at `ranked`: the lowest scores, and among equals the highest losses."""

    def rank(index: int) -> tuple[float, float]:
        score = lines[index][metric] if metric else None
        return score or 0, -lines[index]["loss"]

    order = f"{metric}, then by loss" if metric else "loss"
    text = [f"The worst rows, by {order}. Check that their references are right:"]
    if metric in ("exact", "number"):
        wrong = sum(lines[index][metric] == 0 for index in ranked)
        text.insert(0, f"{wrong:,} of {len(ranked):,} answers are wrong.")
    for index in sorted(ranked, key=rank)[:WORST_SHOWN]:
        line = lines[index]
        score = f", {metric} {line[metric]:g}" if metric and line[metric] is not None else ""
        text.append(f"{questions[index].place}: loss {line['loss']:.2f}{score}")
        for key in ("prompt", "reference", "response"):
            if line.get(key) or (key == "response" and key in line):
                text.append(f"  {key:<11}{shortened(line[key])!r}")
    return "\n".join(text)


def shortened(text: str) -> str:
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
