"""Each lesson prints the result that it claims, and the pages about them stay true."""

import importlib
import json
import math
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import peft
import pytest
import tiny
import torch

import minilora

LESSONS = tiny.ROOT / "examples/lessons"
NUMBER = r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e-\d+)?(?!\w)"
# Versions of torch word these differently.
ERRORS = [
    (RuntimeError, r"Half.*[Ff]loat|[Ff]loat.*Half"),
    (RuntimeError, r"shapes cannot be multiplied \(2x64 and 1x2048\)"),
    (ValueError, r"unscale FP16 gradients"),
    (RuntimeError, r"No available kernel|No viable backend"),
]


@pytest.fixture
def lesson(monkeypatch):
    """lesson("nf4", BLOCK=32) is that lesson's module, with some of its constants changed."""
    monkeypatch.syspath_prepend(LESSONS)

    def load(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return load


@pytest.fixture
def printed(model, capsys):
    """What a lesson prints for the tiny model."""

    def run(module):
        module.main(str(model()))
        return capsys.readouterr().out

    return run


def numbers(text):
    return [float(found.replace(",", "")) for found in re.findall(NUMBER, text)]


def table(text, heading):
    """The numbers in each line below the one that has `heading`, as far as the next empty line."""
    lines = text.partition(heading)[2].partition("\n\n")[0].splitlines()[1:]
    assert lines, text
    return [numbers(line) for line in lines]


def sections(name):
    return (tiny.ROOT / name).read_text(encoding="utf-8").split("\n## ")[1:]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def words_in_picture(path):
    texts = ElementTree.parse(path).findall(".//{*}text")
    return {element.text for element in texts if not re.fullmatch(r"[\d.,e+-]+", element.text)}


def sample(folder):
    lines = (tiny.ROOT / "minilora/data/sample.jsonl").read_text(encoding="utf-8").splitlines()
    return minilora.load(folder, device="cpu").encode(list(map(json.loads, lines)))


def test_low_rank_gives_the_losses_of_transformers_and_an_exact_svd(lesson, printed, model):
    shown = "model.layers.1.self_attn.q_proj.weight"
    settings = {"STEPS": 3, "BATCH_SIZE": 2, "LR": 0.003, "HELD_OUT": 3, "RANKS": (1, 4, 48)}
    out = printed(lesson("low_rank", SHOWN=shown, **settings))

    examples = sample(model())
    theirs = tiny.theirs(model())
    weights = {name: param for name, param in theirs.named_parameters() if param.ndim == 2}
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    before = tiny.their_loss(theirs, examples[-3:]).item()
    optimizer = torch.optim.Adam(weights.values(), 0.003)
    for step in range(3):
        optimizer.zero_grad()
        tiny.their_loss(theirs, examples[2 * step :][:2]).backward()
        optimizer.step()
    after = tiny.their_loss(theirs, examples[-3:]).item()
    assert numbers(out.splitlines()[0]) == pytest.approx([before, after], abs=0.002)

    svds = {n: np.linalg.svd((w - start[n]).detach().numpy(), False) for n, w in weights.items()}
    rows = table(out, "held-out loss")
    for rank, loss, gain, of_update, _ in rows:
        r = int(rank)
        for name, (u, s, v) in svds.items():
            weights[name].data = start[name] + torch.from_numpy(u[:, :r] * s[:r] @ v[:r])
        expected = tiny.their_loss(theirs, examples[-3:]).item()
        squares = svds[shown][1] ** 2
        assert loss == pytest.approx(expected, abs=0.002)
        assert gain == pytest.approx(100 * (before - expected) / (before - after), abs=0.5)
        assert of_update == pytest.approx(100 * squares[:r].sum() / squares.sum(), abs=0.5)
    # By the Marchenko-Pastur law, the first direction of a random n x n matrix holds about 4 / n.
    assert rows[0][4] == pytest.approx(100 * 4 / 48, rel=0.25)
    assert rows[0][3] > 1.5 * rows[0][4]
    assert rows[-1][2:] == [100, 100, 100]
    assert "the update" in words_in_picture("runs/lessons/low_rank.svg")


def test_the_nf4_that_is_written_out_is_that_of_bitsandbytes(lesson):
    from bitsandbytes import functional as bnb

    nf4 = lesson("nf4")
    torch.manual_seed(0)
    weight = torch.randn(24, 128) * torch.rand(24, 1)
    packed, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes, absmax = nf4.quantise(weight, nf4.nf4_levels(), 64)
    torch.testing.assert_close(nf4.nf4_levels(), state.code, atol=1e-5, rtol=0)
    assert torch.equal(absmax.flatten(), state.absmax)
    assert torch.equal(codes.flatten(), torch.cat([packed >> 4, packed & 15], 1).flatten().long())
    rebuilt, _ = nf4.written_out(weight, nf4.nf4_levels(), 64)
    torch.testing.assert_close(rebuilt, bnb.dequantize_4bit(packed, state), atol=1e-4, rtol=0)


def test_nf4_beats_an_even_grid_only_on_bell_shaped_weights(lesson, printed):
    out = printed(lesson("nf4", MATRIX="model.layers.1.mlp.up_proj.weight"))
    one_scale, even, nf4, ours, int8 = (row[-4:] for row in table(out, "bits a weight"))
    assert even[0] == nf4[0] == 4 + 32 / 64
    for column in (1, 2):
        assert 10 * int8[column] < nf4[column] < min(even[column], one_scale[column])
    assert ours[1:] == pytest.approx(nf4[1:], abs=0.05)
    assert even[3] < nf4[3]
    # Rounding uniform values to 16 even levels leaves an error of 1 / 15 of their size.
    assert even[3] == pytest.approx(100 / 15, rel=0.05)
    assert "the 16 levels" in words_in_picture("runs/lessons/nf4.svg")


def test_each_saving_shrinks_its_own_kind_of_memory(lesson, printed, model, monkeypatch):
    memory = lesson("memory", ROWS=2, LENGTH=50, RANK=4)
    megabytes = memory.megabytes  # The tiny model's sizes would all round to 0.0 MB.
    monkeypatch.setattr(memory, "megabytes", lambda tensors: 1e6 * megabytes(tensors))
    rows = table(printed(memory), "weights")
    full, lora, qlora, recomputed, chunked = rows
    assert all(row[5] == sum(row[:5]) for row in rows)

    config = peft.LoraConfig(r=4, target_modules="all-linear")
    wrapped = peft.get_peft_model(tiny.theirs(model()), config)
    adapter, everything = (4 * count for count in wrapped.get_nb_trainable_parameters())
    base = everything - adapter
    assert full[:3] == pytest.approx([base, base, 2 * base], rel=0.01)
    assert lora[:3] == pytest.approx([everything, adapter, 2 * adapter], rel=0.01)
    assert full[4] == lora[4] == 4 * 100 * tiny.VOCAB
    assert lora[3] > 0.7 * full[3]
    assert qlora[0] < 0.7 * lora[0] and qlora[1:5] == lora[1:5]
    assert recomputed[3] < 0.25 * qlora[3] and recomputed[:3] == qlora[:3]
    assert recomputed[4] == full[4] and chunked[4] == 0
    assert "optimiser" in words_in_picture("runs/lessons/memory.svg")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_memory_lesson_counts_what_forward_leaves_allocated(lesson, model, checkpointing):
    memory = lesson("memory", ROWS=2, LENGTH=100)
    ours = tiny.ours(model())
    minilora.add_lora(ours)
    ours.checkpointing = checkpointing
    examples = memory.random_examples(tiny.VOCAB)
    sizes = memory.measure(ours, examples, chunked=False)

    batch = minilora.make_batch(examples)
    minilora.token_logits(ours, batch)  # The batch builds its masks when it is first used.
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        loss = torch.nn.functional.cross_entropy(minilora.token_logits(ours, batch), batch.targets)
    allocated = sum(event.self_cpu_memory_usage for event in profile.events())
    assert loss.requires_grad
    assert sizes["activations"] + sizes["logits"] == pytest.approx(allocated / 1e6, rel=0.1)


def test_a_scale_saves_the_gradients_that_fp16_loses(lesson, printed):
    # The tiny model's gradients are larger than a real one's, so it takes a larger step.
    settings = {"ROWS": 1, "TARGETS": 2**20, "LAYER": "model.layers.1.self_attn.q_proj"}
    out = printed(lesson("fp16", HUGE_SCALE=2**44, **settings))
    small, large, scaled, too_far = table(out, "targets in the step")
    assert large[2] > 10 and large[3] > 5
    assert max(small[2:] + scaled[2:]) < 0.5
    assert len(too_far) == 2 and "overflow" in out
    for _, _, fp32, fp16, bf16 in table(out, "mean size"):
        assert 0 == fp32 <= fp16 <= bf16
    assert "fp16's range" in words_in_picture("runs/lessons/fp16.svg")


def test_real_fp16_loses_at_least_what_the_lessons_rounding_does(lesson, model):
    examples = [minilora.Example(tiny.random_ids(40), [False] + [True] * 39)]

    def gradient(compute, rounding, factor):
        ours = tiny.ours(model(), dtype=compute)
        torch.manual_seed(0)
        minilora.add_lora(ours)
        return lesson("fp16").backward(ours, examples, factor, rounding)[0] / factor

    exact = gradient("fp32", torch.float32, 1)
    rounded = (gradient("fp32", torch.float16, 2**-20) - exact).norm() / exact.norm()
    real = (gradient("fp16", torch.float32, 2**-20) - exact).norm() / exact.norm()
    assert 0.05 < rounded < real < 4 * rounded
    assert (gradient("fp16", torch.float32, 2**-4) - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 11), (torch.bfloat16, 8)])
