import subprocess
import sys

import pytest
import tiny

from minilora.options.flags import COMMANDS


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("trian", "Did you mean train?"),
        ("train --modle x", "Did you mean --model?"),
        ("train --max_length=5", "Did you mean --max-length?"),
        ("train --model opt125m", "Did you mean opt-125m?"),
        ("train --model ./no/such/folder", "no folder"),
        ("train --model me/thing-GGUF", "GGUF"),
        ("train opt-125m", "follows no flag"),
        ("train", "Add --model"),
        ("train --quant nf44", "Did you mean nf4?"),
        ("train --rank 0", "--rank is 0, but must be a whole number at least 1"),
        ("train --rank 1.5", "whole number"),
        ("train --lr nan", "--lr is nan"),
        ("train --lr inf", "--lr is inf"),
        ("train --lr -1", "at least 0"),
        ("train --dropout 1", "below 1"),
        ("train --warmup 2.5", "whole number"),
        ("train --micro-tokens lots", "or auto"),
        ("train --steps", "expected one argument"),
        ("train none.toml", "Cannot read none.toml"),
        ("train --model . --resume", "Give that folder"),
        ("train --model . --device gpu", "is unknown. Use cpu, cuda"),
        ("train --model . --device t4", "--dry-run"),
        ("train --model . --device cuda:99", "cuda:99"),
        ("train --model . --shard", "torchrun"),
        ("train --model .", "has no config.json"),
        ("generate --top-p 0", "above 0 and at most 1"),
        ("generate --adapter .", "adapter_config.json does not exist"),
        ("merge --model .", "needs --adapter"),
        ("merge --dry-run", "no --dry-run"),
    ],
)
def test_a_bad_command_line(refused, tmp_path, line, named):
    assert named in refused(*line.split(), **{"device": None} if line[:5] != "trian" else {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_lenght = 5", "Did you mean max_length?"),
        ("rank = true", "rank is True"),
        ("model = 5", "must be text"),
        ("no_shuffle = 'yes'", "true or false"),
        ("targets = [1]", "list of names"),
        ("rank: 5", "not valid TOML"),
        ("format_version = 4", "Upgrade minilora"),
    ],
)
def test_a_bad_toml_file(refused, tmp_path, text, named):
    (tmp_path / "a.toml").write_text(text)
    assert "a.toml" in (message := refused("train", "a.toml")) and named in message


def test_flags_beat_the_file_and_another_commands_setting_is_reported(cli, model, data, tmp_path):
    text = f"model = '{model()}'\ndata = '{data}'\nbatch-size = 5\nsteps = 7\ntop_p = 0.5"
    (tmp_path / "a.toml").write_text(text, encoding="utf-8-sig")
    for flags, steps in (({}, 7), ({"steps": 3}, 3), ({"epochs": 2}, 10)):
        result = cli("train", "a.toml", dry_run=True, json=True, **flags)
        assert result.json[0]["steps"] == steps and "Not used by train: --top-p" in result.err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_quick_because_it_needs_no_dependency(command):
    script = tiny.ROOT / f"scripts/{command}.py"
    text = subprocess.check_output([sys.executable, "-S", script, "--help"], text=True)
    assert ("--model" in text) == (command != "compare")
    assert ("--lr" in text) == (command == "train")
