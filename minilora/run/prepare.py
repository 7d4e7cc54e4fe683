"""The parts of a run, in the order in which commands/train.py asks for them.

All before load_base() reads no weights, so that a refusal costs nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from minilora.core.adapt import (
    changing_weights,
    check_names,
    ends_in,
    layer_number,
    linear_paths,
    lora_layers,
    outer_modules,
    target_paths,
    trainable,
)
from minilora.core.device import DTYPE_NAMES, DTYPES, Device, activation_bits, is_native
from minilora.core.lora import LoRALinear
from minilora.data.dialects import Shape
from minilora.data.examples import Examples
from minilora.data.files import HELD_OUT
from minilora.errors import InputError
from minilora.fast.threads import TwoAtOnce
from minilora.files.adapter import adapter_fingerprints
from minilora.files.peft_config import read_adapter_config
from minilora.files.record import FORMAT_VERSION, plugin_name
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.generate import DEFAULT_NEW_TOKENS
from minilora.models.tokens import TrainedTokens, row_rates, train_tokens, untrained_tokens
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.checkpoint import (
    check_adapter,
    check_base,
    check_rows,
    past_run,
    restore_weights,
    resumed_config,
)
from minilora.run.data import Datasets, open_files, read_split, seed_of_split
from minilora.run.describe import Description, describe, set_compute
from minilora.run.format import announce_shared
from minilora.run.loaded import Loaded
from minilora.run.plan import Plan, check_fits, choose_split, most_to_skip
from minilora.run.processes import shard
from minilora.run.rewards import rewards_of
from minilora.system.disk import Json
from minilora.system.memory import GIB, empty_cache, memory_in_use, tune_allocator
from minilora.system.terminal import chose, note
from minilora.training.distributed import World
from minilora.training.dpo import DPO
from minilora.training.grpo import GRPO
from minilora.training.objective import Objective
from minilora.training.optimizer import make_optimizer
from minilora.training.schedule import Hyperparameters, round_up

RULE_ALPHA = 32  # The rule for the rate is for this alpha.


def read_data(
    config: Config,
    plugins: Plugins,
    progress: Json,
    training: bool = True,
    keeps_text: bool = False,
) -> tuple[Description, Datasets]:
    """A run's examples, which also decide its format. `preview` and `evaluate` call this too."""
    config = with_objective(config, plugins)
    files = open_files(config, plugins.objective)
    eval_files = []
    if config.eval_data and config.eval_fraction != 0:
        eval_files = open_files(config, plugins.objective, HELD_OUT)
    shapes = [file.shape for file in files + eval_files]
    config = with_metric(config, plugins, shapes)
    description = describe(config, plugins, shapes, progress, training=training)
    progress["shared"] = vars(description.form.shared)
    is_scored = bool(config.metric or plugins.metric)
    data = read_split(files, eval_files, description, keeps_text or is_scored)
    if data.whole.shared:
        announce_shared(data.whole.shared, "all rows share them, so they are saved with the result")
        description.form.shared = data.whole.shared.after(description.form.shared)
    return description, data