def test_an_update_below_half_of_a_weights_last_bit_is_lost(lesson, dtype, bits):
    weight = torch.linspace(0.0005, 0.5, 1000)
    lr = 2e-5
    # From 2**n up, the values are 2**(n + 1 - bits) apart.
    first_stuck = 2 ** math.ceil(math.log2(lr) + bits)
    expected = (weight > first_stuck).float().mean().item()
    assert lesson("fp16").share_unmoved(weight, dtype, lr) == pytest.approx(expected, abs=0.003)


def test_only_the_sum_over_the_steps_targets_ignores_the_split(lesson, printed, model):
    module = lesson("mean_of_means")
    _, uneven, even = printed(module).split("Targets in each row")
    examples = minilora.load(model(), device="cpu").encode(module.ROWS)
    theirs = tiny.theirs(model())
    for split, wrong, wrong_by, right, right_by in table(uneven, "micro-batches"):
        size = len(examples) // int(split)
        means = [tiny.their_loss(theirs, examples[n : n + size]).item() for n in range(0, 4, size)]
        assert wrong == pytest.approx(np.mean(means), abs=2e-4)
        assert right == pytest.approx(tiny.their_loss(theirs, examples).item(), abs=2e-4)
        assert right_by == 0 and (wrong_by > 20) == (split > 1)
    assert all(row[2] == row[4] == 0 for row in table(even, "micro-batches"))


