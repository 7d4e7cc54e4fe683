"""The model answers held-out questions, greedily, and metrics score its answers."""

import time
from dataclasses import dataclass

from tqdm import tqdm

from minilora.data.chat import Format
from minilora.data.examples import Examples
from minilora.data.questions import Question, question_of
from minilora.errors import InputError
from minilora.loading.loaded import Answer, Loaded, complete
from minilora.models.sampling import DEFAULT_NEW_TOKENS, Sampling
from minilora.system.messages import chose, note
from minilora.training.distributed import World
from minilora.training.metrics import BUILT_IN, Answered, Metric, last_number

LONGEST_COUNTED = 2**18  # characters of a reference
QUIET_SECONDS = 10  # between lines of progress, when there is no terminal


@dataclass(frozen=True)
class Scoring:
    questions: list[Question]
    metrics: list[Metric]
    max_new_tokens: int


def questions_of(examples: Examples, form: Format, max_length: int) -> list[Question]:
    pairs = zip(examples, examples.texts, strict=True)
    return [question_of(example, text, form, max_length) for example, text in pairs]


def plan_scoring(
    questions: list[Question],
    metrics: list[Metric],
    form: Format,
    max_length: int,
    max_new_tokens: int | None,
    shows_responses: bool = False,
) -> Scoring:
    """Refuses or warns now, before any weights are read, if these rows cannot be scored."""
    for question in questions:
        if not question.prompt_ids:
            raise InputError(
                f"{question.place}: a metric needs a prompt to answer, and this row has none. Name "
                "its columns in --prompt-template and --response-template, say where its answer "
                "starts with --answer-after, or drop the metric."
            )
    if BUILT_IN["number"] in metrics:
        check_numbers(questions)
    references = [question.reference[:LONGEST_COUNTED] for question in questions]
    lengths = [len(form.tokenizer.encode(reference)) for reference in references]

    # An untuned model seldom stops by itself, so this limit decides how long scoring takes.
    ample = 2 * max(lengths) + 8
    most = max(max_length, DEFAULT_NEW_TOKENS)
    if max_new_tokens:
        limit, reason = max_new_tokens, "as set"
    elif ample > most and max(lengths) >= DEFAULT_NEW_TOKENS:
        limit, reason = most, "the references are long, and no example is longer than that"
    elif metrics == [BUILT_IN["exact"]] and not (shows_responses or form.may_reason):
        limit, reason = ample, "no answer that is over twice the longest reference can be exact"
    elif max(lengths) >= DEFAULT_NEW_TOKENS:
        limit, reason = ample, "about twice the longest reference"
    else:
        limit, reason = DEFAULT_NEW_TOKENS, "the default of --max-new-tokens"
    names = " ".join(metric.name for metric in metrics)
    chose("metric", f"{names}, on greedy answers of up to {limit} tokens", reason)
    too_long = sum(length > limit for length in lengths)
    if too_long:
        note(
            f"Warning: {too_long:,} of {len(lengths):,} references are longer than that, so their "
            f"answers will be cut. Raise --max-new-tokens."
        )
    return Scoring(questions, metrics, limit)


def check_numbers(questions: list[Question]) -> None:
    without = [question.place for question in questions if last_number(question.reference) is None]
    if without:
        note(
            f"Warning: {len(without):,} of {len(questions):,} references have no number, so "
            f"--metric number counts them as wrong. The first is in {without[0]}."
        )


def answer_questions(loaded: Loaded, scoring: Scoring, at_once: int, world: World) -> list[Answer]:
    """Greedy answers draw no random number, so this changes nothing about a run's training."""
    asked = [tuple(question.prompt_ids) for question in scoring.questions]
    # A prompt that repeats is answered once, and a batch of like lengths needs little padding.
    prompts = sorted(set(asked), key=lambda prompt: (len(prompt), prompt))
    batches = [prompts[start : start + at_once] for start in range(0, len(prompts), at_once)]
    if not world.sharded:  # Sharded processes fetch each layer together, so each answers all.
        batches = batches[world.rank :: world.size]

    sampling = Sampling(scoring.max_new_tokens, batch_size=at_once)
    own: dict[tuple[int, ...], Answer] = {}
    mine = [prompt for batch in batches for prompt in batch]
    total = len(mine)
    hidden = None if world.first else True  # With None, tqdm shows its bar only in a terminal.
    said_at = time.monotonic()
    with tqdm(desc="answering", total=total, delay=1, leave=False, disable=hidden) as bar:
        answers = complete(loaded, [list(prompt) for prompt in mine], sampling)
        for prompt, answer in zip(mine, answers, strict=True):
            own[prompt] = answer
            bar.update()
            if bar.disable and time.monotonic() - said_at > QUIET_SECONDS:
                note(f"answering: {len(own):,}/{total:,} prompts")
                said_at = time.monotonic()
    found: dict[tuple[int, ...], Answer] = {}
    for of_one_rank in world.gather(own):
        found |= of_one_rank
    return [found[prompt] for prompt in asked]


def to_score(questions: list[Question], answers: list[Answer], form: Format) -> list[Answered]:
    rows = []
    for question, answer in zip(questions, answers, strict=True):
        reference = form.final_answer(question.reference)
        rows.append(Answered(tuple(question.prompt_ids), answer.final, reference))
    return rows


def held_out_scores(
    loaded: Loaded, scoring: Scoring, at_once: int, world: World
) -> dict[str, float]:
    answers = answer_questions(loaded, scoring, at_once, world)
    scores = {}
    if world.first:  # A user's metric may be slow or random, and all processes must agree.
        rows = to_score(scoring.questions, answers, loaded.description.form)
        scores = {metric.name: metric.overall(rows) for metric in scoring.metrics}
    return world.from_first(scores)


def joined(figures: dict[str, float], scores: dict[str, float]) -> dict[str, float]:
    both = sorted(figures.keys() & scores.keys())
    if both:
        raise InputError(f"The objective and a metric both log {both[0]!r}. Rename one.")
    return figures | scores
