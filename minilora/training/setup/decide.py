"""All that a run decides before it reads any weights, so that a refusal costs nothing."""

import math
from dataclasses import asdict, dataclass, replace

from minilora.core.adapt import lora_layers
from minilora.data.conversation import Shared
from minilora.data.dataset import Source
from minilora.data.examples import Examples, RowCounts
from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.formats.run_folder.claim import check_run_names, weight_names
from minilora.formats.run_folder.owner import Folder
from minilora.formats.version import FORMAT_VERSION
from minilora.loading.data import open_training_files, read_split, seed_of_split
from minilora.loading.description import Description, describe
from minilora.loading.format import announce_shared
from minilora.loading.skeleton import Skeleton, make_skeleton, set_compute
from minilora.options.config import Config
from minilora.options.toml_file import read_toml
from minilora.system.device import Device
from minilora.system.disk import Json
from minilora.system.messages import chose, note
from minilora.system.precision import DTYPES, NAMES, Precision, choose_precision, is_native
from minilora.training.checkpoint import Progress
from minilora.training.distributed import World
from minilora.training.monitor import Intervals
from minilora.training.past_run import run_of
from minilora.training.plugins import Plugins
from minilora.training.schedule import Hyperparameters, round_up
from minilora.training.scoring import Scoring
from minilora.training.setup import resume
from minilora.training.setup.combinations import check_combination
from minilora.training.setup.goals import (
    held_out_scoring,
    metrics_of,
    with_epochs,
    with_metric,
    with_objective,
    with_rate,
)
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
    config = resume.as_decided(config, origin) if origin.settings else with_earlier_split(config)
    for kind, name in plugins.names().items():
        chose(kind, name, "a plug-in")
    plugins = with_objective(plugins, config)

    files = open_training_files(config, plugins.grouping)
    commit = resume.commit_to_resume(origin, config)
    description = describe(
        config, plugins.family, files.shapes, today=origin.date, commit=commit, training=True
    )
    config = with_rate(description)
    form = description.form
    if origin.shared:  # The adapter that brought them may have been trained further since.
        form.shared = Shared(**origin.shared)
    origin.shared = vars(form.shared)
    resume.check_settings(origin, config)
    precision = choose_dtypes(description, device, origin.dtype)
    skeleton = make_skeleton(description, plugins.layer, training=True)
    fingerprints = skeleton.adapter.fingerprints or {}
    resume.check_adapter(origin, config.adapter, fingerprints, has_checkpoint=bool(saved_state))
    choose_what_trains(skeleton, description, plugins.layer)
    check_combination(config, plugins, description, skeleton.model, device)
    if plugins.optimizer and config.weight_decay:
        note("Warning: --weight-decay is not used, since a function makes the optimiser.")

    scored = with_metric(config, plugins, files.shapes)
    keeps_text = bool(metrics_of(plugins, scored))
    whole, examples, held_out = read_split(files, description, keeps_text)
    check_few_are_long(whole.counts, description)
    config = with_epochs(scored if len(held_out) else config, examples.group_count)
    if not config.max_length:
        config = replace(config, row_limit=description.max_length)
    metrics = metrics_of(plugins, config)
    if whole.shared:
        announce_shared(whole.shared, "all rows share them, so they are saved with the result")
        form.shared = whole.shared.after(form.shared)
    longest = max(examples.lengths() + held_out.lengths())
    set_compute(skeleton.model, description, device, precision.compute, longest)
    hyper = hyperparameters(config, examples.group_count)
    if config.patience and (not len(held_out) or config.eval_every == 0):
        raise InputError("--patience needs held-out rows and evaluations. Give some, or drop it.")
    scoring = held_out_scoring(metrics, held_out, description)
    data = {"training": examples.fingerprint(), "held-out": held_out.fingerprint()}
    resume.check_data(origin, data, held_out)
    if folder:
        has_lora = bool(lora_layers(skeleton.model))
        weights = weight_names(has_lora, tokenizer=description.brings_tokenizer)
        events = config.report_to == "tensorboard"
        check_run_names(folder, weights, best=len(held_out) > 0, events=events)

    origin.settings = asdict(config) | {"format_version": FORMAT_VERSION}
    origin.data = data
    origin.held_out = {
        "count": held_out.group_count,
        "fingerprint": held_out.row_fingerprint(),
    }
    origin.adapter = origin.adapter or fingerprints
    origin.date = form.wording.today.date().isoformat()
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


def with_earlier_split(config: Config) -> Config:
    """Another split would hold out rows that the starting adapter was trained on."""
    run = run_of(config.adapter or str(config.model))
    if not run or config.split_seed is not None or config.old_split or config.eval_data:
        return config
    earlier = Config(**read_toml(run.folder / names.SETTINGS))
    chose("split", f"that of {run.folder}", "so that the rows which it held out stay held out")
    if config.eval_fraction is None:
        config = replace(config, eval_fraction=earlier.eval_fraction or None)
    return replace(config, split_seed=seed_of_split(earlier), old_split=earlier.old_split)


def most_to_skip(rows: int) -> int:
    """With more of its rows skipped for their length, a file would teach something else."""
    return max(1, rows // 20)


def check_few_are_long(counts: RowCounts, description: Description) -> None:
    if counts.too_long > most_to_skip(counts.read):
        limit = description.max_length
        raise InputError(
            f"{counts.too_long:,} of {counts.read:,} rows are longer than the {limit:,} tokens "
            f"that this run can take. Shorten them, or to cut their ends, add --max-length {limit}"
        )


def choose_dtypes(description: Description, device: Device, earlier: str | None) -> Precision:
    config = description.config
    fits_fp16 = description.stored.FITS_FP16
    precision, reason = choose_precision(device, config.dtype, config.master_dtype, fits_fp16)
    if earlier and config.dtype == "auto" and is_native(device, earlier):
        precision = replace(precision, compute=DTYPES[earlier])
        reason = "as before the resume"
    chose("compute", NAMES[precision.compute], reason)
    reason = "so that small updates count" if config.master_dtype == "fp32" else "as set"
    chose("masters", config.master_dtype, reason)
    if precision.needs_scaler:
        chose("grad scaler", "on", "fp16 gradients would underflow")
    else:
        chose("grad scaler", "off", "only fp16 needs one")
    return precision


def hyperparameters(config: Config, groups: int) -> Hyperparameters:
    per_epoch = math.ceil(groups / config.batch_size)
    steps = config.steps or round_up((config.epochs or 1) * per_epoch)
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
