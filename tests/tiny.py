"""Tiny random models, tokenizers and data, with values that let a mistake show."""

import json
import os
import random
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import minilora
from minilora.core.attention import Rows
from minilora.core.batch import Example

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored/v1"
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"]
BOS, EOS, VOCAB = 1, 2, 288  # the embedding has spare rows, as OPT's has
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
LLAMA = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "intermediate_size": 80}
OPT = SIZES | {"model_type": "opt", "ffn_dim": 80, "word_embed_proj_dim": 48, "dropout": 0.0}
QWEN2 = LLAMA | {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}
QWEN3 = QWEN2 | {"model_type": "qwen3", "head_dim": 16, "rms_norm_eps": 1e-2}
FALCON = SIZES | {"model_type": "falcon"}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
QWEN3_5 = LLAMA | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 32}
QWEN3_5 |= {"layer_types": ["linear_attention", "full_attention"] * 2}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 12, "rms_norm_eps": 1e-3}
QWEN3_5 |= {"linear_num_value_heads": 6, "linear_value_head_dim": 8}
VARIANTS = {
    "llama": LLAMA,
    "llama-tied-bias": LLAMA
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-linear": LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}},
    "llama-3": LLAMA | {"rope_parameters": LLAMA3},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 8, "head_dim": 16},
    "mistral-no-window": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "opt": OPT,
    "opt-post-norm": OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "falcon": FALCON,
    "falcon-40b": FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-one-norm": FALCON
    | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    "falcon-rw": FALCON
    | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "qwen2": QWEN2 | {"tie_word_embeddings": True},
    "qwen2-window": QWEN2 | {"use_sliding_window": True},  # Only its last layer is local.
    "qwen3": QWEN3 | {"tie_word_embeddings": True},
    "qwen3-window": QWEN3
    | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
    | {"attention_bias": True},
    "qwen3-yarn": QWEN3 | {"rope_parameters": YARN | {"rope_theta": 900.0}},
    "qwen3.5": QWEN3_5 | {"attention_bias": True},
}
LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "intermediate_size": 11008}
LLAMA_7B |= {"vocab_size": 32000, "max_position_embeddings": 4096}
FAMILIES = ["opt", "llama", "mistral", "falcon", "qwen2-window", "qwen3", "qwen3.5"]


def first_quick(cases, count=1):
    """A sweep whose first cases are quick tests, and whose others are slow ones."""
    return [*cases[:count], *(pytest.param(case, marks=pytest.mark.slow) for case in cases[count:])]


def diagonal_quick(rows, columns):
    """Every pair. The quick ones have each row once, and each column at least once."""
    assert len(rows) >= len(columns)
    return [
        pytest.param(row, column, marks=[] if i % len(columns) == j else pytest.mark.slow)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]


def byte_alphabet():
    visible = [b for b in range(256) if chr(b).isprintable() and b != 32]
    hidden = [b for b in range(256) if b not in visible]
    return [chr(b) if b in visible else chr(256 + hidden.index(b)) for b in range(256)]


