"""With a plug-in, everything else still works. Without it, nothing is silently different."""

import json
import shlex
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import minilora
from examples import dora, dpo, lora_plus, pissa
from minilora.models.layers import Linear
from minilora.models.llama import Llama

WEIGHTS = "adapter_model.safetensors"
USUAL = {"steps": 6, "eval_fraction": None, "eval_every": 2, "lr": 0.003, "dropout": 0.1}


class UnstatedDoRA(minilora.LoRALinear):
    """It has a further parameter, and does not say how PEFT would store it."""

    def __init__(self, base, rank, alpha, dropout=0.0):
        super().__init__(base, rank, alpha, dropout)
        self.magnitude = nn.Parameter(base.dense().norm(dim=1))

    def gain(self):
        return self.magnitude / super().dense().detach().norm(dim=1)

    def forward(self, x):
        bias = 0 if self.base.bias is None else self.base.bias
        return (super().forward(x) - bias) * self.gain().to(x.dtype) + bias

    def dense(self):
        return super().dense() * self.gain()[:, None]


class Gated(minilora.LoRALinear):
    """It has all that a layer can add: a submodule, a scalar, a frozen A and a changing buffer."""

    def __init__(self, base, rank, alpha, dropout=0.0):
        super().__init__(base, rank, alpha * rank**0.5, dropout)
        self.lora_A.requires_grad_(False)
        self.gate = nn.Linear(1, base.out_features)
        self.strength = nn.Parameter(torch.tensor(0.1))
        self.register_buffer("level", torch.tensor(base.dense().std().item()))

    def gain(self):
        return 1 + self.strength * self.gate(self.level.clone()[None]).tanh()

    def forward(self, x):
        return super().forward(x) * self.gain().to(x.dtype)

    def train(self, mode=True):
        if mode and not self.lora_B.is_meta and self.lora_B.any():
            self.level += 0.01
        return super().train(mode)

    def dense(self):
        return super().dense() * self.gain()[:, None]


class Pruned(minilora.LoRALinear):
    """It claims to be plain LoRA, but changes the base in a way that no adapter can store."""

    peft_settings = {}

    def prepare_weight(self, weight):
        return weight * (weight.abs() > weight.abs().median())


class RandomStart(minilora.LoRALinear):
    """Its start cannot be made a second time."""

    def prepare_weight(self, weight):
        self.lora_B.normal_(std=0.1)
        return weight - self.alpha / self.rank * self.lora_B @ self.lora_A


class Doubled(Llama):
    def finish(self, x):
        return 2 * super().finish(x)


def without_buffer_changes(layer):
    return type(layer.__name__, (layer,), {"train": nn.Module.train})


CASES = {
    "unstated DoRA": {"layer": UnstatedDoRA},
    "PiSSA": {"layer": pissa.PiSSALinear},
    "family": {"family": Doubled},
    "DoRA": {"layer": dora.DoRALinear},
    "gated": {"layer": without_buffer_changes(Gated)},
    "pruned": {"layer": Pruned},
    "random start": {"layer": RandomStart},
    "optimizer": {"optimizer": lora_plus.lora_plus},
    "objective": {"objective": dpo.DPO()},
}
LOAD_ALONE = ("DoRA", "PiSSA", "optimizer", "objective")


