import argparse
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

from minilora.models.load import FAMILIES
from scripts import benchmark, random_model


@pytest.mark.slow
def test_the_e2e_scorer_uses_every_reference(train, tmp_path):
    said = "The Oak is a pub"
    data = tiny.write_rows(tmp_path / "e2e.jsonl", [{"mr": mr, "ref": said} for mr in "ab"])
    run = train(data=data, prompt_template="{mr}\\n", response_template="{ref}", steps=80)
    (tmp_path / "test.csv").write_text(f"mr,ref\na,no\na,{said.upper()}\nb,{said}\n")
    command = [sys.executable, tiny.ROOT / "scripts/score_e2e.py", "test.csv", "--adapter", run]
    assert subprocess.check_output(command, text=True) == "BLEU 100.0 on 2 inputs\n"


@pytest.mark.slow
def test_the_benchmark_really_runs_the_other_checkout(model, data, tmp_path):
    shutil.copytree(tiny.ROOT / "minilora", tmp_path / "other/minilora")
    with open(tmp_path / "other/minilora/cli.py", "a") as file:
        file.write("open('other ran', 'w').close()\n")
    script = tiny.ROOT / "scripts/benchmark.py"
    command = [sys.executable, script, "--model", model(), "--data", data]
    command += ["--batch-size", "4", "--rounds", "1", "--checkout", "other", "--peers"]
    table = subprocess.check_output(command, text=True)
    assert "| minilora in other |" in table and table.count("| 0.00% |") == 2
    assert (tmp_path / "other ran").exists()


@pytest.mark.slow
def test_both_sides_of_the_grpo_race_draw_answers_of_the_given_length(model, data):
    command = [sys.executable, tiny.ROOT / "scripts/benchmark.py", "--objective", "grpo"]
    command += ["--model", model(), "--data", data, "--batch-size", "2", "--samples", "3"]
    command += ["--max-new-tokens", "4", "--steps", "1", "--rounds", "1"]
    table = subprocess.check_output(command, text=True)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    lengths = {row[0]: row[-1] for row in rows}
    assert lengths == {"Side": "Answer tokens", "minilora": "4.0", "trl": "4.0"}


def test_the_benchmark_takes_the_peers_that_are_installed(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "installed_peers", lambda: ["peft"])
    assert benchmark.choose_peers(None, "sft") == ["peft"]
    assert "trl is not installed" in capsys.readouterr().err
    assert benchmark.choose_peers([], "sft") == benchmark.choose_peers(None, "dpo") == []
    with pytest.raises(argparse.ArgumentError, match="pip install trl"):
        benchmark.choose_peers(["trl"], "sft")


PUBLISHED_SIZES = {"135m": 134_515_008, "1b": 1_235_814_400, "7b": 6_738_415_616}
PUBLISHED_SIZES |= {"opt-125m": 125_239_296, "mistral-7b": 7_241_732_096}
PUBLISHED_SIZES |= {"falcon-7b": 6_921_720_704, "falcon-rw-1b": 1_311_625_216}
PUBLISHED_SIZES |= {"qwen3.5-0.8b": 752_393_024}  # without its vision half


@pytest.mark.parametrize("shape", random_model.SHAPES)
def test_a_random_model_has_its_real_namesakes_size(shape):
    config = random_model.SHAPES[shape]
    with torch.device("meta"):
        built = FAMILIES[config["model_type"]](config)
    assert sum(param.numel() for param in built.parameters()) == PUBLISHED_SIZES[shape]


@pytest.mark.slow
def test_the_benchmark_needs_no_network_and_no_cached_model(tmp_path):
    command = [sys.executable, tiny.ROOT / "scripts/benchmark.py", "--shape", "135M"]
    command += ["--made-up", "chats", "--batch-size", "1", "--steps", "1"]
    command += ["--rounds", "1", "--peft-rows", "1"]
    offline = tiny.environment(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    table = subprocess.check_output(command, text=True, env=offline)
    assert all(f"| {side} |" in table for side in ("minilora", "peft", "trl"))
