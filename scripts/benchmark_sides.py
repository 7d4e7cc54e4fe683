"""The sides that benchmark.py starts, one to a process. Each imports only what it needs."""

import argparse
import io
import json
import re
import sys
import time
import tomllib
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch

Json = dict[str, Any]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LR = 2e-4
NEW_TOKENS = 48
LOOP = ["--no-shuffle", "--eval-fraction", "0", "--schedule", "constant", "--warmup", "0"]


def arbitrary_reward(response: str, *_: object) -> int:
    """It seldom ties, so that minilora can skip no pass, and it favours no length."""
    return zlib.crc32(response.encode()) % 1000


def command(*arguments: object) -> list[Json]:
    """Other checkouts are raced through this alone, since every release has it."""
    from minilora.cli import main

    plugins = {"reward": arbitrary_reward} if "grpo" in arguments else {}
    with redirect_stdout(io.StringIO()) as out:
        status = main([*map(str, arguments), "--json"], **plugins)
    if status:
        sys.exit(status)
    return [json.loads(line) for line in out.getvalue().splitlines()]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter() - began, result


def peak_bytes(device: str) -> int:
    """It is 0 for the host memory of Windows."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    if device == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # There, getrusage would count the parent's peak too.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


def prepare(job: Json, folder: Path) -> Json:
    """The batches, a starting adapter, the work that minilora really does, and the matmul rate."""
    from minilora.core.batch import Example
    from minilora.fast.layers import matmul

    flags = [*job["flags"], *LOOP]
    (plan,) = command("train", *flags, "--dry-run")
    command("train", *flags, "--steps", 1, "--lr", LR, "--output", folder / "start")
    # An older checkout would refuse today's record, but every one reads a plain PEFT adapter.
    (folder / "start/minilora.json").unlink()
    base = json.loads((folder / "start/adapter_config.json").read_text())["base_model_name_or_path"]
    size = int(flags[flags.index("--batch-size") + 1])
    if job["objective"] == "dpo":
        size *= 2  # --batch-size counts pairs.
    rows = command("preview", *flags)
    if len(rows) < size * job["count"]:
        sys.exit(f"The data has {len(rows)} examples. Lower --steps or --batch-size.")
    batches = [[Example(**row) for row in rows[n * size :][:size]] for n in range(job["count"])]
    settings = tomllib.loads((folder / "start/run.toml").read_text("utf-8"))
    facts = {key: settings.get(key) for key in ("samples", "temperature", "max_new_tokens")}
    flops = not facts["samples"] and count_flops(base, batches[1:], plan, job["objective"] == "dpo")
    side = 8192 if plan["device"].startswith("cuda") else 2048
    x = torch.randn(side, side, dtype=DTYPES[plan["dtype"]], device=plan["device"])
    rate = 2 * side**3 / min(timed(lambda: matmul(x, x))[0] for _ in range(40))
    facts |= {key: plan[key] for key in ("device", "dtype", "quant")}
    facts["device_name"] = torch.cuda.get_device_name(x.device) if x.is_cuda else plan["device"]
    return facts | {"base": base, "batches": batches, "flops": flops, "matmul_rate": rate}


def count_flops(base: str, batches: list, plan: Json, in_pairs: bool) -> int:
    """A product takes 2 for each weight in forward, 2 for its input, and 2 more if it trains."""
    from minilora.core.adapt import linear_paths
    from minilora.core.batch import input_ids, share_prefixes
    from minilora.models.load import skeleton
    from minilora.system.hub import download_model
    from minilora.training.distributed import World

    model = skeleton(json.loads((download_model(base, None) / "config.json").read_bytes()))
    frozen = sum(model.get_parameter(f"{path}.weight").numel() for path in linear_paths(model))
    head = model.get_parameter("lm_head.weight").numel()
    attending = len(model.layers) - len(model.state_shapes)
    attention_width = model.sizes.heads * model.sizes.head_dim * attending
    states = sum(shape.numel() for shape in model.state_shapes.values())
    flops = 0
    for batch in batches:
        size = 2 if in_pairs else 1
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        for examples, _ in World().passes(groups, plan["micro_tokens"]):
            ids, paths = share_prefixes([input_ids(example) for example in examples])
            of_weights = len(ids) * frozen + sum(sum(e.trained) for e in examples) * head
            of_lora = len(ids) * plan["trainable"]
            depths = {slot: depth for path in paths for depth, slot in enumerate(path, 1)}
            keys_seen = sum(depths.values())  # A shared slot asks once.
            of_attention = 2 * keys_seen * attention_width
            of_attention += 3 * len(ids) * states  # A token reads each twice, and writes it once.
            flops += 4 * of_weights + 6 * (of_lora + of_attention)
            if in_pairs:  # The reference takes one more forward pass.
                flops += 2 * (of_weights + of_lora + of_attention)
    return flops


def minilora(job: Json, folder: Path) -> None:
    flags = [*job["flags"], *LOOP, "--steps", job["count"], "--lr", LR]
    command("train", *flags, "--adapter", folder / "start", "--output", folder / "run")


def preview(job: Json, folder: Path) -> None:
    from minilora.cli import main

    status = main(["preview", *job["flags"]])
    if status:
        sys.exit(status)


def peft_model(job: Json, folder: Path) -> Any:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    torch.backends.cuda.matmul.allow_tf32 = "--tf32" in job["flags"]
    options = {"dtype": DTYPES[job["dtype"]], "device_map": job["device"]}
    if job["quant"] not in ("none", "w8a8"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=job["quant"] == "int8",
            load_in_4bit=job["quant"] != "int8",
            bnb_4bit_quant_type=job["quant"],
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
        )
    base = AutoModelForCausalLM.from_pretrained(job["base"], **options)
    return PeftModel.from_pretrained(base, folder / "start", is_trainable=True).train()


def log_step(folder: Path, loss: float, seconds: float, **others: Any) -> None:
    (folder / "run").mkdir(exist_ok=True)
    with open(folder / "run/metrics.jsonl", "a") as file:
        file.write(json.dumps({"loss": loss, "seconds": seconds, **others}) + "\n")


def labels(ids: list[int], trained: list[bool]) -> list[int]:
    return [token if target else -100 for token, target in zip(ids, trained, strict=True)]


def pair_tokens(chosen: list, rejected: list) -> Json:
    ids, trained = chosen
    return {
        "prompt_ids": ids[: trained.index(True)],
        "chosen_ids": list(compress(*chosen)),
        "rejected_ids": list(compress(*rejected)),
    }


def trl(job: Json, folder: Path) -> None:
    """Its trainer for the objective as it comes, but for the dtype, the order and the schedule."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_log(self, *_: Any, logs: Json, **__: Any) -> None:
            if "loss" in logs:
                seconds = time.perf_counter() - self.began
                length = logs.get("completions/mean_length")
                log_step(folder, float(logs["loss"]), seconds, answer_tokens=length)

    class GivenTokens(DPOTrainer):
        """Its own tokens would also train a template's line break after the turn."""

        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    examples = [example for batch in job["batches"] for example in batch]

    def rewards(completions: list[str], **_: Any) -> list[int]:
        return list(map(arbitrary_reward, completions))

    tokenizer = AutoTokenizer.from_pretrained(job["base"])
    own: Json = {"max_length": None, "train_sampling_strategy": "sequential"}
    if job["objective"] == "grpo":
        config, trainer = GRPOConfig, partial(GRPOTrainer, reward_funcs=rewards)
        rows = [{"prompt": tokenizer.decode(ids)} for ids, _ in examples]
        own = {"num_generations": job["samples"], "max_completion_length": job["max_new_tokens"]}
        own |= {"temperature": job["temperature"], "shuffle_dataset": False}
    elif job["objective"] == "dpo":
        config, trainer = DPOConfig, GivenTokens
        rows = list(map(pair_tokens, examples[::2], examples[1::2]))
    else:
        config, trainer = SFTConfig, SFTTrainer
        rows = [{"input_ids": example[0], "labels": labels(*example)} for example in examples]
    settings = config(
        str(folder / "trl"),
        per_device_train_batch_size=len(rows) // job["count"] * (job["samples"] or 1),
        max_steps=job["count"],
        learning_rate=LR,
        lr_scheduler_type="constant",
        bf16=job["dtype"] == "bf16",
        fp16=job["dtype"] == "fp16",
        use_cpu=job["device"] == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **own,
    )
    trainer(
        peft_model(job, folder),
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Clock()],
    ).train()