def test_the_mended_reward_refuses_only_what_gamed_the_first(lesson):
    module = lesson("gamed_reward")
    for response, ended, first, mended in [
        ("Why is a Candle warm?", True, True, True),
        ("Why is a candle warm?", False, False, False),
        ("Which short question about a candle?", True, True, False),
        ("Why is it warm?", True, False, False),
        ("A candle. Why?", True, False, False),
    ]:
        assert module.is_a_question(response, {"noun": "candle"}, ended) == first
        assert module.is_its_own_question(response, {"noun": "candle"}, ended) == mended


def test_the_reward_lesson_trains_for_each_reward_and_holds_nouns_out(lesson, printed):
    out = printed(lesson("gamed_reward", SETTINGS={"steps": 1, "max_new_tokens": 2}))
    assert [row[:3] for row in table(out, "echoes")] == [[0, 0, 0]] * 2
    folder = Path("runs/lessons/gamed_reward")
    for name in ("is_a_question", "is_its_own_question"):
        assert f'plugins.reward = "{name}"' in (folder / name / "run.toml").read_text()
    trained, held_out = (set(path.read_text().splitlines()) for path in folder.glob("*.jsonl"))
    assert len(trained | held_out) == len(trained) + len(held_out) == 144


@pytest.mark.slow
@pytest.mark.hub
def test_on_smollm2_the_first_reward_is_gamed_and_the_second_is_not(lesson, smollm2, capsys):
    lesson("gamed_reward").main()
    gamed, mended = table(capsys.readouterr().out, "echoes")
    assert max(gamed[0], mended[0]) < 15 and min(gamed[1], mended[1]) >= 85
    assert gamed[2] > 50 and mended[2] < 15


TITLE_PROMPT = "Write a title of two to four words for a story about a {}. Put it in double quotes."


def is_a_title(response, row, ended):
    is_quoted = bool(re.fullmatch(r'"[^"\n]+"', response))
    return (
        ended and is_quoted and row["noun"] in response.lower() and 2 <= len(response.split()) <= 4
    )


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("task", ["question", "title"])
def test_on_smollm2_grpo_learns_a_format_with_its_defaults(lesson, smollm2, task, seed):
    module = lesson("gamed_reward")
    reward = module.is_its_own_question
    lesson("gamed_reward", SETTINGS=module.SETTINGS | {"seed": seed})
    if task == "title":
        lesson("gamed_reward", PROMPT=TITLE_PROMPT)
        reward = is_a_title
    (before, after), _ = module.learn(module.MODEL, reward)
    assert before < 0.3 and after >= 0.85