@pytest.mark.parametrize("quant", tiny.first_quick(["nf4", "none", "int8"]))
@pytest.mark.parametrize("case", tiny.first_quick(list(CASES), 3))
def test_everything_else_still_works(
    train, cli, model, data, unseen, at_step, tmp_path, case, quant
):
    plugins = CASES[case]
    if case == "objective":
        data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.some_pairs(12))
        unseen = tiny.write_rows(unseen, tiny.some_pairs(24)[12:])
    flags = USUAL | {"model": model("llama-tied-bias"), "data": data, "eval_data": unseen}
    flags |= {"quant": quant, "checkpointing": "on", "plugins": plugins}
    whole = train(**flags)
    losses = tiny.losses(whole, "eval_loss")
    assert min(losses) < losses[0]

    at_step(3, tiny.stop)
    run = train(status=1, **flags)
    before = tiny.contents(run)
    assert (
        "Use the script or the call that passes it"
        in cli("train", output=run, resume=True, status=2).err
    )
    assert tiny.contents(run) == before
    cli("train", output=run, resume=True, plugins=plugins)
    tiny.assert_same_run(whole, run)

    for adapter, expected in ((run, losses[-1]), (run / "best", min(losses))):
        (result,) = cli("evaluate", adapter=adapter, data=unseen, json=True, plugins=plugins).json
        assert result["loss"] == pytest.approx(expected, rel=1e-5)
    cli("merge", adapter=run, output="merged", plugins=plugins)
    loading = {kind: plugins.get(kind) for kind in ("layer", "family")}
    merged = tiny.ours("merged", family=loading["family"])
    tiny.assert_same_logits(merged, tiny.ours(adapter=run, **loading))
    asked = {"adapter": run, "prompt": "Item 3:", "max_new_tokens": 5}
    answer = cli("generate", plugins=plugins, **asked).out
    if case in LOAD_ALONE:
        assert cli("generate", **asked).out == answer
        tiny.assert_same_logits(merged, tiny.ours(adapter=run))
    else:
        name = next(iter(plugins.values())).__name__
        assert repr(name) in cli("generate", status=2, **asked).err
        assert repr(name) in cli("merge", adapter=run, output="other", status=2).err


def test_a_layer_that_adds_nothing_trains_exactly_as_lora_and_as_add_lora_starts(train, model):
    class Same(minilora.LoRALinear):
        peft_settings = {}

    flags = {"model": model("opt-post-norm"), "dropout": 0.1, "eval_fraction": 0.2, "seed": 3}
    tiny.assert_same_run(train(**flags), train(plugins={"layer": Same}, **flags))
    saved = load_file(train(lr=0, plugins={"layer": UnstatedDoRA}, **flags) / WEIGHTS)
    own_loop = tiny.ours(flags["model"])
    torch.manual_seed(3)
    minilora.add_lora(own_loop, rank=4, alpha=12, layer=UnstatedDoRA)
    trained = {name: p for name, p in own_loop.named_parameters() if p.requires_grad}
    assert {f"base_model.model.{name}" for name in trained} == saved.keys()
    assert all(torch.equal(p, saved[f"base_model.model.{name}"]) for name, p in trained.items())


def test_extra_parameters_train_and_are_saved_small_in_a_form_that_peft_refuses(train, model):
    plugins = {"layer": Gated}
    start = load_file(train(lr=0, plugins=plugins) / WEIGHTS)
    run = train(plugins=plugins)
    saved = load_file(run / WEIGHTS)
    moved = {name.split("_proj.")[1] for name in saved if not torch.equal(saved[name], start[name])}
    assert moved == {"lora_B", "gate.weight", "gate.bias", "strength"}
    assert sum(t.numel() for t in saved.values()) < 4 * 2000
    with pytest.raises((KeyError, ValueError), match="MINILORA_LAYER"):
        tiny.theirs(model(), run)
    with pytest.raises(minilora.InputError, match="'Gated'"):
        tiny.ours(adapter=run, layer=UnstatedDoRA)
    changed = type("Gated", (minilora.LoRALinear,), {})
    with pytest.raises(
        minilora.InputError, match="gate.bias is .*, and for Gated it must be absent"
    ):
        tiny.ours(adapter=run, layer=changed)


def test_a_buffer_that_changes_is_in_the_checkpoint(train, at_step, unseen):
    flags = USUAL | {"eval_data": unseen, "eval_every": 1, "plugins": {"layer": Gated}}
    at_step(3, tiny.stop)
    run = train(status=1, **flags)
    tiny.assert_same_run(train(**flags), train(output=run, resume=True, **flags))


def test_a_subclass_does_not_inherit_its_parents_place_in_peft(train):
    class Halved(dora.DoRALinear):
        def gain(self):
            return super().gain() / 2

    config = json.loads((train(plugins={"layer": Halved}) / "adapter_config.json").read_text())
    assert config["peft_type"] != "LORA" and "use_dora" not in config


