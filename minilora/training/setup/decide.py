"""All that a run decides before it reads any weights, so that a refusal costs nothing."""

import math
from dataclasses import asdict, dataclass, replace

from minilora.core.adapt import lora_layers
from minilora.data.dataset import Source
from minilora.data.examples import Examples
from minilora.data.held_out import count_leaked
from minilora.errors import InputError
from minilora.formats.run_folder.claim import check_run_names, weight_names
from minilora.formats.run_folder.owner import Folder
from minilora.loading.data import open_training_files, read_split
from minilora.loading.description import Description, describe
from minilora.loading.format import announce_shared
from minilora.loading.skeleton import Skeleton, set_compute
from minilora.options.config import Config
from minilora.system.device import Device
from minilora.system.disk import Json
from minilora.system.messages import chose, note
from minilora.system.precision import DTYPES, NAMES, Precision, choose_precision, is_native
from minilora.training.checkpoint import Progress
from minilora.training.distributed import World
from minilora.training.monitor import Intervals
from minilora.training.plugins import Plugins
from minilora.training.schedule import Hyperparameters, round_up
from minilora.training.scoring import Scoring
from minilora.training.setup import resume
from minilora.training.setup.combinations import check_combination
from minilora.training.setup.goals import held_out_scoring, metrics_of, with_objective, with_rate
from minilora.training.setup.trained import choose_what_trains


@dataclass(frozen=True)
class Setup:
    config: Config
    plugins: Plugins
    world: World
    device: Device
    precision: Precision
    description: Description
    skeleton: Skeleton
    first_source: Source
    examples: Examples
    held_out: Examples
    scoring: Scoring | None  # None without a metric
    hyper: Hyperparameters
    intervals: Intervals
    progress: Progress
    saved_state: Json  # the train state to resume from, which is emptied once it is loaded

    @property
    def longest(self) -> int:
        return max(self.examples.lengths() + self.held_out.lengths())

    @property
    def first_metric(self) -> str | None:
        return self.scoring.metrics[0].name if self.scoring else None


def set_up(
    config: Config, plugins: Plugins, device: Device, world: World, folder: Folder | None
) -> Setup:
    """Reads the checkpoint, the model's config, the tokenizer and the data, but not the base."""
    earlier: tuple[Progress, Json] = (Progress(), {})
    if folder and config.resume:
        earlier = resume.load_progress(folder)
    progress, saved_state = world.from_first(earlier)
    origin = progress.origin
    resume.check_plugins(origin, config, plugins.names())
    config = replace(config, plugins=plugins.names() or None)
    if origin.settings:
        config = replace(config, format_version=origin.settings.get("format_version", 1))
    for kind, name in plugins.names().items():
        chose(kind, name, "a plug-in")
    plugins = with_objective(plugins, config)
    metrics = metrics_of(plugins, config)

    files = open_training_files(config, plugins.grouping)
    commit = resume.commit_to_resume(origin, config)
    description = describe(config, plugins.family, files.shapes, today=origin.date, commit=commit)
    description = with_rate(description)
    config = description.config
    resume.check_settings(origin, config)
    precision = choose_dtypes(description, device, origin.dtype)
    skeleton = choose_what_trains(description, plugins.layer)
    fingerprints = skeleton.adapter.fingerprints or {}
    resume.check_adapter(origin, config.adapter, fingerprints, has_checkpoint=bool(saved_state))
    check_combination(config, plugins, description, skeleton.model, device)
    if plugins.optimizer and config.weight_decay:
        note("Warning: --weight-decay is not used, since a function makes the optimiser.")

    whole, examples, held_out = read_split(files, description, keeps_text=bool(metrics))
    if whole.shared and config.format_version > 1:
        description.form.shared = whole.shared
        announce_shared(whole.shared, "all rows share them, so they are saved with the result")
    longest = max(examples.lengths() + held_out.lengths())
    set_compute(skeleton.model, description, device, precision.compute, longest)
    hyper = hyperparameters(config, examples.group_count)
    if config.patience and (not len(held_out) or config.eval_every == 0):
        raise InputError("--patience needs held-out rows and evaluations. Give some, or drop it.")
    scoring = held_out_scoring(metrics, held_out, description)
    data = {"training": examples.fingerprint(), "held-out": held_out.fingerprint()}
    resume.check_data(origin, data)
    if folder:
        has_lora = bool(lora_layers(skeleton.model))
        weights = weight_names(has_lora, tokenizer=description.brings_tokenizer)
        events = config.report_to == "tensorboard"
        check_run_names(folder, weights, best=len(held_out) > 0, events=events)

    origin.settings = asdict(config)
    origin.data = data
    origin.held_out = {
        "count": held_out.group_count,
        "also_in_training": count_leaked(held_out, examples),
        "fingerprint": held_out.row_fingerprint(),
    }
    origin.adapter = origin.adapter or fingerprints
    origin.date = description.form.wording.today.date().isoformat()
    origin.dtype = NAMES[precision.compute]
    return Setup(
        config=config,
        plugins=plugins,
        world=world,
        device=device,
        precision=precision,
        description=description,
        skeleton=skeleton,
        first_source=files.data[0],
        examples=examples,
        held_out=held_out,
        scoring=scoring,
        hyper=hyper,
        intervals=intervals(config, hyper.steps),
        progress=progress,
        saved_state=saved_state,
    )


def choose_dtypes(description: Description, device: Device, earlier: str | None) -> Precision:
    config = description.config
    fits_fp16 = description.stored.FITS_FP16
    precision, reason = choose_precision(device, config.dtype, config.master_dtype, fits_fp16)
    if earlier and config.dtype == "auto" and is_native(device, earlier):
        precision = replace(precision, compute=DTYPES[earlier])
        reason = "as before the resume"
    chose("compute", NAMES[precision.compute], reason)
    if config.master_dtype == "fp32":
        chose("masters", "fp32", "so that small updates count")
    else:
        chose("masters", config.master_dtype, "as set")
    if precision.needs_scaler:
        chose("grad scaler", "on", "fp16 gradients would underflow")
    else:
        chose("grad scaler", "off", "only fp16 needs one")
    return precision


def hyperparameters(config: Config, groups: int) -> Hyperparameters:
    per_epoch = math.ceil(groups / config.batch_size)
    steps = config.steps or round_up(config.epochs * per_epoch)
    if steps == 0:
        raise InputError(f"--epochs {config.epochs:g} rounds to no step. Give more, or --steps 1.")
    chose("steps", steps, f"{per_epoch} to an epoch, in batches of {config.batch_size}")
    if config.warmup > steps:
        note(f"Warning: --warmup is {config.warmup} steps, so the rate never reaches --lr.")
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


def intervals(config: Config, steps: int) -> Intervals:
    evaluate = config.eval_every
    if evaluate is None:
        evaluate = max(50, steps // 10)
    return Intervals(steps, evaluate, config.save_every, config.patience)
