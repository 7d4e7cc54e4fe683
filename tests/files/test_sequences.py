"""Random sequences of commands, stops and kills, in folders salted with the user's own files."""

import functools
import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import tiny
from tiny import arguments

import minilora
from minilora import main

WEIGHTS = ("adapter_model.safetensors", "model.safetensors")
USUAL = {"device": "cpu", "dtype": "fp32"}
TRAINING = USUAL | {"steps": 4, "batch_size": 2, "lr": 0.01, "eval_every": 2, "save_every": 3}
# Each sets every key that another does, or a resume could mix two. A run's seed tells which it is.
PLAIN = {"rank": 2, "eval_fraction": 0, "add_tokens": [], "targets": "all-linear", "unfreeze": []}
RECIPES = [
    PLAIN | {"seed": 0},
    PLAIN | {"seed": 1, "eval_fraction": 0.1, "rank": 3, "add_tokens": "<new>"},
    PLAIN | {"seed": 2, "eval_fraction": 0.1, "targets": "none", "unfreeze": "norm"},
]
# fmt: off
SALT = [
    "notes.txt", "README.md", "config.json", "chat_template.jinja", "tokenizer.json", ".lock",
    ".partial/draft", "model.safetensors", "model-00001-of-00002.safetensors", "loss.svg",
    "adapter_model.bin", "adapter_config.json", "metrics.jsonl", "run.toml", "best/notes.txt",
    "best/README.md", "best/config.json", "checkpoint/notes.txt", "tensorboard/notes.txt",
]
# fmt: on


@pytest.fixture(scope="module")
def clean(model, tmp_path_factory):
    """Where each recipe's unbroken run and TOML file lie, and a merge and a copy of the first."""
    home = tmp_path_factory.mktemp("clean")
    data = tiny.write_rows(home / "rows.jsonl", tiny.some_rows(12))
    for seed, recipe in enumerate(RECIPES):
        settings = TRAINING | recipe | {"model": str(model()), "data": str(data)}
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
        (file := home / f"{seed}.toml").write_text("".join(lines))
        assert main(arguments(["train", file], {"output": home / str(seed)})) == 0
    assert main(arguments(["merge"], USUAL | {"adapter": home / "0", "output": home / "m"})) == 0
    minilora.load(adapter=home / "0", **USUAL).save(home / "s")
    return home


def is_moving(folder):
    path = folder / ".minilora-files.json"
    return path.exists() and json.loads(path.read_text())["source"]


class User:
    """Runs commands at random, and remembers every byte that is theirs."""

    def __init__(self, seed, clean, at_step, capsys):
        self.rng = random.Random(seed)
        self.clean, self.at_step, self.capsys = clean, at_step, capsys
        self.own = {}
        self.seen = Counter()

    def salt(self, folder):
        """Adds a file, or now and then puts their own in the place of one of minilora's."""
        path = folder / self.rng.choice(SALT)
        if not path.is_symlink() and (not path.exists() or self.rng.random() < 0.3):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            self.own[path] = f"# mine {self.rng.random()}\n".encode()
            path.write_bytes(self.own[path])

    def train(self, folder, mode):
        flags = {"output": folder, mode: True} if mode else {"output": folder}
        words = ["train"]
        if mode != "resume" or self.rng.random() < 0.3:
            words.append(self.clean / f"{self.rng.choice(RECIPES)['seed']}.toml")
        self.at_step(self.rng.randint(1, 10), self.rng.choice([tiny.stop, tiny.crash]))
        return main(arguments(words, flags))

    def merge(self, folder, mode):
        flags = USUAL | {"adapter": self.clean / "0", "output": folder}
        return main(arguments(["merge"], flags | {"overwrite": bool(mode) or None}))

    def save(self, folder, mode):
        try:
            minilora.load(adapter=self.clean / "0", **USUAL).save(folder, overwrite=bool(mode))
        except minilora.InputError:
            return 2
        return 0

    def killed(self, run, folder):
        """Runs a command, then puts the folder back as a kill in the middle would have left it."""
        instant, instants = self.rng.randint(1, 80), []

        def look():
            instants.append(None)
            if len(instants) == instant and folder.exists():
                shutil.copytree(folder, "killed", symlinks=True)

        with tiny.at_every_instant(look):
            status = run()
        if not Path("killed").exists():
            return status
        shutil.rmtree(folder, ignore_errors=True)
        Path("killed").rename(folder)
        return "killed"

    def expected(self, name, folder):
        if name != "train":
            return self.clean / name[0]
        seed = re.search(r"^seed = (\d)", (folder / "run.toml").read_text(), re.MULTILINE)[1]
        return self.clean / seed

    def whole_results(self, folder):
        """Which clean results the folder has in full. A stopped run has weights of its own."""
        found = tiny.contents(folder)
        return [
            name
            for name in "012ms"
            if all(
                (file in found if file in WEIGHTS else found.get(file) == content)
                for file, content in tiny.contents(self.clean / name).items()
                if file.endswith((".json", ".jinja", ".safetensors")) and "/" not in file
                if name in "2m" or file != "chat_template.jinja"  # An adapter is whole without it.
            )
        ]

    def after_the_next_command(self, folder):
        """A copy of it in which a move that was cut short is finished, as a reader would."""
        if not is_moving(folder):
            return folder
        shutil.rmtree("finished", ignore_errors=True)
        shutil.copytree(folder, "finished", symlinks=True)
        main(["preview", "--adapter", "./finished", "--max-rows", "1"])
        self.capsys.readouterr()
        return Path("finished")

    def act(self):
        folder = Path(self.rng.choice("aab"))
        if self.rng.random() < 0.5:
            self.salt(folder)
        name = self.rng.choice(["train"] * 5 + ["merge", "merge", "save"])
        mode = self.rng.choice([None, "overwrite", "overwrite", "resume", "resume"])
        target = folder / "best" if name == "merge" and self.rng.random() < 0.2 else folder
        run = functools.partial(getattr(self, name), target, mode)
        cut_short = is_moving(folder) or is_moving(folder / "best")
        before, had_result = tiny.contents(folder), self.whole_results(folder)
        status = self.killed(run, folder) if self.rng.random() < 0.25 else run()
        said = self.capsys.readouterr().err
        story = f"{name} {target} {mode}: {status}\n{said}"
        self.seen[status] += 1

        for path, content in self.own.items():
            assert path.read_bytes() == content, story
        if had_result:
            assert self.whole_results(self.after_the_next_command(folder)), story
        if status == 2 and not cut_short:
            assert tiny.contents(folder) == before, story
        if status == 0:
            self.check_result(target, self.expected(name, target), story)
        self.follow_advice(said.splitlines()[-1] if status == 2 and said else "")

    def check_result(self, folder, clean, story):
        found = tiny.contents(folder)
        for name, content in tiny.contents(clean).items():
            if name.endswith(("README.md", "chat_template.jinja")) and folder / name in self.own:
                continue
            assert name in found and folder / name not in self.own, story
            if name.endswith((".json", ".jinja", ".safetensors")):
                assert found[name] == content, story

    def follow_advice(self, message):
        for path in [path for path in self.own if f" {path} " in message]:
            moved = path.rename(path.with_name(f"moved-{self.rng.random()}"))
            self.own[moved] = self.own.pop(path)


@pytest.mark.parametrize("seed", tiny.first_quick(range(60)))
def test_every_foreign_byte_survives_and_success_means_a_whole_result(clean, at_step, capsys, seed):
    user = User(seed, clean, at_step, capsys)
    for _ in range(40):
        user.act()
    assert user.seen[0] and user.seen[2], user.seen  # or it would have proved nothing
