"""GRPO against a plain transformers and PEFT loop, and each fault that other trainers have had."""

import json
import math
import random
import re
import statistics
import zlib
from types import SimpleNamespace

import numpy
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import minilora
from minilora.models.decoder import Decoder
from minilora.run.loaded import Loaded

SIZES = {"objective": "grpo", "samples": 4, "max_new_tokens": 10, "batch_size": 3}
PROMPTS = [{"prompt": row["prompt"], "n": n} for n, row in enumerate(tiny.some_rows(30))]


def arbitrary(response, row, ended):
    """Every third row ties."""
    return 0.1 if row["n"] % 3 == 1 else zlib.crc32(response.encode()) % 997 / 500 + ended


def letters(response, row, ended):
    return len(re.findall("[a-m]", response))


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    return tiny.write_terse_model(tmp_path_factory.mktemp("terse"))


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS)


@pytest.fixture
def grpo(train, terse, prompts):
    """A short run. `grpo.last` has what it printed."""

    def run(function=arbitrary, plugins=None, **flags):
        plugins = {"reward": function} | (plugins or {})
        folder = train(plugins=plugins, **{"model": terse, "data": prompts} | SIZES | flags)
        run.last = train.last
        return folder

    return run


@pytest.fixture
def drawn(monkeypatch):
    """For each step, its samples and their rows."""
    steps = []
    real = Loaded.sample

    def sample(self, prompts, **options):
        steps.append((real(self, prompts, **options), [prompt.row for prompt in prompts]))
        return steps[-1][0]

    monkeypatch.setattr(Loaded, "sample", sample)
    return steps


@pytest.fixture
def passes(monkeypatch):
    """The rows of each forward pass, and whether it had a gradient and dropout."""
    seen = []
    real = Decoder.forward

    def forward(self, ids, rows):
        paths = [ids[path].tolist() for path in getattr(rows, "paths", [])]
        trains = torch.is_grad_enabled()
        seen.append(SimpleNamespace(slots=len(ids), rows=paths, trains=trains))
        return real(self, ids, rows)

    monkeypatch.setattr(Decoder, "forward", forward)
    return seen


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def plain_loss(model, samples, rows, reward, size=4, temperature=1):
    """One sample at a time, tied or not, with whole logits."""
    rewards = [reward(one.text, row, one.ended) for one, row in zip(samples, rows, strict=True)]
    total = 0
    for number, (_, _, (ids, trained)) in enumerate(samples):
        group = rewards[number - number % size :][:size]
        advantage = (rewards[number] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1] / temperature
        log_p = logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
        total = total - advantage * log_p[torch.tensor(trained[1:])].sum()
    return total / sum(sum(one.example.trained) for one in samples)


def trained_by_name(model):
    pairs = model.named_parameters()
    return {name.replace(".default", ""): param for name, param in pairs if param.requires_grad}


def sgd(params, lr):
    return torch.optim.SGD(params.values(), lr)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"micro_tokens": 1},
        {"micro_tokens": 70, "temperature": 0.6},
        {"micro_tokens": 50, "temperature": 1.7, "checkpointing": "on", "attention": "math"},
    ],
)
def test_the_gradient_is_a_plain_loops_whatever_the_split(grpo, terse, drawn, tmp_path, flags):
    # The adapter brings dropout, which the sampler does not have, and so the loss must not.
    oracle = tiny.peft_adapter(tmp_path / "start", terse, lora_dropout=0.5)
    one_step = {"steps": 1, "lr": 1, "clip": 0, "warmup": 0, "no_shuffle": True}
    run = grpo(adapter=tmp_path / "start", plugins={"optimizer": sgd}, **one_step | flags)
    ((samples, rows),) = drawn
    assert {one.ended for one in samples} == {True, False}
    assert [row["n"] for row in rows] == [0] * 4 + [1] * 4 + [2] * 4

    loss = plain_loss(oracle, samples, rows, arbitrary, temperature=flags.get("temperature", 1))
    loss.backward()
    after = weights(run)
    for name, param in trained_by_name(oracle).items():
        assert param.grad.norm() > 1e-3
        torch.testing.assert_close(param.data - after[name], param.grad, atol=2e-6, rtol=1e-4)

    (record,) = tiny.metrics(run)
    rewards = [arbitrary(one.text, row, one.ended) for one, row in zip(samples, rows, strict=True)]
    assert record["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert record["reward"] == pytest.approx(numpy.mean(rewards))
    assert record["answer_tokens"] == numpy.mean([sum(one.example.trained) for one in samples])
    assert record["tied_groups"] == 1 / 3


def test_a_run_is_a_plain_loops_through_steps_that_are_all_tied(grpo, terse, drawn, tmp_path):
    oracle = tiny.peft_adapter(tmp_path / "start", terse)
    loop = {"steps": 6, "batch_size": 1, "schedule": "constant", "warmup": 0, "no_shuffle": True}
    run = grpo(adapter=tmp_path / "start", lr=0.003, **loop)
    assert tiny.losses(run, "tied_groups")[1::3] == [1, 1]

    params = trained_by_name(oracle)
    optimizer = torch.optim.AdamW(params.values(), 0.003, weight_decay=0)
    for (samples, rows), record in zip(drawn, tiny.metrics(run), strict=True):
        optimizer.zero_grad()
        plain_loss(oracle, samples, rows, arbitrary).backward()
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 1)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        optimizer.step()
    torch.testing.assert_close(weights(run), params, atol=2e-4, rtol=0)