def test_a_layer_whose_dense_is_not_its_forward_is_not_merged(train, cli, tmp_path):
    class Bent(minilora.LoRALinear):
        def forward(self, x):
            return super().forward(x).tanh()

    plugins = {"layer": Bent}
    said = cli("merge", adapter=train(plugins=plugins), output="m", plugins=plugins, status=2).err
    assert "Bent.dense() does not give" in said and not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "layer", tiny.first_quick([UnstatedDoRA, dora.DoRALinear, pissa.PiSSALinear, RandomStart], 2)
)
def test_training_goes_on_from_a_custom_adapter(train, unseen, layer):
    flags = {
        "eval_data": unseen,
        "eval_fraction": None,
        "quant": "nf4",
        "plugins": {"layer": layer},
    }
    first = train(**flags)
    second = train(adapter=first, rank=4, **flags)
    ended = tiny.losses(first, "eval_loss")[-1]
    assert tiny.losses(second, "eval_loss")[0] == pytest.approx(ended, rel=1e-6)
    shapes = [{k: v.shape for k, v in load_file(run / WEIGHTS).items()} for run in (first, second)]
    assert shapes[0] == shapes[1]


def test_a_custom_layer_and_a_plain_adapter(train, cli, data):
    plain = train()
    train(adapter=plain, plugins={"layer": UnstatedDoRA})
    assert "the rest starts afresh" in train.last.err
    train(adapter=plain, plugins={"layer": RandomStart}, status=2)
    assert "cannot take it over" in train.last.err
    result = cli("evaluate", adapter=plain, data=data, plugins={"layer": UnstatedDoRA})
    assert result.out == cli("evaluate", adapter=plain, data=data).out and "not used" in result.err


def test_neither_run_toml_nor_a_resume_may_change_the_plugins(train, cli, at_step):
    plugins = {"optimizer": lora_plus.lora_plus}
    run = train(plugins=plugins, eval_fraction=0.2)
    assert "'lora_plus'" in cli("train", run / "run.toml", output="new", status=2).err
    cli("train", run / "run.toml", output="new", plugins=plugins)
    tiny.assert_same_run(run, run.parent / "new")
    assert cli("generate", run / "run.toml", adapter=run, max_new_tokens=1, max_rows=1).out
    assert "| optimizer | lora_plus |" in (run / "best/README.md").read_text()

    at_step(1, tiny.crash)  # This leaves no checkpoint, so only run.toml knows of the plug-in.
    early = train(plugins=plugins, status=1)
    assert "'lora_plus'" in cli("train", output=early, resume=True, status=2).err
    said = cli("train", output=train(), resume=True, plugins=plugins, status=2).err
    assert "--plugins None -> {'optimizer': 'lora_plus'}" in said


def test_the_printed_commands_go_through_the_script(train, cli, at_step, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["my script.py"])
    plugins = {"layer": UnstatedDoRA}
    at_step(2, tiny.stop)
    train(plugins=plugins, status=1)
    _, script, *resume = shlex.split(train.last.err.splitlines()[-1])
    _, _, *try_it = shlex.split(cli(*resume, plugins=plugins).out.splitlines()[-1])
    assert script == "my script.py" and cli(*try_it, max_new_tokens=2, plugins=plugins).out
    assert "A command comes first" in cli("--model", "x", plugins=plugins, status=2).err


def test_the_schedule_scales_each_groups_own_rate(train):
    rates = []

    def make(named_parameters, lr):
        first, second, *_ = named_parameters.values()
        optimizer = torch.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.5}], lr)
        groups = optimizer.param_groups
        optimizer.register_step_pre_hook(lambda *_: rates.append([group["lr"] for group in groups]))
        return optimizer

    run = train(plugins={"optimizer": make}, schedule="linear", warmup=2, steps=4, weight_decay=0.1)
    assert rates == [[0.005, 0.25], [0.01, 0.5], [0.01, 0.5], [0.005, 0.25]]
    assert tiny.losses(run, "lr") == [0.005, 0.01, 0.01, 0.005]


