"""What a run will need, known before any weights are read, and the fastest split that fits."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minilora.config import Config
from minilora.data.batches import inputs, passes, share_prefixes, step_indices
from minilora.data.examples import Example, Examples
from minilora.device import GIB, Device, resident
from minilora.distributed import World
from minilora.lora import linears, lora_layers
from minilora.loss import chunk_size
from minilora.models.decoder import Decoder, bare
from minilora.optim import OPTIMIZERS
from minilora.precision import DTYPES
from minilora.quant import BITS

# The largest pass worth making. On a CPU a larger one falls out of the cache and is no faster.
BEST_PASS = {"cpu": 1024, "cuda": 16384, "mps": 4096}
MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap


@dataclass(frozen=True)
class Plan:
    micro_tokens: int
    checkpointing: bool
    parts: dict[str, float]  # bytes

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


def heaviest_steps(config: Config, examples: Examples, steps: int) -> list[list[Example]]:
    """The few steps with the most tokens, and the one with the longest row."""
    lengths, seed = examples.lengths(), None if config.no_shuffle else config.seed
    looked_at = range(1, min(steps, 3 * -(-len(lengths) // config.batch_size)) + 1)
    every = [step_indices(len(lengths), config.batch_size, seed, step) for step in looked_at]
    chosen = heapq.nlargest(8, every, key=lambda rows: sum(lengths[i] for i in rows))
    chosen.append(max(every, key=lambda rows: max(lengths[i] for i in rows)))
    return [[examples[i] for i in rows] for rows in chosen]


@dataclass(frozen=True)
class Planner:
    model: Decoder  # a skeleton, with all that trains in place
    config: Config
    device: Device
    world: World
    steps: list[list[Example]]  # the heaviest
    interpreter: int  # bytes in use already

    def fixed(self) -> dict[str, float]:
        """What does not depend on the split."""
        model, config, compute = self.model, self.config, self.model.dtype.itemsize
        master, cpu = DTYPES[config.master_dtype].itemsize, self.device.kind == "cpu"
        matrices = [bare(model.get_submodule(path)).weight for path in linears(model)]
        packed = {id(weight) for weight in matrices if config.quant != "none"}
        weights = trained = 0.0
        for name, param in model.named_parameters():
            if param.requires_grad:
                trained += param.numel()
                continue
            width = BITS[str(config.quant)] / 8 if id(param) in packed else compute
            split = self.world.sharded and name.startswith(model.LAYERS)
            weights += param.numel() * width / (self.world.size if split else 1)
        largest = max(weight.numel() for weight in matrices)
        scratch = largest * (4 + compute) * bool(packed)  # one linear, dequantised
        if self.world.sharded:  # one whole layer, as gathered and as unpacked
            scratch += 2 * weights * self.world.size / len(model.layers)
        copies = 2 * master + compute * (compute != master) + 4 * (self.world.size > 1)
        return {
            "weights": weights,
            "adapters": trained * copies,  # with their gradients and casts
            "optimiser": trained * (OPTIMIZERS[config.optimizer][1] or 2 * master),
            # Libraries and their buffers: on a GPU, beyond the context that is made already.
            "overhead": scratch + (self.interpreter + 0.25 * GIB if cpu else 0.6 * GIB),
        }

    def activations(self, rows: list[Example], checkpointing: bool) -> float:
        """Bytes that one pass keeps for backward, plus those in flight."""
        model, s, compute = self.model, self.model.sizes, self.model.dtype.itemsize
        ids, paths = share_prefixes([inputs(row) for row in rows])
        slots, tokens, longest = len(ids), sum(map(len, paths)), max(map(len, paths))
        heads, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
        if model.pattern.kernel != "flash" or model.pattern.masked(longest):
            kv = heads  # repeated for each query head
        inner = {
            p.rpartition(".")[2]: m for p, m in lora_layers(model).items() if model.LAYERS in p
        }
        whole = (
            any(p.requires_grad and p.ndim > 1 for p in model.layers[0].parameters()) and not inner
        )
        gated = hasattr(model.layers[0], "mlp") and hasattr(model.layers[0].mlp, "gate_proj")
        width = 2 * s.hidden + s.mlp * (1 + gated)  # the inputs of the norms and the activation
        if whole or len(inner) > 2:  # a linear that trains keeps its input
            width += 2 * s.hidden + heads * (tokens > slots) + s.mlp
        else:
            width += s.hidden * len(inner)
        # Dropout gives each adapter an input of its own, and a mask.
        width += sum(m.rank + 2 * m.in_features * bool(m.dropout) for m in inner.values())
        layer: float = compute * (
            slots * width + tokens * (2 * heads + 2 * kv)
        )  # attention is by row
        scores = 0.0
        if model.pattern.kernel == "math":
            scores = 4 * s.heads * tokens * longest
        elif model.pattern.masked(longest):
            keys = min(longest, (model.pattern.window or longest) + 512)
            layer += (
                compute * max(1, len(model.pattern.slopes)) * longest * keys / len(model.layers)
            )
        kept = compute * slots * s.hidden if checkpointing else layer + scores
        targets = min(
            sum(sum(row.trained) for row in rows), chunk_size(model.vocab, self.device.kind)
        )
        logits = targets * model.vocab * (4 + 2 * compute)
        return len(model.layers) * kept + (1 + checkpointing) * (layer + 2 * scores) + logits

    def plan(self, micro_tokens: int, checkpointing: bool) -> Plan:
        shares = (share for step in self.steps for share in self.world.shares(step))
        every = (rows for share in shares for rows in passes(share, micro_tokens))
        worst = max(self.activations(rows, checkpointing) for rows in every)
        return Plan(micro_tokens, checkpointing, self.fixed() | {"activations": worst})

    def candidates(self) -> Iterator[tuple[int, bool]]:
        """Fastest first. Checkpointing costs a second forward pass; only tiny passes cost more."""
        config, best = self.config, BEST_PASS[self.device.kind]
        sizes = [best >> n for n in range(best.bit_length() - 6)]  # down to 64
        if isinstance(config.micro_tokens, int):
            sizes = [config.micro_tokens]
        modes = {"auto": (False, True), "on": (True,), "off": (False,)}[config.checkpointing]
        pairs = [(size, mode) for mode in modes for size in sizes]
        return iter(sorted(pairs, key=lambda pair: pair[0] < min(best // 4, 1024)))

    @property
    def limit(self) -> float:
        return self.config.max_memory * GIB if self.config.max_memory else self.device.memory

    def fits(self, plan: Plan) -> bool:
        return plan.peak * MARGIN <= self.limit

    def choose(self, earlier: tuple[int, bool] | None = None) -> tuple[Plan, str]:
        """The first plan that fits, else the smallest. A resumed run keeps its `earlier` split."""
        options, plans = list(self.candidates()), []
        if earlier and self.config.micro_tokens == self.config.checkpointing == "auto":
            options.insert(0, earlier)
        for option in options:
            plans.append(self.plan(*option))
            if self.fits(plans[-1]):
                reason = f"the fastest that fits {self.limit / GIB:.1f} GiB"
                return plans[-1], "as before the resume" if option == earlier else reason
        return min(plans, key=lambda plan: plan.peak), "the smallest possible"

    def remedies(self) -> str:
        """Settings that would fit: each step keeps the ones before it."""
        config, dtype, trial = self.config, self.model.dtype, self
        flags: list[str] = []
        half = "bf16" if self.device.native_bf16 else "fp16" if self.device.kind == "cuda" else None
        longest = max(len(row.ids) for step in self.steps for row in step)
        changes: list[tuple[str, dict]] = [
            (f"--{name.replace('_', '-')} auto", {name: "auto"})
            for name in ("micro_tokens", "checkpointing")
            if getattr(config, name) != "auto"
        ]
        changes += [(f"--dtype {half}", {"dtype": half})] * bool(half and dtype.itemsize > 2)
        changes += [("--quant nf4", {"quant": "nf4"})] * (
            config.quant in ("none", "int8") and config.targets != ("none",)
        )
        changes += [("--optimizer adamw8bit", {"optimizer": "adamw8bit"})] * (
            config.optimizer == "adamw"
        )
        changes += [
            (f"--max-length {n}", {"max_length": n}) for n in (2048, 512, 256, 128) if n < longest
        ]
        try:
            for text, change in changes:
                flags = [flag for flag in flags if flag.split()[0] != text.split()[0]] + [text]
                n = change.get("max_length")
                cut = [
                    [Example(e.ids[:n], [*e.trained[:n][:-1], True]) for e in step]
                    for step in trial.steps
                ]
                trial = replace(trial, config=replace(trial.config, **change), steps=cut)
                self.model.dtype = DTYPES.get(change.get("dtype", ""), self.model.dtype)
                if trial.fits(plan := trial.choose()[0]):
                    return f"With {' '.join(flags)} it needs {plan.peak / GIB:.1f} GiB, and fits."
        finally:
            self.model.dtype = dtype
        return "No setting makes it fit. Use a smaller model, or --shard over several devices."


def make_planner(
    model: Decoder, config: Config, device: Device, world: World, examples: Examples, steps: int
) -> Planner:
    """All ranks plan for the one that is worst off, so they agree."""
    device = replace(device, memory=min(world.gather(device.memory)))
    interpreter = max(world.gather(resident()))
    return Planner(
        model, config, device, world, heaviest_steps(config, examples, steps), interpreter
    )