def test_the_very_ids_are_trained_and_a_tied_group_has_no_pass(grpo, terse, drawn, passes):
    grpo(steps=1, no_shuffle=True, samples=8)
    ((samples, rows),) = drawn
    untied = [one for one, row in zip(samples, rows, strict=True) if row["n"] != 1]
    trained = [row for one in passes if one.trains for row in one.rows]
    assert sorted(trained) == sorted(one.example.ids[:-1] for one in untied)

    tokenizer = transformers.AutoTokenizer.from_pretrained(terse)
    changed = 0
    for (text, ended, (ids, mask)), row in zip(samples, rows, strict=True):
        prompt = tokenizer(row["prompt"]).input_ids
        answer = ids[len(prompt) :]
        assert ids == prompt + answer and mask == [False] * len(prompt) + [True] * len(answer)
        assert ended == (answer[-1] == tiny.EOS) and (ended or len(answer) == 10)
        assert text == tokenizer.decode(answer[:-1] if ended else answer)
        changed += tokenizer(row["prompt"] + text).input_ids != (ids[:-1] if ended else ids)
    assert changed > 8  # So a trainer that went through the text would fail here.


def test_a_prompt_is_read_once_and_an_answer_leaves_the_batch_at_its_end(terse, passes):
    loaded = minilora.load(terse, device="cpu", dtype="fp32")
    torch.manual_seed(0)
    samples = loaded.sample(["apple"] * 8 + ["pear"] * 8, max_new_tokens=12)
    first, *later = passes
    prompts = {tuple(ids[: trained.index(True)]) for _, _, (ids, trained) in samples}
    assert first.slots == len({ids[: n + 1] for ids in prompts for n in range(len(ids))})
    lengths = [sum(one.example.trained) for one in samples]
    assert len(set(lengths)) > 2
    assert [one.slots for one in later] == [
        sum(length > n for length in lengths) for n in range(1, max(lengths))
    ]


def test_nothing_is_sorted_unless_top_p_asks_for_it(terse, monkeypatch):
    loaded = minilora.load(terse, device="cpu")
    monkeypatch.setattr(torch.Tensor, "sort", lambda *_, **__: 1 / 0)
    assert len(loaded.sample(["a", "b"], max_new_tokens=2)) == 2
    with pytest.raises(ZeroDivisionError):
        loaded.sample(["a"], max_new_tokens=2, top_p=0.9)


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_samples_have_the_whole_distribution_that_the_loss_has(grpo, model, drawn, temperature):
    flags = {"samples": 1000, "max_new_tokens": 1, "batch_size": 1, "steps": 3, "max_rows": 1}
    grpo(lambda *_: 0, model=model(), temperature=temperature, **flags)
    examples = [one.example for samples, _ in drawn for one in samples]
    logits = tiny.logits(tiny.theirs(model()), examples[0].ids[:-1])[-1]
    size = len(transformers.AutoTokenizer.from_pretrained(model()))
    wanted = (logits[:size] / (temperature or 1)).softmax(-1)
    found = torch.tensor([ids[-1] for ids, _ in examples]).bincount(minlength=size) / len(examples)
    order = wanted.argsort()  # Top-p or another temperature would shift this sum.
    assert (found - wanted)[order].cumsum(0).abs().max() < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_does_not_depend_on_how_many_are_made_at_once(terse, seed):
    loaded = minilora.load(terse, device="cpu", dtype="fp32")
    rng = random.Random(seed)
    prompts = rng.choices(["a", "a long one", [{"role": "user", "content": "hi"}]], k=9)

    def sample(seed, **options):
        torch.manual_seed(seed)
        return loaded.sample(prompts, max_new_tokens=9, **options)

    assert sample(seed) == sample(seed, batch_size=rng.randint(1, 5)) != sample(seed + 1)
    greedy = loaded.generate(prompts, max_new_tokens=9)
    assert [one.text for one in sample(seed, temperature=0)] == greedy
    assert loaded.sample([]) == []