def padded(rows: list[list[int]], value: int, device: str, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side).to(device)


def peft_passes(model: Any, batch: list, rows: int, job: Json, scaler: Any = None) -> float:
    """Rows sorted by length. Padding is on the right, so no mask is needed."""
    batch, device = sorted(batch, key=lambda example: len(example[0])), job["device"]
    count, total = sum(sum(trained) for _, trained in batch), torch.zeros((), device=device)
    for start in range(0, len(batch), rows):
        some = batch[start : start + rows]
        ids = padded([example[0] for example in some], 0, device)
        wanted = padded([labels(*example) for example in some], -100, device)
        with torch.autocast(ids.device.type, DTYPES[job["dtype"]], job["dtype"] != "fp32"):
            loss = model(ids, labels=wanted, num_items_in_batch=count, use_cache=False).loss
        (scaler.scale(loss) if scaler else loss).backward()
        total += loss.detach()
    return total.item()


def peft_search(job: Json, folder: Path) -> Json:
    model, batch = peft_model(job, folder), job["batches"][1]
    peft_passes(model, batch[:1], 1, job)
    sizes = [n for n in (1, 2, 4, 8, 16, 32, 64) if n <= len(batch)][-4:]

    def seconds(rows: int) -> float:
        try:
            if job["device"] != "cpu":  # A GPU loads its kernels for a shape at their first use.
                peft_passes(model, batch, rows, job)
            return timed(lambda: peft_passes(model, batch, rows, job))[0]
        except torch.OutOfMemoryError:
            return float("inf")

    return {"rows": min(sizes, key=seconds)}


