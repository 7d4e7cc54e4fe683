"""What `evaluate` measures without generating: the objective's loss, and the token accuracy."""

import math
from dataclasses import replace

from torch import Tensor

from minilora.commands import run_rows
from minilora.data.examples import Examples
from minilora.errors import RunFailed
from minilora.loading.description import Description, describe
from minilora.loading.loaded import Loaded, load_model
from minilora.loading.skeleton import make_skeleton
from minilora.options.sources import check_still_there
from minilora.system.messages import chose
from minilora.training.distributed import World
from minilora.training.dpo import pair_sums
from minilora.training.evaluation import evaluate_means, example_sums
from minilora.training.passes import BEST_PASS, largest_useful_pass
from minilora.training.past_run import PastRun
from minilora.training.plugins import Plugins
from minilora.training.setup.resume import check_adapter

LARGEST_LOSS = 700  # Above this, the perplexity is beyond a float.


def loss_figures(
    loaded: Loaded, plugins: Plugins, examples: Examples, reference: Tensor | None
) -> tuple[dict[str, float], list[float]]:
    """The figures that need no generation, and each example's mean loss for a trained token."""
    micro_tokens = tokens_in_a_pass(loaded, examples)
    losses, hits = example_sums(loaded.model, examples, micro_tokens)  # each [examples]
    tokens = examples.trained.count(1)
    token_loss = losses.sum().item() / tokens
    if reference is not None:
        loss, sums = pair_sums(-losses, -reference, loaded.description.config.beta)
        sums = {"loss": loss} | sums
        figures = {name: total.item() / examples.group_count for name, total in sums.items()}
    elif plugins.has_objective:
        chose("objective", plugins.names()["objective"], "a plug-in, so there is no perplexity")
        plugins.objective.start(loaded)
        figures = evaluate_means(loaded.model, plugins.objective, examples, micro_tokens, World())
    else:
        perplexity = math.exp(token_loss) if token_loss < LARGEST_LOSS else math.inf
        figures = {"loss": token_loss, "perplexity": perplexity}
    if not math.isfinite(figures["loss"] + figures.get("perplexity", 0) + token_loss):
        raise RunFailed(
            f"The loss is {figures['loss']}: the model overflows. Try --dtype bf16 or fp32."
        )
    figures["token_accuracy"] = hits.sum().item() / tokens
    pairs = zip(losses.tolist(), examples, strict=True)
    return figures, [loss / sum(example.trained) for loss, example in pairs]


def reference_losses(
    run: PastRun | None, scored: Description, plugins: Plugins, examples: Examples
) -> Tensor:
    """DPO's reference is the model as its run started. It is freed before the trained one loads."""
    config = scored.config
    start = replace(config, adapter=None, chat_template="none")
    if config.adapter and scored.brings_tokenizer:
        start = replace(start, tokenizer=config.tokenizer or config.adapter)
    if run:
        of_model = ("model", "revision", "tokenizer", "add_tokens", "quant")
        wanted = ("adapter",) if config.adapter else ("adapter", *of_model)
        start = replace(start, **run_rows.settings_of(run, wanted))
    for place in (start.adapter, start.model):
        check_still_there("reference", place, "correct it in the run's run.toml")
    reason = "the model as the run started" if run else "no run shows another start"
    chose("reference", start.adapter or start.model, reason)

    description = describe(start, plugins.family)
    loaded = load_model(description, plugins.layer, longest=max(examples.lengths()))
    if run and start.adapter:  # That adapter may have been trained further since.
        start_weights = run.progress().start_weights
        fingerprints = make_skeleton(description, plugins.layer).adapter.fingerprints or {}
        check_adapter(run.origin(), start.adapter, fingerprints, bool(start_weights))
        weights = dict(loaded.model.named_parameters()) | dict(loaded.model.named_buffers())
        for name, saved in start_weights.items():
            if name in weights and weights[name].shape == saved.shape:
                weights[name].data.copy_(saved)
    losses, _ = example_sums(loaded.model, examples, tokens_in_a_pass(loaded, examples))
    return losses


def tokens_in_a_pass(loaded: Loaded, examples: Examples) -> int:
    micro_tokens = loaded.description.config.micro_tokens
    if isinstance(micro_tokens, int):
        return micro_tokens
    usual = min(BEST_PASS[loaded.model.device.type], 4096)
    first = [examples.group(index) for index in range(min(64, examples.group_count))]
    # A long shared prefix is worth a larger pass, but with no memory plan, only up to two rows.
    most = max(usual, 2 * max(examples.lengths()))
    micro_tokens = min(largest_useful_pass([first], usual), most)
    chose("micro-tokens", micro_tokens, "a good size for this device and these rows")
    return micro_tokens
