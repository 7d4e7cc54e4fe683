"""The mean loss over a set's trained tokens. It does not depend on how the set is batched."""

import json
import math

import torch
from tqdm import tqdm

from minilora.assemble import Assembly
from minilora.config import Config
from minilora.data.batches import BEST_PASS, make_batch
from minilora.data.dataset import open_files
from minilora.data.examples import Examples
from minilora.device import tune_allocator
from minilora.distributed import World
from minilora.messages import RunFailed, chose
from minilora.models.decoder import Decoder, evaluating
from minilora.step import token_losses

ROWS_AT_ONCE = 256  # are sorted into passes together, so that many share their prefixes


@torch.no_grad()
def mean_loss(model: Decoder, examples: Examples, micro_tokens: int, world: World) -> float:
    total, starts = 0.0, range(0, len(examples), ROWS_AT_ONCE)
    for start in tqdm(starts, "evaluating", delay=5, leave=False, disable=not world.first or None):
        some = [examples[i] for i in range(start, min(start + ROWS_AT_ONCE, len(examples)))]
        share = torch.zeros((), device=model.device)
        with evaluating(model):
            for rows, weight in world.passes(some, micro_tokens):
                share += token_losses(model, make_batch(rows, model.device)).sum() * weight
        total += world.sum(share).item()
    return total / examples.trained.count(1)


def evaluate(config: Config) -> None:
    sources = open_files(config, config.data, held_out=True)
    parts = Assembly(config, sources)
    examples = parts.examples(sources, config.max_rows)
    parts.load_for_use(max(examples.lengths()))
    tune_allocator(roomy=True)
    if not isinstance(size := config.micro_tokens, int):
        size = min(BEST_PASS[parts.model.device.type], 4096)
        chose("micro-tokens", size, "a good size for this device")
    loss, tokens = mean_loss(parts.model, examples, size, World()), examples.trained.count(1)
    if not loss < 700:  # NaN too
        raise RunFailed(f"The loss is {loss}: the model overflows. Try --dtype bf16 or fp32.")
    result = {"loss": loss, "perplexity": math.exp(loss), "trained_tokens": tokens}
    text = f"loss {loss:.4f}, perplexity {math.exp(loss):,.2f}, over {tokens:,} trained tokens"
    print(json.dumps(result) if config.json else text)