def test_samples_follow_from_the_seed_and_the_step(grpo, drawn):
    for seed in (1, 1, 2):
        grpo(lambda *_: 0, seed=seed, steps=2, max_rows=1, batch_size=1)
    texts = [tuple(one.text for one in samples) for samples, _ in drawn]
    assert texts[:2] == texts[2:4] and len(set(texts)) == 4


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"quant": "nf4", "checkpointing": "on"},
        pytest.param({"dtype": "bf16"}, marks=pytest.mark.slow),
        pytest.param({"dtype": "fp16"}, marks=pytest.mark.slow),
        pytest.param({"quant": "w8a8"}, marks=pytest.mark.slow),
        pytest.param({"targets": "none", "unfreeze": "all"}, marks=pytest.mark.slow),
    ],
)
def test_the_reward_rises_and_so_does_the_held_out_one(grpo, model, flags):
    """The gradient of some trainers has been 0, while their logs moved."""
    sizes = {"steps": 14, "samples": 8, "max_new_tokens": 5, "eval_fraction": 0.2}
    run = grpo(letters, model=model("llama", "bytes"), lr=0.02, **sizes | flags)
    sampled = tiny.losses(run, "reward")
    before, after = tiny.losses(run, "eval_reward")
    assert sampled[-1] > sampled[0] + 1.5 and after > before + 1.5


@pytest.mark.parametrize("variant", tiny.first_quick(tiny.FAMILIES))
def test_each_family_gives_the_plain_loops_loss(grpo, drawn, tmp_path, variant):
    folder = tiny.write_terse_model(tmp_path / variant, variant)
    run = grpo(model=folder, steps=1)
    expected = plain_loss(tiny.theirs(folder), *drawn[0], arbitrary)
    assert tiny.losses(run) == pytest.approx([expected.item()], abs=1e-5)


def test_a_step_with_nothing_to_learn_passes_the_loss_scaler(grpo):
    run = grpo(lambda *_: 2, dtype="fp16", steps=2)
    assert tiny.losses(run, "grad_norm") == tiny.losses(run, "tokens") == [0, 0]


def test_an_answer_stops_at_the_models_last_position(grpo, drawn, tmp_path):
    short = tiny.write_model(tmp_path / "short", "opt", max_position_embeddings=56)
    grpo(model=short, max_new_tokens=2**31, steps=1)
    assert max(len(one.example.ids) for one in drawn[0][0]) == 56


# What a run shows.


def test_the_reward_length_and_ties_are_shown_and_not_the_loss(grpo, cli):
    run = grpo(eval_fraction=0.2, lr=None, steps=2)
    out, err = grpo.last.out, grpo.last.err
    first, last = tiny.metrics(run)
    line = f"reward {last['reward']:.4f}, answer_tokens {last['answer_tokens']:.1f}, tied_groups"
    assert f"step 2/2: {line} {last['tied_groups']:.1%}" in err
    assert f"{first['reward']:.4f} before, {last['reward']:.4f} after" in out
    for name in ("Sampled answer_tokens", "Sampled tied_groups", "Held-out reward"):
        assert name in out
    assert out.count("Answer before") == out.count("Answer after") == 3
    assert not re.search(r"\bloss\b", out + err)

    cli("compare", run, output="both.svg")
    for picture in (run / "loss.svg", run.parent / "both.svg"):
        text = picture.read_text()
        assert all(f"{name}<" in text for name in ("reward", "answer_tokens", "tied_groups"))
        assert "loss<" not in text