def prepare(config: Config, plugins: Plugins, progress: Json) -> tuple[Description, Datasets]:
    """A run's rows, and its settings with all that was left open decided. `progress` notes both."""
    given = plugins.names()
    for kind, name in (config.plugins or {}).items():
        if given.get(kind) != name:
            raise InputError(
                f"This run was made with the {kind} {name!r}, and now has {given.get(kind)!r}. Use "
                "the script or the call that passes it, or for a new run without it, take the "
                "plugins lines out of the TOML file."
            )
    if config.objective == "grpo" and not (config.reward or plugins.reward):
        raise InputError(
            "--objective grpo needs a reward. Give --reward exact or number, or from Python "
            "a function, as reward=."
        )
    config = replace(config, plugins=given or None)
    if progress["settings"]:
        config = resumed_config(config, progress)
    else:
        config = with_earlier_split(config)

    description, data = read_data(config, plugins, progress)
    counts = data.whole.counts
    limit = description.max_length
    if counts.too_long > most_to_skip(counts.read):
        raise InputError(
            f"{counts.too_long:,} of {counts.read:,} rows are longer than the {limit:,} tokens "
            f"that this run can take. Shorten them, or to cut their ends, add --max-length {limit}"
        )
    if config.patience and (not data.held_out or config.eval_every == 0):
        raise InputError("--patience needs held-out rows and evaluations. Give some, or drop it.")
    config = replace(
        description.config,
        metric=description.config.metric if data.held_out else config.metric,
        row_limit=config.row_limit if config.max_length else limit,
        lr=choose_rate(config, description.stored.sizes.hidden),
        epochs=choose_epochs(config, len(data.training)),
    )

    fingerprints = {
        "training": data.training.fingerprint(),
        "held-out": data.held_out.fingerprint(),
    }
    if config.samples:  # A reward reads cells that are in no token.
        fingerprints["reward's"] = data.training.row_fingerprint()
    check_rows(progress, fingerprints, data.held_out)
    progress["data"] = fingerprints
    if config.adapter:
        fingerprints = adapter_fingerprints(Path(config.adapter), description.stored.EMBEDDING)
        is_in_its_old_place = config.adapter == progress["settings"].get("adapter")
        check_adapter(progress, fingerprints, "weights" in progress and is_in_its_old_place)
        progress["adapter"] = progress["adapter"] or fingerprints
    progress["settings"] = asdict(config) | {"format_version": FORMAT_VERSION}

    progress["held_out"] = {
        "count": len(data.held_out),
        "fingerprint": data.held_out.row_fingerprint(),
    }
    progress["date"] = description.form.today.date().isoformat()
    return replace(description, config=config), data


def with_earlier_split(config: Config) -> Config:
    """Another split would hold out rows that the starting adapter was trained on."""
    if config.split_seed is not None or config.old_split or config.eval_data:
        return config
    run = past_run(config.adapter or config.model)
    if not run:
        return config
    earlier = Config(**run["stored"])
    chose("split", f"that of {run['folder']}", "so that the rows which it held out stay held out")
    if config.eval_fraction is None:
        config = replace(config, eval_fraction=earlier.eval_fraction or None)
    return replace(config, split_seed=seed_of_split(earlier), old_split=earlier.old_split)


def with_objective(config: Config, plugins: Plugins) -> Config:
    """It checks the objective's settings. One that samples its own examples gets its defaults."""
    name = config.objective
    objective = plugins.objective
    if name != "dpo" and config.beta != Config.beta:
        note("Warning: --beta is not used without --objective dpo.")
    if name != "sft" and objective:
        raise InputError(f"--objective {name} is set, but a plug-in is the objective. Drop one.")
    if config.reward and plugins.reward:
        raise InputError("--reward is set, but a function is the reward. Drop one.")
    if name == "dpo":
        if config.text_template or not config.data:
            raise InputError(
                "--objective dpo needs a prompt and two answers. Give rows with `chosen` and "
                "`rejected` as --data, and no --text-template: if an adapter brings one, give it "
                "an empty text."
            )
        chose("objective", f"dpo, beta {config.beta:g}", "its reference is the model as it starts")

    if name == "grpo" or (objective and type(objective).rollout is not Objective.rollout):
        if config.temperature == 0:
            raise InputError("At --temperature 0, a prompt's samples are all the same. Raise it.")
        return replace(
            config,
            samples=config.samples or 8,
            temperature=config.temperature or 1,
            max_new_tokens=config.max_new_tokens or DEFAULT_NEW_TOKENS,
        )
    if config.reward or plugins.reward or config.samples:
        raise InputError("A reward and --samples are for --objective grpo. Add that, or drop them.")
    return config


def with_metric(config: Config, plugins: Plugins, shapes: list[Shape]) -> Config:
    """A label is right or wrong, so labelled text is scored even if no metric is asked for."""
    if config.metric is not None:
        return config
    is_plain = not (plugins.metric or plugins.objective) and config.objective == "sft"
    if is_plain and all(shape.prompt == "text" for shape in shapes):
        chose("score", "exact", "the answers are labels, so any that are held out are scored")
        return replace(config, metric=("exact",))
    return replace(config, metric=())


