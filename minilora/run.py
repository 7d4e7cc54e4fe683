"""All that a run decides before it reads any weights, so that a refusal costs nothing."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from minilora.adapter import adapter_config
from minilora.assemble import Assembly
from minilora.checkpoint import Progress
from minilora.config import Config
from minilora.data.batches import step_indices
from minilora.data.dataset import Source, open_data
from minilora.data.examples import Example, Examples
from minilora.device import Device
from minilora.distributed import World
from minilora.folder.owner import Folder
from minilora.lora import add_lora, lora_layers, targeted
from minilora.messages import InputError, chose, note
from minilora.models.trainable import trainable, unfreeze
from minilora.output import check_run_names, weight_names
from minilora.precision import DTYPES, NAMES, Precision, choose_precision
from minilora.resume import (
    check_adapter,
    check_data,
    check_settings,
    commit_to_resume,
    load_progress,
)


@dataclass(frozen=True)
class Run:
    config: Config
    world: World
    folder: Folder | None  # only the first process has one, and a dry run has none
    device: Device
    precision: Precision
    parts: Assembly
    source: Source  # the first data file
    examples: Examples
    held_out: Examples
    steps: int
    progress: Progress

    def indices_of(self, step: int) -> list[int]:
        seed = None if self.config.no_shuffle else self.config.seed
        return step_indices(len(self.examples), self.config.batch_size, seed, step)

    def examples_of(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self.indices_of(step)]


def choose_dtypes(config: Config, device: Device, earlier: str | None) -> Precision:
    precision, reason = choose_precision(device, config.dtype, config.master_dtype)
    native = {"fp32": True, "bf16": device.native_bf16, "fp16": device.kind == "cuda"}
    if earlier and config.dtype == "auto" and native[earlier]:
        precision, reason = replace(precision, compute=DTYPES[earlier]), "as before the resume"
    chose("compute", NAMES[precision.compute], reason)
    wide = config.master_dtype == "fp32"
    chose("masters", config.master_dtype, "so that small updates count" if wide else "as set")
    why = "fp16 gradients would underflow" if precision.scaler else "only fp16 needs one"
    chose("grad scaler", "on" if precision.scaler else "off", why)
    return precision


def choose_what_trains(parts: Assembly, progress: Progress) -> None:
    config, model = parts.config, parts.model
    torch.manual_seed(config.seed)
    if config.adapter:
        fingerprints = parts.attach_adapter()
        check_adapter(progress, config.adapter, fingerprints)
        progress.adapter = progress.adapter or fingerprints
        own = adapter_config(Path(config.adapter)).get("target_modules", Config.targets)
        if config.targets not in (tuple(own), (own,)) and (
            set(targeted(model, config.targets)) != set(lora_layers(model))
        ):
            raise InputError(f"--targets differs from the adapter's own, {own}. Drop --targets.")
    else:
        add_lora(model, config.rank, config.alpha, config.dropout, config.targets)
    unfreeze(model, config.unfreeze, parts.quant)
    if not trainable(model) and not parts.new_ids:
        raise InputError("--targets none leaves nothing to train. Add --unfreeze, as in `all`.")
    if config.compile and (config.shard or parts.quant != "none"):
        raise InputError("--compile goes with neither --quant nor --shard. Drop one of them.")
    if config.shard and not lora_layers(model):
        raise InputError("--shard spreads a frozen base under LoRA. Drop it, or --targets none.")


def count_steps(config: Config, examples: int) -> int:
    per_epoch = math.ceil(examples / config.batch_size)
    steps = config.steps or math.ceil(round(config.epochs * per_epoch, 9))
    chose("steps", steps, f"{per_epoch} to an epoch, in batches of {config.batch_size}")
    if config.warmup > steps:
        note(f"Warning: --warmup is {config.warmup} steps, so the rate never reaches --lr.")
    return steps


def set_up(config: Config, device: Device, world: World, folder: Folder | None = None) -> Run:
    """Reads the checkpoint, the config, the tokenizer and the data, and none of the base."""
    progress = world.from_first(load_progress(folder) if folder and config.resume else Progress())
    precision = choose_dtypes(config, device, progress.dtype)
    if device.kind == "mps" and config.optimizer != "adamw":
        raise InputError(f"--optimizer {config.optimizer} needs a CPU or CUDA. Use adamw.")
    sources, held_out = open_data(config)
    if commit := commit_to_resume(progress, config):
        chose("commit", commit, "the run started on it, wherever its branch is now")
    parts = Assembly(config, sources + held_out, date=progress.date, commit=commit)
    config = parts.config
    if progress.settings:
        check_settings(progress, config)
    choose_what_trains(parts, progress)
    _, examples, held = parts.split(sources, held_out)
    parts.configure(device, precision, max(examples.lengths() + held.lengths()))
    steps = count_steps(config, len(examples))
    if config.patience and (not len(held) or config.eval_every == 0):
        raise InputError("--patience needs held-out rows and evaluations. Give some, or drop it.")
    data = {"training": examples.fingerprint(), "held-out": held.fingerprint()}
    check_data(progress, data)
    if folder:
        weights = weight_names(bool(lora_layers(parts.model)), tokenizer=not parts.own_tokenizer)
        events = config.report_to == "tensorboard"
        check_run_names(folder, weights, best=len(held) > 0, events=events)
    progress.settings, progress.data = asdict(config), data
    progress.date, progress.dtype = parts.form.today.date().isoformat(), NAMES[precision.compute]
    return Run(
        config, world, folder, device, precision, parts, sources[0], examples, held, steps, progress
    )
