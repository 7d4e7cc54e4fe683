import functools
import itertools
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import tiny
import torch

from minilora.cli import main
from minilora.commands import summary
from minilora.core.batch import Example
from minilora.errors import InputError
from minilora.system.hub import download_weights, locate
from minilora.training import loop


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def quick():
    """A tiny run would spend half of its time on sample answers, waiting threads and the disk."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # A child must round as this process does.
        patch.setattr(summary, "SAMPLE_TOKENS", 3)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("opt") is a tiny model's folder, shared by all tests. Edit only a `copy`."""

    @functools.cache
    def build(variant="llama", tokenizer="pieces"):
        return tiny.write_model(tmp_path_factory.mktemp(variant), variant, tokenizer)

    return build


@pytest.fixture
def copy(model, tmp_path):
    return lambda *which: shutil.copytree(model(*which), tmp_path / "model")


@pytest.fixture
def smollm2(monkeypatch):
    name = locate("smollm2-135m")
    try:
        download_weights(name, None)
    except InputError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(summary, "SAMPLE_TOKENS", 48)
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(min(4, os.cpu_count()))
    yield name
    torch.set_num_threads(1)


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.some_rows(24))


@pytest.fixture
def unseen(tmp_path):
    """Rows like those of `data`, with other prompts."""
    return tiny.write_rows(tmp_path / "unseen.jsonl", tiny.some_rows(48)[24:])


@pytest.fixture
def labelled(tmp_path):
    """A task that 40 steps learn, held-out rows with some wrong labels, and a scorer."""
    label = {"a": "a b c 1", "b": "a b c 2"}
    rows = [{"prompt": f"{n}{k}:", "completion": label[k]} for n in range(4, 14) for k in "ab"]
    prompts = [f"{n}{k}:" for n in "0123" for k in "ab"]
    references = ["a b d 1", "a b c 3", "a b c 01", *(label[prompt[1]] for prompt in prompts[3:])]
    held_out = [{"prompt": p, "completion": r} for p, r in zip(prompts, references, strict=True)]

    def scores(answers):
        import sacrebleu

        pairs = list(zip(answers, references, strict=True))
        numbers = [[re.findall(r"[1-9]\d*", text)[-1:] for text in pair] for pair in pairs]
        return {
            "exact": sum(a == b for a, b in pairs) / len(pairs),
            "number": sum(a == b for a, b in numbers) / len(pairs),
            "bleu": sacrebleu.corpus_bleu(answers, [references], lowercase=True).score,
        }

    return SimpleNamespace(
        training=tiny.write_rows(tmp_path / "labelled.jsonl", rows),
        held_out=tiny.write_rows(tmp_path / "held.jsonl", held_out),
        prompts=prompts,
        references=references,
        scores=scores,
    )


@pytest.fixture
def cli(capsys):
    """Runs a command in this process: cli("train", lr=1). A traceback fails the test.

    `plugins` are passed on as a script passes them to minilora.main.
    """

    def run(*words, status=0, plugins=None, **flags):
        capsys.readouterr()
        if words[0] in ("train", "evaluate", "generate", "merge"):
            flags = {"device": "cpu", "dtype": "fp32"} | flags
        code = main(tiny.arguments(words, flags), **plugins or {})
        out, err = capsys.readouterr()
        assert code == status, err
        lines = [json.loads(line) for line in out.splitlines()] if flags.get("json") else None
        return SimpleNamespace(out=out, err=err, json=lines)

    return run


@pytest.fixture
def refused(cli):
    """The message with which a command refuses."""
    return lambda *words, **flags: cli(*words, status=2, **flags).err.rpartition("minilora: ")[2]


@pytest.fixture
def train(cli, model, data, tmp_path):
    """A short run with small settings. Returns its folder; `train.last` has what it printed."""
    numbers = itertools.count()

    def run(*words, **flags):
        usual = {"model": model(), "data": data, "output": tmp_path / f"run{next(numbers)}"}
        usual |= {"steps": 4, "batch_size": 4, "lr": 0.01, "eval_fraction": 0}
        usual |= {} if "adapter" in flags else {"rank": 4, "alpha": 12}
        run.last = cli("train", *words, **usual | flags)
        return (usual | flags)["output"]

    return run


@pytest.fixture
def at_step(monkeypatch):
    """at_step(7, act) calls `act` once, just before step 7. It replaces any earlier plan."""
    real, planned = loop.train_step, {}

    def step(state, *rest):
        planned.pop(state.step + 1, lambda: None)()
        return real(state, *rest)

    def arrange(number, act):
        planned.clear()
        planned[number] = act

    monkeypatch.setattr(loop, "train_step", step)
    return arrange


@pytest.fixture
def hangups():
    """SIGHUP as a terminal has it, also when the tests run under `nohup`."""
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, earlier)


@pytest.fixture
def preview(cli, model, tmp_path):
    """The examples that rows, or a file, give. `preview.last` has what was printed."""

    def run(rows, **flags):
        path = tiny.write_rows(tmp_path / "given.jsonl", rows) if isinstance(rows, list) else rows
        run.last = cli("preview", **{"model": model(), "data": path, "json": True} | flags)
        return [Example(**line) for line in run.last.json]

    return run