def test_the_defaults_are_stored_and_the_rate_has_its_reason(grpo, train, terse):
    def rate(run):
        return float(re.search(r"(?m)^lr = (.*)", (run / "run.toml").read_text())[1])

    usual = rate(train(model=terse, lr=None, steps=1))
    run = grpo(lr=None, samples=None, max_new_tokens=None, steps=1, batch_size=1)
    assert rate(run) == usual / 4 and "a quarter of that for GRPO" in grpo.last.err
    lines = (run / "run.toml").read_text().splitlines()
    assert {"samples = 8", "temperature = 1", "max_new_tokens = 256"} <= set(lines)


def test_the_plan_has_room_for_long_answers_and_their_cache(grpo):
    def plan(**flags):
        grpo(dry_run=True, json=True, device="t4", **flags)
        return grpo.last.json[0]

    short, long = (plan(max_new_tokens=n, samples=8, batch_size=16) for n in (8, 1000))
    assert long["activations_gib"] > 5 * short["activations_gib"]
    # With passes of one answer, the cache of 256 is what counts: fp32 keys and values, two layers.
    wide = plan(max_new_tokens=1000, samples=16, batch_size=16, micro_tokens=1)
    assert wide["activations_gib"] + wide["generation_gib"] > 256 * 1000 * 4 * 2 * 16 * 2 / 2**30


def test_a_run_that_cannot_fit_is_refused_before_any_sample(grpo, drawn):
    grpo(max_memory=0.1, status=2)
    assert "--max-new-tokens" in grpo.last.err and not drawn