def choose_rate(config: Config, width: int) -> float:
    """The peak rate. The rule is Thinking Machines' fit to Llama, from their tinker-cookbook.

    Adam moves every weight by about the rate, and an output sums more of them in a wider model.
    Measured optima stop falling at about 3B parameters, hence the floor.
    """
    if config.lr != "auto":
        return config.lr
    lr = max(5e-4 * (2000 / width) ** 0.781, 4e-4)
    reason = f"5e-4 × (2000 / {width}) ^ 0.781 for the model's width, and at least 4e-4"
    if config.objective == "dpo":
        lr = 2e-4
        reason = "2e-4 for DPO, whose answers ramble at higher rates"
    if config.objective == "grpo":
        lr /= 4
        reason += "; a quarter of that for GRPO, whose answers degenerate at higher rates"
    if "none" in config.targets:
        lr /= 10
        reason += "; a tenth of that, as whole weights need less"
    elif config.alpha > RULE_ALPHA:
        lr *= RULE_ALPHA / config.alpha
        reason += f"; times {RULE_ALPHA} / {config.alpha:g}, as a higher alpha acts like a rate"
    if config.optimizer.startswith("lion"):
        lr /= 5
        reason += "; a fifth of that, as Lion's steps are larger than Adam's"
    chose("lr", f"{lr:.2g}", reason)
    return lr


def choose_epochs(config: Config, groups: int) -> float | None:
    """One pass over a small file is too few steps to learn it. Many learn it by heart."""
    if config.epochs or config.steps:
        return config.epochs
    epochs = min(3, math.ceil(60 / math.ceil(groups / config.batch_size)))
    reason = "the fewest that make 60 steps, and at most 3"
    if config.objective == "dpo":
        epochs, reason = 1, "DPO soon overfits its pairs"
    chose("epochs", epochs, reason)
    return epochs


def hyperparameters(config: Config, groups: int) -> Hyperparameters:
    per_epoch = math.ceil(groups / config.batch_size)
    steps = config.steps or round_up((config.epochs or 1) * per_epoch)
    if steps == 0:
        raise InputError(f"--epochs {config.epochs:g} rounds to no step. Give more, or --steps 1.")
    chose("steps", steps, f"{per_epoch} to an epoch, in batches of {config.batch_size}")
    return Hyperparameters(
        steps=steps,
        batch_size=config.batch_size,
        lr=float(config.lr),
        warmup=config.warmup,
        decay=config.schedule,
        clip=config.clip,
        seed=config.seed,
        shuffle=not config.no_shuffle,
    )


def set_dtypes(
    model: Decoder, config: Config, device: Device, longest: int, progress: Json
) -> None:
    earlier = progress["dtype"]
    forced = (earlier, "as before the resume") if earlier and is_native(device, earlier) else None
    set_compute(model, config, device, longest, forced)
    progress["dtype"] = DTYPE_NAMES[model.dtype]
    chose("masters", config.master_dtype, "in fp32, the default, small updates count")
    scaler = "on" if model.dtype == torch.float16 else "off"
    chose("grad scaler", scaler, "only fp16 gradients would underflow")


def check_same_linears(model: Decoder, config: Config) -> None:
    """An --adapter brings its own targets and layers, which the flags may only repeat."""
    adapted = list(lora_layers(model))
    own = read_adapter_config(Path(str(config.adapter))).get("target_modules", Config.targets)
    same_targets = (
        config.targets in (tuple(own), (own,))
        or target_paths(model, config.targets, config.layers) == adapted
    )
    same_layers = not config.layers or set(config.layers) == set(map(layer_number, adapted))
    if not (same_targets and same_layers):
        raise InputError(
            "--targets or --layers differs from the adapter's own, and training starts from it. "
            "Drop those flags."
        )


