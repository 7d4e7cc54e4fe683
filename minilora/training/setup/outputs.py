"""A run's settings, as its folder records them: in run.toml, and in the model card."""

from dataclasses import asdict
from pathlib import Path

from minilora.core.adapt import lora_layers
from minilora.formats.run_folder.owner import Folder
from minilora.loading.loaded import Loaded
from minilora.options.config import Config
from minilora.options.sources import with_absolute_paths
from minilora.options.toml_file import to_toml
from minilora.system.precision import NAMES
from minilora.training.results import Results
from minilora.training.setup.decide import Setup


def begin_results(setup: Setup, loaded: Loaded, folder: Folder) -> Results:
    master = setup.precision.master
    plugins = setup.plugins.names()
    results = Results(folder, loaded, setup.progress, master, plugins, card_facts(setup))
    # With absolute paths, run.toml means the same from any folder.
    settings = asdict(setup.config) | {"output": str(folder.destination)}
    settings["revision"] = setup.description.repo.commit  # A branch may move.
    results.begin(to_toml(Config(**with_absolute_paths(settings))), setup.config.resume)
    return results


def card_facts(setup: Setup) -> dict[str, str]:
    config = setup.config
    plugins = setup.plugins.names()
    files = [name if name.startswith("hf://") else Path(name).name for name in config.data]
    optimizer = plugins.get("optimizer", config.optimizer)
    facts = {
        "Data": ", ".join(files) or "minilora's bundled, model-written sample",
        "Examples": f"{len(setup.examples):,} trained on, {len(setup.held_out):,} held out",
        "Steps": f"{setup.hyper.steps:,}, batch size {config.batch_size}",
        "Optimiser": f"{optimizer}, rate {setup.hyper.lr:g}, {config.schedule} schedule",
        "Precision": f"{NAMES[setup.precision.compute]}, quantisation {config.quant}",
    }
    if config.objective == "dpo":
        facts["Objective"] = f"DPO, beta {config.beta:g}; two examples make a pair"
    adapted = lora_layers(setup.skeleton.model)
    if adapted:
        targets = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in adapted))
        sizes = f"rank {config.rank}, alpha {config.alpha:g}, dropout {config.dropout}"
        facts["LoRA"] = f"{sizes}; {targets}"
    if config.layers:
        facts["Adapted layers"] = " ".join(map(str, config.layers))
    if config.unfreeze:
        facts["Trained whole"] = ", ".join(config.unfreeze)
    if plugins:
        facts["Plug-ins"] = ", ".join(f"{kind} {name}" for kind, name in plugins.items())
    return facts
