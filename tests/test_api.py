import json

import pytest
import tiny
import torch

import minilora
from minilora import RunFailed

FP32 = {"dtype": "fp32", "device": "cpu"}


def test_the_python_api_agrees_with_the_commands(train, cli, preview):
    run = train(prompt_template="Q: {prompt}\\n", system="Hi.")
    loaded, rows = minilora.load(adapter=run, dtype="bf16", device="cpu"), tiny.some_rows(3)
    assert loaded.encode(rows) == preview(rows, adapter=run)
    assert {p.dtype for p in loaded.model.parameters() if p.requires_grad} == {torch.float32}
    loaded.save("again")
    flags = {"prompt": "a", "max_new_tokens": 5, "dtype": "bf16", "json": True}
    (expected,) = cli("generate", adapter="again", **flags).json
    assert loaded.generate(["a"], max_new_tokens=5) == [expected["response"]]
    for mistake in (
        lambda: loaded.save("again"),
        lambda: loaded.generate("a"),
        lambda: minilora.load(run, lr=1),
    ):
        with pytest.raises(minilora.InputError):
            mistake()


def test_saving_over_an_adapter_leaves_nothing_of_it_and_a_failed_save_changes_nothing(
    model, train, tmp_path
):
    run, loaded = train(add_tokens="<new>"), minilora.load(model(), **FP32)
    before = sorted(run.rglob("*"))
    with pytest.raises(RunFailed, match="no adapter"):
        loaded.save(run, overwrite=True)
    with pytest.raises(RunFailed, match="no adapter"):
        loaded.save("new")
    assert sorted(run.rglob("*")) == before and not (tmp_path / "new").exists()
    minilora.add_lora(loaded.model)
    loaded.save(run, overwrite=True)
    assert not (run / "tokenizer.json").exists()
    assert minilora.load(adapter=run, **FP32).model.vocab == loaded.model.vocab


def test_mistakes_in_ones_own_loop_are_refused_and_leave_dropout_on(model):
    loaded = minilora.load(model(), **FP32)
    for settings in ({"rank": 0}, {"alpha": -1}, {"dropout": 1}):
        with pytest.raises(
            minilora.InputError, match=f"{min(settings)} is {min(settings.values())}"
        ):
            minilora.add_lora(loaded.model, **settings)
    for masks in ([], [[False, False]], [[True, True]], [[False, True, True]]):
        with pytest.raises(minilora.InputError, match="make_batch"):
            minilora.make_batch([minilora.Example([5, 6], mask) for mask in masks])
    loaded.model.train()
    with pytest.raises(minilora.InputError, match="Shorten"):
        loaded.generate(["zq " * loaded.model.sizes.positions])
    assert loaded.model.training


def test_train_is_the_command(train, model, data, at_step):
    flags = {"steps": 4, "batch_size": 4, "lr": 0.01, "rank": 4, "alpha": 12, "eval_fraction": 0.2}
    expected = train(optimizer="lion", **flags)
    flags |= {"data": data, "output": "mine", "optimizer": "lion", "resume": True, **FP32}
    at_step(2, tiny.stop)
    with pytest.raises(RunFailed, match="with resume=True"):
        minilora.train(model(), **flags)
    result = minilora.train(output="mine", resume=True)
    tiny.assert_same_run(expected, result.folder)
    lines = (result.folder / "metrics.jsonl").read_text().splitlines()
    assert result.history == [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"learning_rate": 1}, "does not take learning_rate"),
        ({"top_p": 0.5}, "does not take top_p"),
        ({"plugins": {}}, "does not take plugins"),
        ({"rank": 0}, "train: rank is 0"),
        ({"layer": torch.nn.Linear}, "subclass of minilora.LoRALinear"),
        ({"objective": minilora.Objective}, "Give an instance"),
        ({"optimizer": torch.optim.SGD}, "a function that takes"),
        ({"optimizer": "adam"}, "must be adamw or"),
        ({"family": "qwen2"}, "Give a class"),
    ],
)
def test_train_refuses_bad_arguments_and_writes_nothing(model, tmp_path, arguments, named):
    with pytest.raises(minilora.InputError, match=named):
        minilora.train(model(), **arguments)
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_and_the_logits_are_those_of_transformers(model):
    loaded = minilora.load(model(), **FP32)
    reference = tiny.transformers.AutoTokenizer.from_pretrained(model())
    ids = reference("yes: the oak é", add_special_tokens=False).input_ids
    assert loaded.tokenizer.encode("yes: the oak é") == ids
    assert loaded.tokenizer.decode(ids) == "yes: the oak é"
    assert loaded.tokenizer.vocab == reference.get_vocab() and loaded.tokenizer.size == len(
        reference
    )
    examples = loaded.encode(tiny.some_rows(3))
    expected = []
    for ids, trained in examples:
        expected.append(tiny.logits(tiny.theirs(model()), ids)[:-1][trained[1:]])
    found = minilora.token_logits(loaded.model, minilora.make_batch(examples))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


def test_generate_takes_messages_as_a_data_file_has_them(model, cli, tmp_path):
    roles = ["system", "user", "assistant", "user"]
    chat = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(roles)]
    data = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    (expected,) = cli("generate", model=model(), data=data, max_new_tokens=9, json=True).json
    loaded = minilora.load(model(), **FP32)
    assert loaded.generate(chat, max_new_tokens=9) == [expected["response"]]
    whole, last_turn, bare = loaded.generate([chat, chat[3:], "Turn 3."], max_new_tokens=30)
    assert whole != last_turn == bare
    for mistake in ([5], [[]], [{"prompt": "a"}], [["a"]], chat[0]):
        with pytest.raises(minilora.InputError):
            loaded.generate(mistake)