class Faulty(minilora.Objective):
    def __init__(self, result):
        self.result = result

    def loss(self, model, batch):
        return self.result(minilora.token_losses(model, batch))


class NoReturn(minilora.LoRALinear):
    def prepare_weight(self, weight):
        weight.zero_()


@pytest.mark.parametrize(
    ("plugins", "flags", "named"),
    [
        ({"objective": Faulty(lambda losses: losses)}, {}, "Add .sum()"),
        ({"objective": Faulty(lambda losses: (losses.sum(), {"lr": 1}))}, {}, "logs 'lr'"),
        ({"objective": dpo.DPO()}, {}, "row 1: the objective needs the column 'chosen'"),
        ({"optimizer": lambda named, lr: None}, {}, "must return a torch.optim"),
        ({"optimizer": lambda named, lr: torch.optim.SGD([torch.ones(1)])}, {}, "was given"),
        ({"optimizer": lora_plus.lora_plus}, {"optimizer": "lion"}, "Drop one"),
        ({"layer": NoReturn}, {}, "must return the weight"),
        (
            {"layer": Pruned},
            {"targets": "none", "unfreeze": "all"},
            "no place for the custom layer",
        ),
        (
            {"layer": type("L", (Pruned,), {"peft_settings": {"use_rslora": True}})},
            {},
            "use_rslora",
        ),
    ],
)
def test_a_plugins_mistakes_are_named(train, plugins, flags, named):
    train(plugins=plugins, status=2, **flags)
    assert named in train.last.err


def test_a_group_is_kept_or_skipped_whole_and_every_row_is_counted(cli, model, tmp_path):
    class Picky(dpo.DPO):
        def rows(self, row):
            return [] if row["chosen"] == row["rejected"] else super().rows(row)

    pairs = tiny.some_pairs(6)
    pairs[0]["rejected"] = pairs[0]["chosen"]
    pairs[2]["rejected"] = ""
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    flags = {"data": data, "max_rows": 5, "json": True, "eval_fraction": 0.34}
    result = cli("preview", model=model(), plugins={"objective": Picky()}, **flags)
    assert "5 read: 6 examples" in result.err and "2 skipped" in result.err
    assert "gives no rows for it (row 1)" in result.err and "no answer (row 3)" in result.err
    assert "held out      2 examples" in result.err
    decode = minilora.load(model(), device="cpu").tokenizer.decode
    assert ["no " in decode(line["ids"]) for line in result.json] == [False, True] * 3


def test_what_an_objective_loads_counts_in_the_plan(train):
    class Heavy(minilora.Objective):
        def start(self, loaded):
            self.teacher = torch.ones(2**26)  # a quarter of a GiB

    train(plugins={"objective": Heavy()})
    assert "planned again" in train.last.err and "objective 0.2" in train.last.err


class BiasedHead(Llama):
    def __init__(self, config):
        super().__init__(config)
        self.lm_head = Linear(config["hidden_size"], config["vocab_size"], bias=True)


@pytest.mark.parametrize("new_tokens", [None, [f"<new{n}>" for n in range(20)]], ids=["old", "new"])
def test_a_family_whose_head_has_a_bias(train, copy, preview, data, new_tokens):
    base = copy()
    reference = tiny.theirs(base)
    weights = {
        name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()
    }
    weights["lm_head.bias"] = torch.randn(tiny.VOCAB, generator=torch.Generator().manual_seed(0))
    examples = preview(data)[:4]
    save_file(weights, base / "model.safetensors")
    run = train(model=base, plugins={"family": BiasedHead}, no_shuffle=True, add_tokens=new_tokens)
    loaded = minilora.load(adapter=run, family=BiasedHead, dtype="fp32", device="cpu")
    loaded.save("merged", merged=True)
    tiny.assert_same_logits(tiny.ours("merged", family=BiasedHead), loaded.model)
    if not new_tokens:
        reference.lm_head.bias = nn.Parameter(weights["lm_head.bias"])
        assert tiny.losses(run)[0] == pytest.approx(tiny.their_loss(reference, examples).item())