def unfreeze(model: Decoder, names: Sequence[str]) -> None:
    """Train whole the modules whose paths end in one of `names`. A tied pair trains as one."""
    modules = {path: one for path, one in outer_modules(model) if path and list(one.parameters())}
    check_names([*modules, "all"], names, "--unfreeze")
    for path, module in modules.items():
        if "all" in names or ends_in(path, names):
            if any(isinstance(inner, LoRALinear | TrainedTokens) for inner in module.modules()):
                raise InputError(
                    f"{path} has an adapter and is in --unfreeze too. Take it out of one of them; "
                    "a full fine-tune is --targets none --unfreeze all."
                )
            module.requires_grad_(True)


def check_combination(model: Decoder, description: Description, device: Device) -> None:
    """Settings that cannot go together."""
    config = description.config
    plugins = description.plugins
    quantised = config.quant != "none"
    linears = [unwrapped(model.get_submodule(path)).weight for path in linear_paths(model)]
    if not (trainable(model) or description.new_ids):
        raise InputError("--targets none leaves nothing to train. Add --unfreeze, as in `all`.")
    if not lora_layers(model) and (plugins.layer or config.shard):
        raise InputError(
            "--targets none leaves no place for the custom layer or --shard. Drop one."
        )
    # A linear that an adapter brings stays dense.
    if quantised and any(weight.requires_grad and weight.is_meta for weight in linears):
        raise InputError("A linear is quantised, so it cannot be unfrozen. Use --quant none.")
    if config.optimizer != "adamw":
        if plugins.optimizer:
            raise InputError("--optimizer is set, but a function makes the optimiser. Drop one.")
        if device.kind == "mps":
            raise InputError("This --optimizer needs a CPU or CUDA. Use adamw.")
    if config.compile and (config.shard or quantised):
        raise InputError("--compile goes with neither --quant nor --shard. Drop one of them.")
    gains = model.sizes.hidden >= 2048 and config.quant != "w8a8" and description.may_quantise
    if gains and device.kind == "cpu" and activation_bits(torch.device("cpu")):
        note("On this CPU, --quant w8a8 would train so wide a model about 1.5 times as fast.")


def load_base(
    model: Decoder, description: Description, device: Device, world: World, progress: Json
) -> Loaded:
    config = description.config
    loaded = Loaded(model, description, world=world)
    tune_allocator(keep_freed=False)
    torch.manual_seed(config.seed)  # Each A is drawn as its base's weight arrives.
    for layer in loaded.read_weights(device, DTYPES[config.master_dtype]):
        if world.sharded:
            shard(layer, device)
    base = {
        "commit": description.commit,
        "fingerprint": loaded.base_fingerprint,
        "config": description.architecture,
    }
    check_base(progress, base)
    progress["base"] = base
    return loaded


def add_token_rows(
    model: Decoder, description: Description, examples: Examples, progress: Json
) -> list[int]:
    """Train the rows of new tokens, and of any that the base never learnt. It returns their ids."""
    config = description.config
    tokenizer = description.tokenizer
    # Tokens that an adapter brings are not new: it has their rows already.
    new = description.new_ids if config.tokenizer or config.add_tokens else range(0)
    if not ("weights" in progress or config.dry_run):
        said = examples.trained_ids().difference(new)
        added = [token["id"] for token in tokenizer.added.values()]
        progress["untrained"] = untrained_tokens(model, [token for token in added if token in said])
    if progress["untrained"]:
        spelt = tokenizer.decode(progress["untrained"])
        chose("token rows", spelt, "trained too: the base never learnt them")
    if new:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
        if not examples.used_ids().issuperset(new):
            note("Some of the new tokens are in no training example, so those are not learnt.")
        note(
            "llama.cpp and Ollama leave a token that is spelt like <|cmd|>, <mask> or <unused1> "
            "out of every answer. To serve one there, spell it like <cmd>."
        )
    ids = [*new, *progress["untrained"]]
    train_tokens(model, ids, DTYPES[config.master_dtype])
    return ids


