"""`evaluate`: the mean loss on a data file."""

import json
import math

from minilora.errors import RunFailed
from minilora.loading.data import examples_from, open_evaluation_files
from minilora.loading.description import describe
from minilora.loading.loaded import load_model
from minilora.options.config import Config
from minilora.system.memory import tune_allocator
from minilora.system.messages import chose
from minilora.training.distributed import World
from minilora.training.evaluation import evaluate_means
from minilora.training.passes import BEST_PASS
from minilora.training.plugins import Plugins

LARGEST_LOSS = 700  # Above this, the perplexity is beyond a float.


def evaluate(config: Config, plugins: Plugins) -> None:
    sources = open_evaluation_files(config, plugins.expand)
    description = describe(config, plugins.family, [source.shape for source in sources])
    examples = examples_from(sources, description, config.max_rows)
    loaded = load_model(description, plugins.layer, longest=max(examples.lengths()))
    plugins.objective.start(loaded)
    tune_allocator(keep_freed=True)
    micro_tokens = config.micro_tokens
    if not isinstance(micro_tokens, int):
        micro_tokens = min(BEST_PASS[loaded.model.device.type], 4096)
        chose("micro-tokens", micro_tokens, "a good size for this device")

    means = evaluate_means(loaded.model, plugins.objective, examples, micro_tokens, World())
    loss = means["loss"]
    if not math.isfinite(loss) or (loss > LARGEST_LOSS and not plugins.has_objective):
        raise RunFailed(f"The loss is {loss}: the model overflows. Try --dtype bf16 or fp32.")
    shown = [f"{name} {mean:.4f}" for name, mean in means.items()]
    if plugins.has_objective:
        chose("objective", plugins.names()["objective"], "a plug-in, so there is no perplexity")
    else:
        means["perplexity"] = math.exp(loss)
        shown.append(f"perplexity {means['perplexity']:,.2f}")
    tokens = examples.trained.count(1)
    if config.json:
        print(json.dumps(means | {"trained_tokens": tokens}))
    else:
        print(f"{', '.join(shown)}, over {tokens:,} trained tokens")
