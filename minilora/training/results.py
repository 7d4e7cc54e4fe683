"""What a run writes into its folder: its settings, its checkpoint, and its weights with a card."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from minilora.core.adapt import lora_layers
from minilora.errors import InputError
from minilora.formats.card import Kind, model_card
from minilora.formats.peft.save import needs_its_class
from minilora.formats.run_folder import names
from minilora.formats.run_folder.best import best_files, write_best_record
from minilora.formats.run_folder.owner import Folder
from minilora.loading.loaded import Loaded
from minilora.loading.saving import write_adapter, write_model
from minilora.models.decoder import Decoder
from minilora.system.disk import read_json, read_text, write_json, write_text
from minilora.training.checkpoint import Progress, save_checkpoint
from minilora.training.history import best_evaluation, curve, held_out_curves, shown
from minilora.training.state import TrainState


def result_kind(model: Decoder) -> Kind:
    layers = lora_layers(model).values()
    if not layers:
        return "model"
    return "custom adapter" if needs_its_class(layers) else "adapter"


@dataclass(frozen=True)
class Results:
    """Of several processes, only the first has one."""

    folder: Folder
    loaded: Loaded
    progress: Progress
    master: torch.dtype
    plugins: dict[str, str]
    card_facts: dict[str, str]

    def begin(self, run_toml: str, resuming: bool) -> None:
        """A run's first writes. They wait until nothing is left to refuse."""
        folder = self.folder
        if not resuming:
            folder.clear()  # No earlier result is in here, as a replacement has its own folder.
            folder.replacement().clear()
        kept = self.progress.kept
        if kept and not folder.owns(names.BEST_RECORD):
            # Only metrics.jsonl tells what this best/ holds, and it is about to be written anew.
            with folder.staged() as staging:
                write_best_record(staging, kept._asdict(), vars(self.progress.origin))
        self.save_settings(run_toml)
        self.point_best_at_base()

    def save_settings(self, text: str) -> None:
        visible = self.folder.replaces or self.folder
        if visible.owns(names.SETTINGS):
            # If the user's edited file says the same, it is kept with its comments.
            with suppress(InputError, tomllib.TOMLDecodeError):
                earlier = read_text(visible.path / names.SETTINGS, guess=True)
                if tomllib.loads(earlier) == tomllib.loads(text):
                    text = earlier
        self.folder.write(names.SETTINGS, text)

    def point_best_at_base(self) -> None:
        """The base may have moved since best/ was saved, and best/ may never be saved again."""
        name = f"{names.BEST}/adapter_config.json"
        if not self.folder.owns(name):
            return
        repo = self.loaded.description.repo
        saved = read_json(self.folder.path / name)
        updated = saved | {"base_model_name_or_path": repo.name, "revision": repo.commit}
        if updated != saved:
            with self.folder.staged() as staging:
                write_json(staging / name, updated)

    def save_checkpoint(self, state: TrainState) -> None:
        save_checkpoint(self.folder, self.progress, state)

    def save_if_best(self, metric: str | None) -> None:
        """Keep the weights in best/, if the evaluation that has just ended is the best yet."""
        progress = self.progress
        now = best_evaluation(progress.history, metric)
        if now.step != progress.history[-1]["step"]:
            return
        if progress.kept and progress.kept.merit > now.merit:
            return  # A resumed run is still catching up with its best/.
        with self.folder.staged(replacing=best_files(self.folder)) as staging:
            self.write_weights(staging / names.BEST)
            write_text(staging / names.BEST / names.CARD, self.card(now.step))
            write_best_record(staging, now._asdict(), vars(progress.origin))
        progress.kept = now

    def save_last(self, step: int, with_card: bool) -> None:
        with self.folder.staged() as staging:
            self.write_weights(staging)
            if with_card:
                write_text(staging / names.CARD, self.card(step))

    def write_weights(self, place: Path) -> None:
        loaded = self.loaded
        model = loaded.model
        description = loaded.description
        if result_kind(model) == "model":
            write_model(place, model, description, self.master, model.layers)
        else:
            fingerprint = loaded.base_fingerprint
            write_adapter(place, model, description, fingerprint, loaded.replaced, self.plugins)

    def card(self, step: int) -> str:
        facts = self.card_facts | {"Weights": f"after step {step:,}"}
        history = self.progress.history
        curves = [("Training", "loss", curve(history, "loss"))]
        curves += [("Held-out", name, points) for name, points in held_out_curves(history).items()]
        for rows, name, points in curves:
            if points:
                first = shown(name, points[0].value)
                last = shown(name, points[-1].value)
                facts[f"{rows} {name}"] = f"{first} at first, {last} at step {points[-1].step}"
        return model_card(result_kind(self.loaded.model), self.loaded.description.repo, facts)