# Rows.


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?"},
        {"Question ": "Sky?", "answer": ["blue", "grey"], "passage": "Some words to be checked."},
        {"instruction": "Sky?", "weight": 0.5, "label": False, "reasoning": "Up.", "output": ""},
        {"prompt": [user("Sky?")], "chosen": "a", "rejected": "b"},
        {"messages": [user("Sky?")], "choices": ["a", "b"]},
        {"messages": [user("Sky?"), {"role": "assistant", "content": "Blue."}]},
        {"conversations": [{"from": "human", "value": "Sky?"}]},
        {"text": "Sky?", "label": "blue"},
    ],
)
def test_any_shape_gives_its_prompt_and_the_reward_gets_all_cells(grpo, drawn, tmp_path, row):
    seen = []

    def reward(response, row, ended):
        seen.append(json.dumps(row))
        for cell in row.values():
            if isinstance(cell, list):
                cell.clear()
        row.clear()
        return len(response)

    folder = tiny.write_model(tmp_path / "chat")
    tiny.write_tokenizer(folder, chat_template=tiny.TEMPLATES["chatml"])
    grpo(reward, model=folder, data=tiny.write_rows(tmp_path / "one.jsonl", [row]), steps=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = tokenizer.apply_chat_template([user("Sky?")], add_generation_prompt=True).input_ids
    ids, trained = drawn[0][0][0].example
    assert ids[: trained.index(True)] == wanted
    assert seen == [json.dumps({name.strip().lower(): row[name] for name in row})] * 4


def test_rows_that_cannot_be_asked_are_skipped_and_counted(preview):
    rows = [{"prompt": "Sky?"}, {"prompt": " "}, {"prompt": "Sea?", "split": "test"}]
    rows.append({"prompt": "long " * 20})
    (example,) = preview(rows, objective="grpo", max_length=30)
    assert not any(example.trained)
    for reason in ("no prompt", "another split", "fills --max-length 30"):
        assert re.search(f"1 skipped: .*{reason}", preview.last.err)


def test_a_chat_with_no_turns_is_no_example_and_no_prompt(preview, grpo, tmp_path):
    whole = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [{"messages": whole}, {"messages": []}]
    assert len(preview(rows)) == 1
    grpo(data=tiny.write_rows(tmp_path / "chats.jsonl", rows), status=2)
    assert "row 2: there is no turn to answer" in grpo.last.err


def test_the_fence_around_a_table_is_no_prompt(cli, terse, tmp_path):
    table = "question,level\nWhy?,easy\nHow?,hard\n"
    found = []
    for text in (table, f"```csv\n{table}```\n"):
        (tmp_path / "table.csv").write_text(text)
        found.append(cli("preview", model=terse, data="table.csv", objective="grpo", json=True).out)
    assert found[0] == found[1] and len(found[0].splitlines()) == 2


def test_a_prompt_that_was_rendered_already_is_refused(grpo, tmp_path):
    rendered = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"
    grpo(data=tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": rendered}]), status=2)
    assert "has been through a chat template" in grpo.last.err


def test_a_shared_system_text_is_saved_with_the_adapter(grpo, tmp_path):
    rows = [row | {"system": "Be brief."} for row in PROMPTS]
    run = grpo(data=tiny.write_rows(tmp_path / "system.jsonl", rows), steps=1)
    assert json.loads((run / "minilora.json").read_text())["shared"]["system"] == "Be brief."


@pytest.mark.parametrize(
    ("name", "row", "flags", "rewards"),
    [
        ("exact", {"prompt": "a", "answer": "It is 12."}, {}, [1, 0, 0, 0, 1]),
        ("number", {"prompt": "a", "answer": 12}, {}, [1, 0, 1, 0, 1]),
        (
            "number",
            {"messages": [user("a"), {"role": "gpt", "content": "12"}]},
            {},
            [1, 0, 1, 0, 1],
        ),
        ("number", {"prompt": "a", "gold": 13}, {"response_template": "{gold}"}, [0, 0, 0, 1, 0]),
        ("exact", {"text": "Q: 9 A: 13"}, {"answer_after": "A:"}, [0, 0, 0, 1, 0]),
    ],
)
def test_a_built_in_reward_needs_the_right_answer_and_its_end(
    grpo, monkeypatch, tmp_path, name, row, flags, rewards
):
    answers = [("It is 12.", True), ("It is 12.", False), ("3 or 12.0", True), ("13", True)]
    answers.append(("<think>13</think> It is 12.", True))

    def sample(self, prompts):
        text, ended = answers.pop(0)
        ids = self.tokenizer.encode(text) + [tiny.EOS] * ended
        example = minilora.Example([tiny.BOS, *ids], [False] + [True] * len(ids))
        return [SimpleNamespace(text=text, ended=ended, example=example)] * len(prompts)

    monkeypatch.setattr(Loaded, "sample", sample)
    data = tiny.write_rows(tmp_path / "one.jsonl", [row])
    assert tiny.losses(grpo(None, reward=name, data=data, steps=5, **flags), "reward") == rewards


# Bad input.


@pytest.mark.parametrize(
    ("function", "flags", "words"),
    [
        (None, {}, "needs a reward"),
        (letters, {"reward": "exact"}, "Drop one"),
        (letters, {"objective": "sft"}, "are for --objective grpo"),
        (letters, {"temperature": 0}, "all the same"),
        (letters, {"samples": 1}, "from 2 to"),
        (None, {"reward": "bleu"}, "exact or number"),
        (None, {"reward": "exact"}, "no known shape"),
        (3, {}, r"takes \(response, row, ended\)"),
    ],
)
def test_settings_that_cannot_work_are_refused(grpo, function, flags, words):
    run = grpo(function, status=2, **flags)
    assert re.search(words, grpo.last.err) and not run.exists()


@pytest.mark.parametrize(
    "bad", [None, math.nan, -math.inf, "1", [1], 10**400, torch.ones(2), KeyError]
)
def test_a_bad_reward_names_the_row_and_the_answer_and_loses_no_step(grpo, prompts, bad):
    answers = []

    def reward(response, row, ended):
        if row["n"] == 7 and not answers:
            answers.append(response)
            return row["absent"] if bad is KeyError else bad
        return arbitrary(response, row, ended)

    flags = {"no_shuffle": True, "eval_fraction": 0.1, "split_seed": 1}
    run = grpo(reward, status=2, **flags)
    message = grpo.last.err.rpartition("minilora: ")[2]
    assert f"{prompts}, row 8" in message and repr(answers[0]) in message
    assert ("KeyError('absent')" if bad is KeyError else repr(bad)[:100]) in message
    assert "--resume" in message
    if bad is None:
        grpo(reward, output=run, resume=True, **flags)
        assert "Resuming after step 2" in grpo.last.err
        tiny.assert_same_run(run, grpo(reward, **flags))


def test_from_python_a_rewards_own_error_is_the_cause(terse, prompts):
    with pytest.raises(minilora.InputError, match="row 1") as caught:
        options = SIZES | {"eval_fraction": 0, "no_shuffle": True, "device": "cpu"}
        minilora.train(terse, data=prompts, reward=lambda *_: 1 / 0, **options)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("kind", [bool, numpy.bool_, numpy.float32, torch.tensor])
def test_a_reward_may_be_any_kind_of_number(grpo, kind):
    assert tiny.losses(grpo(lambda *_: kind(True), steps=1), "reward") == [1]


def test_a_run_that_is_tied_from_the_start_stops_after_ten_steps(grpo):
    run = grpo(lambda response, row, ended: row["n"], steps=500, max_new_tokens=2, status=2)
    assert "Nothing is being learnt" in grpo.last.err
    assert tiny.losses(run, "tied_groups") == [1] * 10


@pytest.mark.parametrize("untied", [1, 10])
def test_a_run_that_is_tied_only_later_ends_well(grpo, untied):
    calls = iter(range(1000))

    def reward(*_):
        return next(calls) != 4 * untied - 1

    run = grpo(reward, steps=22, batch_size=1, max_new_tokens=1)
    assert tiny.losses(run, "tied_groups").count(1) == 21


# With everything else.


@pytest.mark.parametrize("end", [tiny.stop, tiny.crash])
def test_a_resumed_run_is_the_unbroken_one(grpo, at_step, monkeypatch, end):
    flags = {"steps": 6, "eval_fraction": 0.2, "eval_every": 2, "save_every": 3, "dropout": 0.3}
    whole = grpo(**flags)
    summary = grpo.last.out
    at_step(5, end)
    run = grpo(status=1, **flags)
    monkeypatch.setattr("minilora.run.plan.MOST_ANSWERS", {"cpu": 5})  # as with less memory free
    grpo(output=run, resume=True, **flags)
    tiny.assert_same_run(whole, run)
    assert grpo.last.out == summary.replace(str(whole), str(run))


def test_a_resume_refuses_what_would_make_it_another_run(grpo, at_step, prompts):
    at_step(2, tiny.stop)
    run = grpo(status=1)
    for flag in ("samples", "temperature", "max_new_tokens"):
        grpo(output=run, resume=True, status=2, **{flag: 3})
        assert f"--{flag.replace('_', '-')}" in grpo.last.err.rpartition("changed")[2]
    grpo(letters, output=run, resume=True, status=2)
    assert "made with the reward 'arbitrary'" in grpo.last.err
    tiny.write_rows(prompts, [row | {"n": 0} for row in PROMPTS])
    grpo(output=run, resume=True, status=2)
    assert "reward's data changed" in grpo.last.err


def test_the_held_out_reward_picks_best_and_runs_out_the_patience(grpo, prompts, tmp_path):
    scores = iter([-3, -1, -2, -1, 5])

    def reward(response, row, ended):
        return next(scores) if row["n"] < 0 else arbitrary(response, row, ended)

    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": "New:", "n": -1}])
    flags = {"eval_data": held_out, "eval_fraction": None, "eval_every": 2, "patience": 4}
    run = grpo(reward, steps=20, schedule="constant", warmup=0, json=True, **flags)
    (result,) = grpo.last.json
    assert (result["steps"], result["eval_reward"], result["eval_loss"]) == (6, -1, None)
    at_best = grpo(steps=2, schedule="constant", warmup=0)
    torch.testing.assert_close(weights(run / "best"), weights(at_best), atol=0, rtol=0)


def test_evaluate_compare_and_merge(grpo, cli, refused, terse, prompts, tmp_path):
    run = grpo(letters, eval_fraction=0.2, lr=0.03)
    plugins = {"reward": letters}
    path = tmp_path / "answers.jsonl"
    (figures,) = cli("evaluate", adapter=run, predictions=path, json=True, plugins=plugins).json
    lines = list(map(json.loads, path.read_text().splitlines()))
    theirs = tiny.their_answers(terse, run, [line["prompt"] for line in lines], 10)
    assert [line["response"] for line in lines] == theirs
    assert [line["reward"] for line in lines] == [letters(text, {}, True) for text in theirs]
    assert figures["reward"] == tiny.losses(run, "eval_reward")[-1]
    assert figures["reward"] == pytest.approx(numpy.mean([line["reward"] for line in lines]))
    assert "need a reward" in refused("evaluate", adapter=run)

    on_all = cli("evaluate", adapter=run, data=prompts, plugins=plugins).out
    assert f"30 rows, of which {30 - len(lines)} are in the run's own training" in on_all
    cli("merge", adapter=run, output="merged")
    flags = {"objective": "grpo", "max_new_tokens": 10, "data": prompts, "plugins": plugins}
    assert cli("evaluate", model="merged", **flags).out.split()[:2] == on_all.split()[:2]

    same, other = (grpo(reward, eval_fraction=0.2, steps=1) for reward in (letters, arbitrary))
    compared = cli("compare", run, same, json=True)
    assert compared.json[0]["eval_reward"] == max(tiny.losses(run, "eval_reward"))
    assert "Warning" not in compared.err and "Warning" in cli("compare", run, other).err


def test_from_a_supervised_adapter_and_on_to_another(grpo, train, cli, model, labelled):
    rows = {"data": labelled.training, "eval_data": labelled.held_out, "eval_fraction": None}
    first = train(steps=40, metric="exact", **rows)
    cold = {"lr": 1e-4, "temperature": 0.1}  # A tiny model's right answers are never very likely.
    run = grpo(None, reward="exact", model=None, adapter=first, metric="number", **cold | rows)
    assert "Earlier exact" in grpo.last.out
    assert tiny.losses(run, "eval_reward")[0] == tiny.losses(first, "eval_exact")[-1] > 0
    assert tiny.losses(run, "reward")[0] > 0

    (figures,) = cli("evaluate", adapter=run, json=True).json
    assert [figures[name] for name in ("reward", "number")] == [
        tiny.losses(run, f"eval_{name}")[-1] for name in ("reward", "number")
    ]
    as_answers = cli("evaluate", adapter=run, data=labelled.held_out, objective="sft", json=True)
    assert as_answers.json[0]["loss"] > 0
    train(model=None, adapter=run, steps=1, lr=0, json=True, data=labelled.training)
    assert train.last.json[0]["earlier_reward"] == figures["reward"]


def test_the_rows_that_a_supervised_run_held_out_stay_held_out(grpo, train, data):
    def held_out(run):
        return torch.load(run / "checkpoint/state.pt")["held_out"]

    first = train(steps=1, eval_fraction=0.3, seed=5)
    second = grpo(letters, model=None, adapter=first, data=data, eval_fraction=None, steps=1)
    assert held_out(first) == held_out(second) and held_out(first)["count"] > 3


# The seam.


class BestOfThree(minilora.Objective):
    def start(self, loaded):
        self.loaded = loaded

    def rollout(self, prompts):
        groups = []
        for prompt in prompts:
            samples = self.loaded.sample([prompt] * 3)
            best = max(samples, key=lambda one: letters(one.text, prompt.row, one.ended))
            groups.append([best.example])
        return groups, {"kept": torch.tensor(len(groups))}


def test_an_objective_of_ones_own_trains_on_what_it_samples(grpo, terse, drawn):
    own = {"objective": None, "samples": None, "plugins": {"objective": BestOfThree()}}
    run = grpo(letters, steps=1, eval_fraction=0.2, **own)
    best = [max(samples, key=lambda one: letters(one.text, {}, True)) for samples, _ in drawn]
    expected = tiny.their_loss(tiny.theirs(terse), [one.example for one in best])
    (record,) = tiny.metrics(run)
    assert record["loss"] == pytest.approx(expected.item(), rel=1e-5) and record["kept"] == 3
    assert len(tiny.losses(run, "eval_reward")) == 2

    grpo(None, eval_fraction=0.2, status=2, **own)
    assert "--eval-fraction 0" in grpo.last.err


def test_a_rollout_may_encode_rows_but_not_take_a_runs_own_figure(grpo):
    class Answering(BestOfThree):
        def rollout(self, prompts):
            rows = [prompt.row | {"completion": " ok"} for prompt in prompts]
            return [[example] for example in self.loaded.encode(rows)], self.figures

    Answering.figures = {}
    own = {"objective": None, "plugins": {"objective": Answering()}, "steps": 1}
    assert tiny.losses(grpo(None, **own), "trained_tokens") == [3 * 4]
    Answering.figures = {"step": 1}
    grpo(None, status=2, **own)
    assert "logs 'step'" in grpo.last.err


def test_the_loop_never_names_grpo():
    for name in ("training/loop.py", "training/objective.py", "commands/train.py"):
        assert "grpo" not in (tiny.ROOT / "minilora" / name).read_text().lower()