def tokenizer_spec(kind):
    """`bytes` is like GPT-2's and adds no BOS; `pieces` is like Llama 2's and adds one.

    Both have merges that fuse a prompt's last character with an answer's first.
    """
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": t, "special": True, **flags} for n, t in enumerate(SPECIALS)]
    space, newline = ("Ġ", "Ċ") if kind == "bytes" else ("▁", "\n")
    merges = [[space, "y"], [space + "y", "e"], ["e", "s"], [newline, newline], [":", ")"]]
    if kind == "bytes":
        base = byte_alphabet()
        split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        spec = {"pre_tokenizer": split, "decoder": split}
    else:
        base = [f"<0x{b:02X}>" for b in range(256)] + list("▁\nyes:)")
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        spec = {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": "first",
                "split": False,
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
            },
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [start, a],
                "pair": [start, a, b],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
            },
        }
        if kind == "legacy":  # the older files, which put a space after each special token
            steps = [{"type": "Prepend", "prepend": "▁"}, spaces]
            spec |= {
                "pre_tokenizer": None,
                "normalizer": {"type": "Sequence", "normalizers": steps},
            }
    vocab = {token: n for n, token in enumerate(SPECIALS + base + [a + b for a, b in merges])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": kind != "bytes"}
    return spec | {"version": "1.0", "added_tokens": added, "model": model}


def write_tokenizer(folder, kind="pieces", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    about = roles | {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_spec(kind)))
    (folder / "tokenizer_config.json").write_text(json.dumps(about))


def write_model(folder, variant="llama", tokenizer="pieces", **changes):
    about = {"vocab_size": VOCAB, "max_position_embeddings": 2048, "eos_token_id": EOS}
    about |= {"bos_token_id": BOS} | VARIANTS[variant] | changes
    config = transformers.AutoConfig.for_model(about.pop("model_type"), **about)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomised(model).save_pretrained(folder)
    write_tokenizer(folder, tokenizer)
    return folder


def randomised(model):
    random_state = torch.Generator().manual_seed(1)
    for name, param in model.named_parameters():
        noise = torch.randn(param.shape, generator=random_state)
        vector = 0.3 * noise + name.endswith("weight")  # gains near 1 and biases near 0, not at
        param.data = noise / param.shape[-1] ** 0.5 if param.ndim > 1 else vector
        if type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Qwen3_5RMSNorm":
            param.data -= 1  # It stores its gain less one.
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens, and some for two.
            param.data += torch.linspace(-6, 0, len(param))
    return model


def write_terse_model(folder, variant="llama"):
    """Its samples end by themselves, after uneven lengths. A random model's hardly ever do."""
    weights = load_file(write_model(folder, variant) / "model.safetensors")
    head = "lm_head.weight" if "lm_head.weight" in weights else None
    weights[head or next(name for name in weights if "embed" in name and "pos" not in name)][
        EOS
    ] *= 4
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def nudge_one_weight(folder, file="model.safetensors"):
    """The smallest change that there is: one bit, in the middle of one matrix."""
    tensors = load_file(folder / file)
    name = next(name for name in sorted(tensors) if "layers.1.mlp" in name)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    tensors[name].view(torch.int32).view(-1)[tensors[name].numel() // 2] ^= 1
    save_file(tensors, folder / file, metadata={"format": "pt"})


def edit_json(path, **changes):
    """A value of ... removes its key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def some_rows(count, seed=0):
    rng = random.Random(seed)
    words = ["red", "green", "tall", "yes", "oak", "seven"]
    return [
        {
            "prompt": f"Item {n} is {' '.join(rng.choices(words, k=rng.randint(1, 6)))}:",
            "completion": " ".join(["ok"] * rng.randint(1, 5)),
        }
        for n in range(count)
    ]


def some_pairs(count):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no " * (1 + n % 3)}
        for n, row in enumerate(some_rows(count))
    ]


def ours(model=None, **settings):
    return minilora.load(model, **{"dtype": "fp32", "device": "cpu"} | settings).model


def theirs(model, adapter=None, vocab=None, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    # Falcon's eager attention adds ALiBi twice, so the reference is its default, SDPA.
    loaded = load(model, **{"dtype": torch.float32} | options)
    if vocab:
        loaded.resize_token_embeddings(vocab)
    if adapter:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(missing adapter keys|[Uu]nexpected).*")
            loaded = peft.PeftModel.from_pretrained(loaded, adapter, is_trainable=True)
    return loaded.eval()


def peft_adapter(folder, model, vocab=None, **settings):
    """An adapter that PEFT wrote, with every trained value random. Returns PEFT's model."""
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    torch.manual_seed(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    wrapped = peft.get_peft_model(theirs(model, vocab=vocab), config)
    for param in wrapped.parameters():
        if param.requires_grad:
            param.data += 0.05 * torch.randn_like(param)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


def random_ids(length, seed=0, vocab=VOCAB):
    return random.Random(seed).choices(range(vocab), k=length)


def random_examples(rng, count):
    """Uneven rows, among them a repeat, a second answer to one prompt, and a prefix of another."""
    start = rng.choices(range(VOCAB), k=rng.randint(0, 12))
    rows = [start + rng.choices(range(VOCAB), k=rng.randint(4, 60)) for _ in range(count)]
    rows += [rows[0], rows[0][:-2] + [5, 6, 7], rows[0][:-1]]
    masks = [[False, *(rng.random() < 0.5 for _ in row[2:]), True] for row in rows]
    return list(map(Example, rows, masks))


@torch.no_grad()
def logits(model, ids):
    if not isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        rows = Rows([list(range(len(ids)))], model.device)
        return model.lm_head(model(torch.tensor(ids, device=model.device), rows)).float().cpu()
    return model(input_ids=torch.tensor([ids])).logits[0].float()


def assert_same_logits(a, b, length=40, tolerance=1e-4, ids=None):
    ids = ids or random_ids(length)
    torch.testing.assert_close(logits(a, ids), logits(b, ids), atol=tolerance, rtol=0)


def their_loss(model, examples):
    """The mean over all trained tokens, a row at a time, with full logits."""
    total = 0
    for ids, trained in examples:
        scores = model(input_ids=torch.tensor([ids])).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(scores, torch.tensor(ids[1:]), reduction="none")
        total = total + losses[torch.tensor(trained[1:])].sum()
    return total / sum(sum(trained) for _, trained in examples)


def their_answers(model, adapter, prompts, max_new_tokens):
    """Greedy answers to prompts with no chat template, one at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    wrapped = theirs(model, adapter)
    spare = list(range(len(tokenizer), VOCAB))
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "suppress_tokens": spare}
    answers = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = wrapped.generate(input_ids=ids, pad_token_id=EOS, **options)[0, ids.shape[1] :]
        answers.append(tokenizer.decode(made).removesuffix("</s>"))
    return answers


def metrics(folder, key="loss"):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]


def losses(folder, key="loss"):
    return [record[key] for record in metrics(folder, key)]


def arguments(words, flags):
    result = list(map(str, words))
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        result += [f"--{name.replace('_', '-')}", *map(str, values)] * (value is not None)
    return result


def stop():
    signal.raise_signal(signal.SIGTERM)


def crash():
    """Ends a run with nothing saved."""
    raise KeyboardInterrupt


def assert_same_run(a, b):
    for name in ("adapter_model.safetensors", "best/adapter_model.safetensors"):
        assert (a / name).read_bytes() == (b / name).read_bytes()
    first, second = ([r | {"seconds": 0} for r in metrics(run, "step")] for run in (a, b))
    assert first == second


def contents(folder):
    """The bytes of each file that a reader finds in `folder`, without minilora's hidden ones."""
    files = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*")}
    return {
        name: file.read_bytes()
        for name, file in files.items()
        if file.is_file() and ".minilora-" not in name and file.suffix != ".partial"
    }


def write_files(folder, *names):
    """Files of the user's own. Returns them as `contents` would."""
    written = {name: f"my own {name}, made with minilora in mind".encode() for name in names}
    for name, content in written.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return written


@contextmanager
def at_every_instant(look):
    """Calls `look` before each change to a folder's names, which is wherever a kill can fall."""
    looking = False

    def watched(real):
        def change(*arguments, **options):
            nonlocal looking
            if not looking:
                looking = True
                look()
                looking = False
            return real(*arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "link", "symlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def environment(**more):
    """For a child process that is to import this checkout."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path} | more


# Chat templates in the manner of real ones, written for these tests.
NEWLINE = "{{ '\\n' }}"
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    f"{NEWLINE}{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant{NEWLINE}"
    "{% endif %}",
    "llama-3": "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}<unk>\n\n"
    "{% generation %}{{ m.content | trim }}{% endgeneration %}<|eot_id|>{% endfor %}"
    "{{ '<|im_start|>assistant<unk>\\n\\n' if add_generation_prompt else '' }}",
    "llama-2": "{% set has = messages[0].role == 'system' %}{% for m in messages[has | int:] %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] {% if has and loop.first %}<<SYS>>\n"
    "{{ messages[0].content }}\n<</SYS>>\n\n{% endif %}{{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role != loop.cycle('user', "
    "'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}"
    "{% endfor %}",
    # The system text moves to the last user turn, and vanishes once that is answered.
    "unstable": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[INST]{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
    "no-end-token": "{% for m in messages %}{{ m.role }}: {{ m.content + '\\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt else '' }}",
}
