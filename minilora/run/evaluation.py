"""Losses and scores over a set of examples. They do not depend on how the set is batched."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from minilora.core.batch import Group, make_batch
from minilora.core.loss import map_logits, plain_losses
from minilora.data.examples import Examples, Question, question_of
from minilora.errors import InputError
from minilora.models.decoder import Decoder, evaluating
from minilora.models.generate import DEFAULT_NEW_TOKENS, Sampling
from minilora.run.describe import Description
from minilora.run.loaded import Loaded
from minilora.run.metrics import Answer, Metric, choose_metrics, last_number, mean_reward
from minilora.run.rewards import rewards_of
from minilora.system.disk import Json
from minilora.system.terminal import chose, note
from minilora.training.distributed import ALONE, World
from minilora.training.objective import Objective, Sample, pass_sums

T = TypeVar("T")
GROUPS_AT_ONCE = 256  # These are sorted into passes together, so that many share their prefixes.
LONGEST_COUNTED = 2**18  # characters of a reference


def progress_bar(items: Iterable[T], text: str, total: int, world: World = ALONE) -> Iterable[T]:
    """It appears only if the wait is long."""
    return tqdm(items, text, total, leave=False, mininterval=3, delay=3, disable=not world.first)


def some_at_a_time(examples: Sequence[Group], world: World = ALONE) -> Iterator[list[Group]]:
    rest = iter(examples)
    count = math.ceil(len(examples) / GROUPS_AT_ONCE)
    for _ in progress_bar(range(count), "evaluating", count, world):
        yield list(islice(rest, GROUPS_AT_ONCE))


@torch.no_grad()
def evaluate_means(
    model: Decoder,
    objective: Objective,
    examples: Sequence[Group],
    micro_tokens: int,
    world: World = ALONE,
) -> dict[str, float]:
    """The mean "loss", and any further figures of the objective."""
    sums: dict[str, Any] = defaultdict(float)
    count = 0.0
    with evaluating(model):
        for groups in some_at_a_time(examples, world):
            count += objective.count([example for group in groups for example in group])
            for pass_examples, weight in world.passes(groups, micro_tokens):
                batch = make_batch(pass_examples, model.device)
                for name, value in pass_sums(objective, model, batch).items():
                    sums[name] += value.cpu().double() * weight
    return {name: total / count for name, total in world.sum_figures(sums).items()}


@torch.no_grad()
def example_sums(model: Decoder, examples: Sequence[Group], micro_tokens: int) -> Tensor:
    """[examples, 3]: the summed loss, the targets that were likeliest, and all targets."""

    def of_each_token(logits: Tensor, targets: Tensor) -> Tensor:
        losses = plain_losses(logits, targets)
        hits = logits.argmax(dim=-1) == targets
        return torch.stack([losses, hits, torch.ones_like(losses)], dim=1)  # [chunk, 3]

    sums = []
    with evaluating(model):
        for groups in some_at_a_time(examples):
            found = {}  # Passes change the examples' order, so each is known by its identity.
            for pass_examples, _ in ALONE.passes(groups, micro_tokens):
                batch = make_batch(pass_examples, model.device)
                values = map_logits(of_each_token, [model], batch).cpu().double()  # [targets, 3]
                for example, own in zip(pass_examples, values.split(batch.counts), strict=True):
                    found[id(example)] = own.sum(dim=0).tolist()
            sums += [found[id(example)] for group in groups for example in group]
    return torch.tensor(sums, dtype=torch.float64)


class Scoring(NamedTuple):
    """The model answers these questions, greedily, and the metrics score its answers."""

    questions: list[Question]
    metrics: dict[str, Metric]
    max_new_tokens: int


def plan_scoring(examples: Examples, description: Description) -> Scoring | None:
    """It refuses or warns now, before any weights are read, if these rows cannot be scored."""
    config = description.config
    metrics = choose_metrics([*description.plugins.metric, *(config.metric or ())])
    if config.samples and examples:
        if config.reward or description.plugins.reward:
            metrics = {"reward": mean_reward, **metrics}
        if not metrics:
            raise InputError(
                "The held-out rows are only prompts, so they have no loss, and need a reward or a "
                "metric. Give one, or use the script that does. To train without, add "
                "--eval-fraction 0."
            )
    if not metrics:
        return None
    if not examples:
        raise InputError(
            "A metric scores held-out rows, and this run has none. Give --eval-data or an "
            "--eval-fraction above 0, or drop the metric."
        )
    # The first of a group stands for it. For DPO, that is the chosen answer.
    questions = [
        question_of(first, description.form, description.max_length)
        for first, *_ in examples.groups
    ]
    for question in questions:
        if not question.prompt_ids:
            raise InputError(
                f"{question.place}: a metric needs a prompt to answer, and this row has none. Name "
                "its columns in --prompt-template and --response-template, say where its answer "
                "starts with --answer-after, or drop the metric."
            )
    if "number" in metrics:
        without = [one.place for one in questions if last_number(one.reference) is None]
        if without:
            note(
                f"Warning: {len(without):,} references have no number, so --metric number counts "
                f"them as wrong. The first is in {without[0]}."
            )

    encode = description.tokenizer.encode
    longest = max(len(encode(one.reference[:LONGEST_COUNTED])) for one in questions)
    # An untuned model seldom stops by itself, so this limit decides how long scoring takes.
    ample = min(2 * longest + 8, max(description.max_length, DEFAULT_NEW_TOKENS))
    needs_whole_answers = config.predictions or description.form.may_reason
    only_exact = list(metrics) == ["exact"] and not needs_whole_answers
    if config.max_new_tokens:
        limit, reason = config.max_new_tokens, "by --max-new-tokens"
    elif only_exact or longest >= DEFAULT_NEW_TOKENS:
        limit, reason = ample, "about twice the longest reference, and no more than an example"
    else:
        limit, reason = DEFAULT_NEW_TOKENS, "the default of --max-new-tokens"
    chose("metric", f"{' '.join(metrics)}, on greedy answers of up to {limit} tokens", reason)
    if longest > limit:
        note("Warning: some references are longer, so answers will be cut. Raise --max-new-tokens.")
    return Scoring(questions, metrics, limit)


def first_metric(scoring: Scoring | None) -> str | None:
    """It picks best/, and ranks the worst rows."""
    return next(iter(scoring.metrics)) if scoring else None


def add_scores(figures: Json, loaded: Loaded, scoring: Scoring) -> list[tuple[Answer, Sample]]:
    """Answer the questions greedily, and score them."""
    world = loaded.world
    final_answer = loaded.description.form.final_answer
    asked = [(tuple(one.prompt_ids), final_answer(one.reference)) for one in scoring.questions]
    references = defaultdict(list)
    for prompt, reference in asked:
        references[prompt].append(reference)
    # A prompt that repeats is answered once, and a batch of like lengths needs little padding.
    prompts = sorted(references, key=lambda prompt: (len(prompt), prompt))
    sampling = Sampling(scoring.max_new_tokens, batch_size=loaded.answers_at_once)
    made = loaded.complete(list(map(list, prompts)), sampling, world)
    found = dict(zip(prompts, progress_bar(made, "answering", len(prompts), world), strict=True))
    samples = [found[prompt] for prompt, _ in asked]
    rewards = [0] * len(samples)
    if "reward" in scoring.metrics:
        rewards = rewards_of(loaded, scoring.questions, samples)
    answers = [
        Answer(prompt, loaded.final_answer(sample), reference, references[prompt], reward)
        for (prompt, reference), sample, reward in zip(asked, samples, rewards, strict=True)
    ]
    for name, metric in scoring.metrics.items():
        if name in figures:
            raise InputError(f"The objective and a metric both log {name!r}. Rename one.")
        # A user's metric may be slow or random, and all processes must agree.
        figures[name] = world.from_first(metric(answers) if world.first else None)
    return list(zip(answers, samples, strict=True))
