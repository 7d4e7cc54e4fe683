"""Two real processes, on loopback, against one."""

import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
import tiny
import torch
from safetensors.torch import load_file

from examples import dora, dpo, lora_plus
from minilora.core.device import card
from minilora.training.distributed import World
from minilora.training.passes import tokens_in

# Nine rows in fours: each epoch ends with a step that has fewer rows than there are ranks.
USUAL = {"max_rows": 9, "batch_size": 4, "steps": 7, "micro_tokens": 40, "lr": 0.003}
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def launch():
    """Starts torchrun on `nodes` nodes, two processes in all, and ends what is left of them."""

    def start(*arguments, nodes=1, program=(tiny.ROOT / "scripts/train.py",)):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        place = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
        agents = []
        for node in range(nodes):
            shape = f"--nnodes {nodes} --node-rank {node} --nproc-per-node {2 // nodes} {place}"
            command = [sys.executable, "-m", "torch.distributed.run", *shape.split(), *program]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            agents.append(
                subprocess.Popen(
                    [*command, *arguments], env=tiny.environment(**LOOPBACK), **options
                )
            )
            stack.callback(agents[-1].terminate)
        return agents

    with ExitStack() as stack:
        yield start


def finish(agents):
    outputs = [agent.communicate(timeout=120)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0] * len(agents), outputs
    return "".join(outputs)


def workers(agent):
    return list(map(int, subprocess.check_output(["pgrep", "-P", str(agent.pid)]).split()))


def wait_for_steps(folder, count):
    for _ in range(6000):
        with suppress(OSError, ValueError):
            if len(tiny.metrics(folder)) >= count:
                return
        time.sleep(0.01)
    raise TimeoutError(folder)


def assert_same_losses(a, b, tolerance=1e-5):
    for key in ("loss", "eval_loss", "tokens"):
        assert tiny.losses(a, key) == pytest.approx(tiny.losses(b, key), rel=tolerance)
    assert (
        load_file(a / "adapter_model.safetensors").keys()
        == load_file(b / "adapter_model.safetensors").keys()
    )


QLORA = {"quant": "nf4", "checkpointing": "on", "unfreeze": "input_layernorm"}


@pytest.mark.parametrize(
    ("flags", "shard", "nodes"),
    [
        pytest.param(QLORA, False, 2, marks=pytest.mark.slow),
        pytest.param(QLORA, True, 1, marks=pytest.mark.slow),
        pytest.param({}, False, 1, marks=pytest.mark.slow),
        pytest.param({}, True, 2, marks=pytest.mark.slow),
        pytest.param({"quant": "int8", "optimizer": "adamw8bit"}, True, 1, marks=pytest.mark.slow),
        pytest.param({"quant": "w8a8"}, True, 1, marks=pytest.mark.slow),
        pytest.param({"dtype": "fp16"}, False, 1, marks=pytest.mark.slow),
    ],
)
def test_two_processes_give_one_processs_losses(
    train, launch, unseen, tmp_path, flags, shard, nodes
):
    if shard and torch.__version__ < "2.12":
        pytest.skip("--shard needs torch 2.12")
    one = train(eval_data=unseen, eval_fraction=None, **USUAL | flags)
    text = finish(launch(one / "run.toml", "--output", "two", *["--shard"] * shard, nodes=nodes))
    # w8a8 rounds activations, so another split moves its losses by 1e-3 even in one process.
    tolerance = 5e-3 if flags.get("quant") == "w8a8" else 1e-3 if "dtype" in flags else 1e-5
    assert_same_losses(one, tmp_path / "two", tolerance)
    assert text.count("Held-out loss") == text.count("trainable of") == 1


SCORED = """
import sys, minilora
def letters(responses, references):
    return sum(map(ord, "".join(responses)))
if __name__ == "__main__":
    sys.exit(minilora.main(metric=letters))
"""


@pytest.mark.parametrize(
    "case", tiny.first_quick([("llama", False), ("llama", True), ("qwen3.5", True)]), ids=str
)
def test_two_processes_give_one_processs_answers_and_dpo_losses(
    train, launch, model, tmp_path, case
):
    variant, shard = case
    if shard and torch.__version__ < "2.12":
        pytest.skip("--shard needs torch 2.12")
    (tmp_path / "scored.py").write_text(SCORED)
    exec(SCORED, script := {"__name__": "scored"})
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.some_pairs(140))
    flags = {"data": pairs, "eval_fraction": 0.5, "max_new_tokens": 3}  # three batches to answer
    flags |= USUAL | {"objective": "dpo", "micro_tokens": 300, "steps": 3}
    one = train(model=model(variant), plugins={"metric": script["letters"]}, **flags)
    arguments = [one / "run.toml", "--output", "two", *["--shard"] * shard]
    finish(launch(*arguments, program=("scored.py", "train")))
    assert_same_losses(one, tmp_path / "two", 1e-4)
    assert tiny.losses(one, "eval_letters") == tiny.losses(tmp_path / "two", "eval_letters")


PROBE = """
import signal, sys, torch, minilora
from examples import dora, dpo, lora_plus
from minilora.training import loop
real = loop.train_step
def step(state, groups, hyper, objective, world):
    frozen = [p for p in state.model.model.layers.parameters() if not p.requires_grad]
    record = real(state, groups, hyper, objective, world)
    held = sum(p.to_local().numel() for p in frozen) / sum(p.numel() for p in frozen)
    roots = [m for m in state.model.layers if m._get_fsdp_state()._is_root]
    assert not roots and state.model._get_fsdp_state()._is_root
    torch.save([held, state.params], f"rank{world.rank}.pt")
    if world.rank == 1 and state.step == 5:
        signal.raise_signal(signal.SIGTERM)  # One rank's signal stops them all.
    return record
loop.train_step = step
sys.exit(minilora.main(layer=dora.DoRALinear, objective=dpo.DPO(), optimizer=lora_plus.lora_plus))
"""