def finish_loading(
    loaded: Loaded, plan: Plan, device: Device, world: World, progress: Json
) -> Objective:
    """Get the model ready to step, and start the objective, which this returns."""
    model = loaded.model
    description = loaded.description
    if world.sharded:
        shard(model, device, is_root=True)
    empty_cache(device.kind)  # Loading leaves blocks of sizes that no step asks for.
    if description.plugins.layer and world.size > 1:
        for param in trainable(model).values():  # An SVD need not be the same on every machine.
            dist.broadcast(param.data, src=0)

    # Two needs for memory show only now that the weights are there.
    before = memory_in_use(device.kind)
    objective = start_objective(loaded, progress)
    of_objective = max(world.gather(memory_in_use(device.kind) - before))
    has_teacher = of_objective > 0.02 * GIB  # or something else that it has loaded
    if has_teacher:
        plan.footprint.fixed["objective"] = of_objective
    if progress["untrained"]:
        plan.footprint.train_tokens(len(progress["untrained"]))
    if has_teacher or progress["untrained"]:
        note("The loaded run needs more memory than could be foreseen, so it is planned again.")
        choose_split(plan, progress["split"])
        check_fits(plan)
    model.checkpointing = plan.recomputed / plan.layers
    loaded.answers_at_once = plan.answers_at_once
    if description.config.compile:
        compile_layers(model)
    return TwoAtOnce() if plan.two_at_once else objective


def count_parameters(model: Decoder) -> tuple[int, int]:
    """How many train, and how many there are. Only a skeleton has every matrix at its full size."""
    total = sum(param.numel() for param in model.parameters())
    trained = sum(param.numel() for param in trainable(model).values())
    chose("parameters", f"{trained:,} trainable of {total:,}", f"{trained / total:.2%}")
    return trained, total


def start_objective(loaded: Loaded, progress: Json) -> Objective:
    """It sees the model before any checkpoint is loaded, so it sees the same on a resume."""
    config: Any = loaded.description.config
    objective = loaded.description.plugins.objective
    if config.objective == "dpo":
        objective = DPO(config.beta)
    if config.objective == "grpo":
        objective = GRPO(partial(rewards_of, loaded), config.samples, config.temperature)
        reason = "it learns from the model's own answers, and has no dropout"
        chose("objective", f"grpo, {config.samples} samples of each prompt", reason)
    if not objective:
        return Objective()
    if progress["start_weights"]:
        restore_weights(loaded.model, progress["start_weights"])
    elif config.adapter:  # Its folder may be trained further meanwhile, so the checkpoint keeps it.
        for name, tensor in changing_weights(loaded.model).items():
            progress["start_weights"][name] = tensor.detach().to("cpu", copy=True)
    objective.start(loaded)
    return objective


def choose_optimizer(loaded: Loaded, has_token_rows: bool) -> torch.optim.Optimizer:
    config = loaded.description.config
    make = loaded.description.plugins.optimizer
    params = trainable(loaded.model)
    lr = float(config.lr)
    if not make:
        rates = row_rates(loaded.model, lr) if has_token_rows and not config.old_tokens else {}
        for rate in rates.values():
            chose("token rate", f"{rate:.2g}", "their rows start from nothing, and must catch up")
        return make_optimizer(params.values(), lr, config.optimizer, config.weight_decay, rates)

    optimizer = make(dict(params), lr)
    groups = getattr(optimizer, "param_groups", [])
    stepped = {param for group in groups for param in group["params"]}
    if not stepped or stepped.difference(params.values()):
        raise InputError(
            f"{plugin_name(make)} must return a torch.optim.Optimizer, of only the tensors that it "
            "was given. No checkpoint would hold others: make those parameters of a custom layer."
        )
    return optimizer


def compile_layers(model: Decoder) -> None:
    """All but attention, which depends on the rows. The rest sees only a number of tokens."""
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=model.device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"--compile does not work here ({cause}). Drop it.") from None
    for layer in model.layers:
        for module in layer.children():
            is_attention = hasattr(module, "head_dim")
            if not is_attention:
                module.compile(dynamic=True)