def peft(job: Json, folder: Path) -> None:
    """A bare loop with no checkpointing and fused AdamW. glibc is told to keep freed memory."""
    model = peft_model(job, folder)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, LR, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(params[0].device.type, enabled=job["dtype"] == "fp16")
    for batch in job["batches"]:
        began = time.perf_counter()
        loss = peft_passes(model, batch, job["rows"], job, scaler)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log_step(folder, loss, time.perf_counter() - began)


def prompt_batches(job: Json) -> list[list[list[int]]]:
    return [[ids[: trained.index(True)] for ids, trained in batch] for batch in job["batches"]]


def minilora_generate(job: Json, folder: Path) -> Json:

    from minilora import load
    from minilora.models.generate import Sampling

    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("device", "dtype", "quant"):
        parser.add_argument(f"--{name}", default=job[name])
    options, _ = parser.parse_known_args(job["flags"])
    loaded = load(adapter=folder / "start", **vars(options))
    sampling = Sampling(NEW_TOKENS, batch_size=len(job["batches"][0]))
    prompts = [prompt for batch in prompt_batches(job) for prompt in batch]
    seconds, answers = timed(lambda: list(loaded.complete(prompts, sampling)))
    return {"seconds": seconds, "texts": [answer.text for answer in answers]}


def generate_command(job: Json, folder: Path) -> Json:
    flags = [*job["flags"], "--adapter", folder / "start", "--max-new-tokens", NEW_TOKENS]
    rows = sum(len(batch) for batch in job["batches"])
    seconds, lines = timed(lambda: command("generate", *flags, "--max-rows", rows))
    return {"seconds": seconds, "texts": [line["response"] for line in lines]}


def peft_generate(job: Json, folder: Path) -> Json:
    from transformers import AutoTokenizer

    model, tokenizer = peft_model(job, folder).eval(), AutoTokenizer.from_pretrained(job["base"])

    def answer(prompts: list[list[int]]) -> list[str]:
        ids = padded(prompts, -1, job["device"], "left")
        options = {"attention_mask": ids >= 0, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        made = model.generate(ids.clamp(min=0), pad_token_id=tokenizer.eos_token_id, **options)
        return tokenizer.batch_decode(made[:, ids.shape[1] :], skip_special_tokens=True)

    seconds, answers = timed(lambda: [answer(batch) for batch in prompt_batches(job)])
    return {"seconds": seconds, "texts": [text for batch in answers for text in batch]}


if __name__ == "__main__":
    place = Path(sys.argv[2])
    sys.path.insert(0, sys.argv[3])  # the checkout whose minilora this side imports
    task = json.loads((place / "job.json").read_text())
    result = globals()[sys.argv[1]](task, place) or {}
    result["gib"] = peak_bytes(task.get("device", "cpu")) / 2**30
    (place / "result.json").write_text(json.dumps(result))