@pytest.mark.skipif(torch.__version__ < "2.12", reason="--shard needs torch 2.12")
def test_sharded_ranks_with_plugins_train_stop_and_resume_as_one(train, launch, cli, tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.some_pairs(18))
    plugins = {"layer": dora.DoRALinear, "objective": dpo.DPO(), "optimizer": lora_plus.lora_plus}
    flags = USUAL | QLORA | {"data": pairs, "eval_fraction": 0.5, "lr": 2e-4}
    one = train(plugins=plugins, **flags)
    arguments = [one / "run.toml", "--output", "two", "--shard"]
    (agent,) = launch(*arguments, program=("probe.py", "train"))
    text = agent.communicate(timeout=120)[0]
    assert text.count("probe.py train --output two --resume") == text.count("trainable of") == 1
    assert "after step 5" in cli("train", output="two", resume=True, plugins=plugins).err
    assert_same_losses(one, tmp_path / "two", 1e-4)
    accuracies = [tiny.losses(run, "eval_reward_accuracy") for run in (one, tmp_path / "two")]
    assert accuracies[0][-1] == accuracies[1][-1] > 0.5
    (held, first), (_, second) = (torch.load(f"rank{n}.pt") for n in (0, 1))
    assert held == 0.5 and all(map(torch.equal, first, second))


@pytest.mark.slow
def test_a_run_stopped_on_two_processes_resumes_on_one(train, launch, cli, tmp_path):
    one = train(**USUAL | {"steps": 60, "lr": 1e-4})
    (agent,) = launch(one / "run.toml", "--output", "two")
    wait_for_steps(two := tmp_path / "two", 3)
    os.kill(workers(agent)[-1], signal.SIGTERM)  # one rank's signal stops them all
    assert "--resume" in agent.communicate(timeout=60)[0]
    assert "Resuming after" in cli("train", output=two, resume=True).err
    assert_same_losses(one, two)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_all_fail(train, launch, tmp_path, victim):
    agents = launch(train() / "run.toml", "--output", "two", "--steps", "100000", nodes=2)
    wait_for_steps(tmp_path / "two", 3)
    os.kill(workers(agents[victim])[0], signal.SIGKILL)
    outputs = [agent.communicate(timeout=60)[0] for agent in agents]
    assert all(agent.returncode for agent in agents)
    assert "Another process has stopped, or gloo could not reach it: " in outputs[1 - victim]


def test_an_error_of_nccl_keeps_its_cause(train, monkeypatch):
    def fail(*_, **__):
        raise torch.distributed.DistBackendError("NCCL error\nLast error: Duplicate GPU detected")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", fail)
    monkeypatch.setattr("minilora.run.processes.choose_device", lambda *_: card((8, 0)))
    train(status=1)
    assert "nccl could not" in train.last.err and "Duplicate GPU" in train.last.err


UNLIKE = """
import os, sys, minilora
from minilora.core import device
device.cpu_has_bf16 = lambda: os.environ["RANK"] == "0"
sys.exit(minilora.main())
"""


@pytest.mark.slow
def test_unlike_devices_all_compute_as_the_weakest(train, launch, unseen, tmp_path):
    (tmp_path / "unlike.py").write_text(UNLIKE)
    one = train(eval_data=unseen, eval_fraction=None, **USUAL)
    arguments = [one / "run.toml", "--output", "two", "--dtype", "auto"]
    assert "as the weakest" in finish(launch(*arguments, program=("unlike.py", "train")))
    assert_same_losses(one, tmp_path / "two")


@pytest.mark.parametrize("seed", range(10))
def test_shares_cover_the_step_and_are_balanced_by_tokens(seed):
    examples, size = tiny.random_examples(random.Random(seed), seed + 1), 2 + seed % 5
    groups = [examples[:2], *([example] for example in examples[2:])]
    shares = World(0, size).shares(groups)
    tokens = [sum(map(tokens_in, share)) for share in shares]
    assert sorted(group for share in shares for group in share) == sorted(groups)
    assert max(tokens) - min(tokens) <= max(map(tokens_in, groups))
    assert len({len(World(rank, size, True).passes(groups, 50)) for rank in range(size)}) == 1


REWARDED = """
import os, sys, zlib, minilora

def reward(response, row, ended):
    assert os.getenv("RANK", "0") == "0"
    return zlib.crc32(response.encode()) % 5 * (len(row["prompt"]) % 2)

if __name__ == "__main__":
    sys.exit(minilora.main(reward=reward))
"""


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_processes_draw_and_learn_from_one_processs_samples(
    train, launch, unseen, tmp_path, shard
):
    script = tmp_path / "rewarded.py"
    script.write_text(REWARDED)
    flags = {"objective": "grpo", "samples": 3, "max_new_tokens": 8, "batch_size": 1}
    flags |= {"eval_data": unseen, "eval_fraction": None}
    plugins = {"reward": runpy.run_path(str(script))["reward"]}
    one = train(model=tiny.write_terse_model(tmp_path / "terse"), plugins=plugins, **USUAL | flags)
    assert set(tiny.losses(one, "tied_groups")) == {0, 1}
    arguments = (one / "run.toml", "--output", "two", *["--shard"] * shard)
    finish(launch(*arguments, program=(script, "train")))
    for key in ("reward", "answer_tokens", "tied_groups", "eval_reward", "grad_norm"):
        assert tiny.losses(tmp_path / "two", key) == pytest.approx(tiny.losses(one, key), rel=1e-3)
