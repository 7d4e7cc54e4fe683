import re
import shlex
import subprocess
import sys

import pytest
import tiny
import torch

import minilora

COMMANDS = ["train", "evaluate", "compare", "generate", "merge", "preview"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("trian", "'trian' is not a command"),
        ("train --modle x", "Did you mean --model?"),
        ("train --max_length=5", "Did you mean --max-length?"),
        ("train --model opt125m", "Did you mean opt-125m?"),
        ("train --model ./no/such/folder", "no folder"),
        ("train --model me/thing-GGUF", "GGUF"),
        ("train opt-125m", "follows no flag"),
        ("train", "Add --model"),
        ("train --quant nf44", "or nf4 or"),
        ("train --rank 0", "--rank is '0'. It must be a whole number from 1 to 4,096"),
        ("train --rank 1.5", "whole number"),
        ("train --lr nan", "--lr is 'nan'"),
        ("train --lr inf", "--lr is 'inf'"),
        ("train --lr -1", "a number from 0"),
        ("train --dropout 1", "from 0 to 1, but not 1"),
        ("train --warmup 2.5", "whole number"),
        ("train --micro-tokens lots", "or auto"),
        ("train --layers 3-1", "rising ranges"),
        ("train --encoding utf-9", "must be an encoding"),
        ("train --system \ud83d", "text, in UTF-8"),
        ("train a.toml b.toml", "'b.toml' follows no flag"),
        ("--model x", "A command comes first"),
        ("train --steps", "expected one argument"),
        ("train none.toml", "Cannot read none.toml"),
        ("train --model . --resume", "Give that folder"),
        ("train --model . --device gpu", "is unknown. Use cpu, cuda"),
        ("train --model . --device t4", "--dry-run"),
        ("train --model . --device cuda:99", "cuda:99"),
        ("train --model . --shard", "torchrun"),
        ("train --model .", "has no config.json"),
        ("generate --top-p 0", "from 0 to 1, but not 0"),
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
        ("targets = [1]", "must be text"),
        ("targets = ['']", "list of names"),
        ("plugins = 5", "table of names"),
        ("rank: 5", "not valid TOML"),
        pytest.param("#" * 2**20 + "\n", "over 1,048,576 characters", id="long"),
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


@pytest.mark.parametrize(("name", "value"), [("rank", 0), ("quant", "nf44"), ("warmup", 2.5)])
def test_a_flag_a_file_and_a_call_refuse_alike(refused, tmp_path, name, value):
    (tmp_path / "a.toml").write_text(f"{name} = {value!r}")
    with pytest.raises(minilora.InputError) as error:
        minilora.train(**{name: value})
    messages = [refused("train", **{name: value}), refused("train", "a.toml"), str(error.value)]
    assert len({message.split("It must be")[1].strip() for message in messages}) == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_package_and_has_an_example_and_the_usual_flags_first(cli, command):
    script = tiny.ROOT / f"scripts/{command}.py"
    text = subprocess.check_output([sys.executable, "-S", script, "--help"], text=True)
    assert ("--model" in text) == (command != "compare")
    assert ("--lr" in text) == (command == "train")

    _, _, *groups = re.split(r"^(?=\w[\w ,]+:$)", text, flags=re.MULTILINE)
    flags = [re.findall(r"^  (--[\w-]+)", group, re.MULTILINE) for group in groups]
    assert groups[0].startswith("the usual flags:") and max(map(len, flags)) <= 16
    example = shlex.split(re.search(r"^example: minilora (.*)", text, re.MULTILINE)[1])
    assert {word for word in example if word.startswith("--")} <= set(flags[0])
    said = cli(*example, status=2, model="./none").err  # It gets as far as looking for its files.
    assert "Not used" not in said or command == "compare"
    assert "--help" not in said and "must be" not in said


@pytest.mark.parametrize("way", ["checkout", "installed", "script"])
def test_a_printed_command_starts_as_this_one_did(cli, model, data, monkeypatch, way):
    words = ["--model", str(model()), "--data", str(data), "--steps", "1", "--output", "my run"]
    plugins = {}
    if way == "checkout":
        argv = [str(tiny.ROOT / "scripts/train.py"), *words]
        expected = [sys.executable, str(tiny.ROOT / "scripts/generate.py")]
    elif way == "installed":
        argv = ["/bin/minilora", "train", *words]
        expected = ["minilora", "generate"]
    else:
        argv = ["my script.py", "train", "--teacher", "a b", *words, "--device", "cpu"]
        argv += ["--dtype", "fp32"]
        expected = [sys.executable, "my script.py", "generate", "--teacher", "a b"]
        plugins = {"optimizer": lambda named, lr: torch.optim.SGD(named.values(), lr)}
    monkeypatch.setattr(sys, "argv", argv)
    printed = shlex.split(cli("train", *words, plugins=plugins).out.splitlines()[-1])
    assert printed[: len(expected)] == expected
    assert cli("generate", *printed[len(expected) :], max_new_tokens=1).out


def test_resume_takes_the_new_place_of_each_file_from_its_flag(train, cli, at_step, copy, tmp_path):
    base = copy()
    start = train(model=base, system="Hi.")
    flags = {"model": base, "tokenizer": base, "adapter": start, "eval_fraction": 0.2}
    whole = train(**flags)
    at_step(2, tiny.stop)
    run = train(status=1, **flags)
    base, start = base.rename(tmp_path / "base"), start.rename(tmp_path / "start")
    assert "add its flag" in cli("train", output=run, resume=True, status=2).err
    places = {"model": base, "tokenizer": base, "adapter": start}
    cli("train", output=run, resume=True, chat_template=start / "format.jinja", **places)
    tiny.assert_same_run(whole, run)