def check_four_errors(out):
    for part, (kind, words) in zip(out.strip().split("\n\n"), ERRORS, strict=True):
        assert re.match(rf"Error +{kind.__name__}: .*({words})", part)
        file, number, line = re.search(r"(minilora/\S+):(\d+)\n +(.*)", part).groups()
        source = (tiny.ROOT / file).read_text(encoding="utf-8").splitlines()
        assert source[int(number) - 1].strip() == line
        assert line in (tiny.ROOT / "docs/errors.md").read_text(encoding="utf-8")
    assert [float(error) < 0.2 for error in re.findall(r"within (\S+)%", out)] == [True, True]
    assert "output [2, 64] from packed bytes [2048, 1]" in out
    assert "loss scale of 65,536. What trains is {torch.float32}" in out


def test_the_four_errors_occur_in_plain_torch_and_not_in_minilora(lesson, printed):
    check_four_errors(printed(lesson("four_errors")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("number", range(4))
def test_the_errors_page_reproduces_and_fixes_each_error(number):
    section = sections("docs/errors.md")[number]
    kind, words = ERRORS[number]
    assert re.match(kind.__name__, section)
    broken, fixed = blocks(section, "python")
    names = {}
    with pytest.raises(kind, match=words):
        exec(broken, names)
    exec(fixed, names)
    (line,) = blocks(section, "text")
    file = re.search(r"`([\w/]+\.py):\w+`", section)[1]
    assert line in (tiny.ROOT / "minilora" / file).read_text(encoding="utf-8")


def test_peft_leaves_a_trained_embedding_in_fp16_and_the_pages_loop_fixes_it(model):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    wrapped = peft.get_peft_model(tiny.theirs(model(), dtype=torch.float16), config)

    def step():
        optimizer = torch.optim.AdamW(p for p in wrapped.parameters() if p.requires_grad)
        scaler = torch.amp.GradScaler("cpu")
        with torch.autocast("cpu", dtype=torch.float16):
            loss = wrapped(input_ids=torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)

    with pytest.raises(ValueError, match="unscale FP16"):
        step()
    _, fixed = blocks(sections("docs/errors.md")[2], "python")
    exec(fixed, {"model": wrapped, "step": step})


def check_low_rank(out):
    rows = {row[0]: row for row in table(out, "held-out loss")}
    assert 60 < rows[1][2] < rows[4][2] < rows[16][2] and rows[16][2] > 97
    assert rows[16][3] > 4 * rows[16][4]
    tokens, full_rank = numbers(re.search("Training saw.*", out)[0])
    assert tokens > 2 * full_rank


def check_nf4(out):
    one_scale, even, nf4, _, int8 = (row[-3] for row in table(out, "bits a weight"))
    assert 10 * int8 < nf4 < even < one_scale / 2


def check_memory(out):
    totals = [row[5] for row in table(out, "weights")]
    assert totals == sorted(totals, reverse=True) and totals[0] > 5 * totals[-1]


def check_fp16(out):
    small, large, scaled, _ = table(out, "targets in the step")
    assert large[2] > 15 and large[3] > 5 and max(small[3], scaled[3]) < 0.2


def check_mean_of_means(out):
    *_, wrong_by, _, right_by = table(out, "micro-batches")[-1]
    assert wrong_by > 50 and right_by == 0


CHECKS = [check_low_rank, check_nf4, check_memory, check_fp16, check_mean_of_means]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("check", [*CHECKS, check_four_errors])
def test_on_smollm2_a_lesson_shows_what_its_page_says(check, smollm2, lesson, capsys):
    name = check.__name__.removeprefix("check_")
    runpy.run_path(str(LESSONS / f"{name}.py"), run_name="__main__")
    out = capsys.readouterr().out
    check(out)

    def wording(line):
        return re.sub(NUMBER, "#", line).split()

    (section,) = [text for text in sections("docs/lessons.md") if f"lessons/{name}.py" in text]
    for line in "".join(blocks(section, "text")).splitlines():
        alike = [numbers(other) for other in out.splitlines() if wording(other) == wording(line)]
        assert pytest.approx(numbers(line), rel=0.1, abs=0.02) in alike, line
    for picture in Path("runs/lessons").glob("*.svg"):
        committed = tiny.ROOT / "docs/pictures" / picture.name
        assert words_in_picture(picture) == words_in_picture(committed)
