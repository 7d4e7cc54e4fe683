"""Against a small Hub on loopback, in child processes, since the client reads its settings once."""

import hashlib
import json
import multiprocessing
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import seeing
import tiny

from minilora.system.hub import locate

# Each child is forked from one that has imported torch, which saves it seconds.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["torch", "torch._dynamo"])
COMMIT, LATER = "a" * 40, "b" * 40
BRANCHES = {COMMIT: "main", LATER: "main", "c" * 40: "refs/convert/parquet", "d" * 40: "try/this"}
DRIVER = """
import contextlib, io, json
from minilora.cli import main
results = []
for arguments in commands:
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(err):
        results.append([main(arguments.split()), err.getvalue()])
with open("results.json", "w") as file:
    json.dump(results, file)
"""
SETTINGS = """
import os, sys
assert "huggingface_hub" not in sys.modules  # It has yet to read its settings.
os.environ.update(variables)
"""
STOP_AT_STEP_3 = """
import signal
from minilora.training import loop
real = loop.train_step
def stop_once(state, *rest):
    if state.step == 2:
        loop.train_step = real
        signal.raise_signal(signal.SIGTERM)
    return real(state, *rest)
loop.train_step = stop_once
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        path = unquote(path)
        if self.server.outage:
            return self.answer(*self.server.outage)
        asked = re.fullmatch(r"/api/(models|datasets)/(\w+/[\w.-]+)/(revision|tree)/(.*)", path)
        if asked:
            return self.describe(*asked.groups())
        if "/gated/" in path and self.headers["Authorization"] != "Bearer hf_made_up":
            return self.answer(401, error="GatedRepo")
        if COMMIT in path and self.server.head != COMMIT:  # the branch has moved on
            files = self.server.earlier_files
        path = path.replace("/gated/", "/tiny/")
        for commit, branch in BRANCHES.items():
            path = path.replace(commit, branch)
        if path not in files:
            return self.answer(404, error="EntryNotFound")
        self.server.fetched += [path.rpartition("/main/")[2]] * (self.command == "GET")
        self.answer(200, files[path])

    do_HEAD = do_GET

    def describe(self, kind, repo, what, revision):
        """A revision's commit, or the list of its files."""
        if repo == "me/blocked":
            return self.answer(403)
        if repo == "me/absent":
            return self.answer(404, error="RepoNotFound")
        branch = BRANCHES.get(revision, revision)
        place = "/datasets" * (kind == "datasets")
        start = f"{place}/{repo.replace('gated', 'tiny')}/resolve/{branch}/"
        names = [name.removeprefix(start) for name in self.server.files if name.startswith(start)]
        is_gone = revision == COMMIT != self.server.head and not self.server.earlier_files
        if not names or is_gone or branch not in BRANCHES.values():
            return self.answer(404, error="RevisionNotFound")
        commits = {name: commit for commit, name in BRANCHES.items()} | {"main": self.server.head}
        about = {"id": repo, "sha": commits[branch]}
        listing = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
        self.answer(200, json.dumps(listing if what == "tree" else about).encode())

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        commit = next((commit for commit in BRANCHES if commit in self.path), self.server.head)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": len(body), "X-Error-Code": error}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, data, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = {file.name: file.read_bytes() for file in model().iterdir()}
    files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "README.md"], b"decoy")
    server.files = {f"/me/tiny/resolve/main/{name}": body for name, body in files.items()}
    for name in ("README.md", "data/train.jsonl", "data/test.jsonl"):
        server.files[f"/datasets/me/set/resolve/main/{name}"] = data.read_bytes()
    server.fetched, server.head, server.outage = [], COMMIT, None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def run(*commands, before="", **variables):
        place = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": ""}
        place |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
        place |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        names = {"commands": commands, "variables": place | variables}
        child = CHILDREN.Process(target=exec, args=(SETTINGS + before + DRIVER, names), daemon=True)
        child.start()
        child.join(timeout=100)
        assert child.exitcode == 0
        return json.loads((tmp_path / "results.json").read_text())

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow  # With no network, the Hub's client waits between its retries.
def test_only_what_is_needed_is_fetched_and_the_cache_serves_offline(hub):
    data = " --model me/tiny --data hf://datasets/me/set"
    results = hub.run("preview" + data, "train --dry-run" + data)
    assert [status for status, _ in results] == [0, 0] and "data/train.jsonl (not" in results[0][1]
    small = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(hub.fetched) == sorted([*small, "data/train.jsonl"])
    whole = f"evaluate{data}/data/train.jsonl"
    assert hub.run(whole)[0][0] == 0 and hub.fetched[5:] == ["model.safetensors"]
    cached, absent = hub.run(whole, "train --model opt-125m", HF_HUB_OFFLINE="1")
    assert cached[0] == 0 and absent[0] == 2
    assert re.search("facebook/opt-125m at main: .*cached.*HF_HUB_OFFLINE", absent[1])
    hub.shutdown(), hub.server_close()
    assert hub.run(whole)[0][0] == 0  # and with no network at all


def test_each_refusal_names_the_repo_and_its_real_cause(hub):
    causes = {
        "me/gated": "me/gated at main: it is gated",
        "me/blocked": "me/blocked at main: 403 Forbidden",
        "me/absent": "me/absent at main: it does not exist",
        "me/tiny --revision v9": "me/tiny at v9: it has no such revision",
        "me/tiny --data hf://datasets/me/set/x.csv": "me/set has no x.csv",
    }
    results = hub.run(*(f"train --model {name}" for name in causes))
    for (status, err), cause in zip(results, causes.values(), strict=True):
        assert status == 2 and cause in err
    assert hub.run("preview --model me/gated", HF_TOKEN="hf_made_up")[0][0] == 0


def test_a_run_resumes_from_its_commit_when_the_branch_has_moved(hub, model, data, tmp_path):
    start = f"train --model me/tiny --data {data} --steps 6 --eval-fraction 0.2"
    results = hub.run(f"{start} --output cut", f"{start} --output whole", before=STOP_AT_STEP_3)
    assert [status for status, _ in results] == [1, 0]
    assert json.loads((tmp_path / "whole/minilora.json").read_text())["base_commit"] == COMMIT
    for name in ("local", "refused", "gone"):
        shutil.copytree("cut", name)

    other = tiny.write_model(tmp_path / "other")
    tiny.nudge_one_weight(other)
    hub.earlier_files, hub.head = dict(hub.files), LATER
    weights = (other / "model.safetensors").read_bytes()
    hub.files["/me/tiny/resolve/main/model.safetensors"] = weights
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    evaluate = f"evaluate --adapter whole --data {data}"
    resumed, local, refused, moved, pinned = hub.run(
        "train --output cut --resume",
        f"train --output local --resume --model {model()}",
        "train --output refused --resume --revision main",
        f"{evaluate} --revision main",
        evaluate,
    )
    assert resumed[0] == local[0] == 0
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "cut")
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "local")
    assert refused[0] == 2 and "its base model changed" in refused[1]
    assert moved[0] == 0 and "trained on other weights" in moved[1]
    assert pinned[0] == 0 and "Warning" not in pinned[1]

    assert json.loads((tmp_path / "whole/adapter_config.json").read_text())["revision"] == COMMIT
    # Version 2 stored the commit only in minilora.json.
    shutil.copytree("whole", "old")
    tiny.edit_json(tmp_path / "old/adapter_config.json", revision=None)
    tiny.edit_json(tmp_path / "old/minilora.json", format_version=2)
    settings = (tmp_path / "old/run.toml").read_text().replace(f'revision = "{COMMIT}"', "")
    (tmp_path / "old/run.toml").write_text(settings.replace("version = 3", "version = 2"))
    results = hub.run(
        "train whole/run.toml --output again",
        f"train whole/run.toml --output elsewhere --model {other} --steps 1",
        "train old/run.toml --output old-again --steps 1",
        "generate --adapter old --prompt a --max-new-tokens 1",
        "merge --adapter old --output merged",
    )
    assert all(status == 0 and "other weights" not in said for status, said in results)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "again")
    assert COMMIT in (tmp_path / "old-again/run.toml").read_text()

    hub.earlier_files = None
    shutil.rmtree(tmp_path / "cache")
    ((status, said),) = hub.run("train --output gone --resume")
    assert status == 2 and COMMIT in said and "--revision" in said


def card(**configs):
    """A data set's README, whose header gives each config's splits and their files."""
    lines = ["---", "configs:"]
    for name, splits in configs.items():
        lines += [f"- config_name: {name}", "  data_files:"]
        for split, path in splits.items():
            lines += [f"  - split: {split}", f"    path: {path}"]
    return "\n".join([*lines, "---", "# A data set"])


def publish(hub, repo, *names, readme=None, revision="main"):
    """Each file has one row, whose text is the file's name."""
    bodies = {name: json.dumps({"text": f"from {name}"}) for name in names}
    for name, body in (bodies | ({"README.md": readme} if readme else {})).items():
        hub.files[f"/datasets/me/{repo}/resolve/{revision}/{name}"] = body.encode()


def previews(hub, *sources, **variables):
    """The files whose rows each source gives, or the message with which it is refused."""
    start = "preview --model me/tiny --data hf://datasets/me/"
    return [
        said.rpartition("minilora: ")[2] if status else re.findall(r"from (\S+)</s>", said)
        for status, said in hub.run(*(start + source for source in sources), **variables)
    ]


def test_configs_and_splits_are_never_mixed(hub):
    publish(
        hub, "folders", *(f"{c}/{s}-0.jsonl" for c in ("easy", "hard") for s in ("train", "test"))
    )
    flat = card(a={"train": "a*.jsonl", "test": "x.jsonl"}, b={"train": "b.jsonl"})
    publish(hub, "flat", "a1.jsonl", "a2.jsonl", "b.jsonl", "x.jsonl", readme=flat)
    stages = card(default={"train_sft": "d/train_sft-*", "train_gen": "d/train_gen-*"})
    publish(hub, "stages", "d/train_sft-0.jsonl", "d/train_gen-0.jsonl", readme=stages)
    publish(hub, "shards", "data/train/0.jsonl", "data/train/1.jsonl")
    publish(hub, "alone", "rows.jsonl")
    held_out = "set --eval-data hf://datasets/me/"
    found = previews(
        hub,
        *("folders/hard", "flat/a", "stages/default/train_sft", "shards", "alone"),
        *(
            "folders",
            "flat",
            "stages",
            f"{held_out}shards",
            f"{held_out}flat/b",
        ),
    )
    assert found[:5] == [
        ["hard/train-0.jsonl"],
        ["a1.jsonl", "a2.jsonl"],
        ["d/train_sft-0.jsonl"],
        ["data/train/0.jsonl", "data/train/1.jsonl"],
        ["rows.jsonl"],
    ]
    causes = ["['easy', 'hard']", "['a', 'b']", "['train_sft', 'train_gen']", *["held-out"] * 2]
    for message, cause in zip(found[5:], causes, strict=True):
        assert cause in message
    ((status, said),) = hub.run(f"preview --model me/tiny --data hf://datasets/me/{held_out}flat/a")
    assert status == 0 and "me/flat/a: x.jsonl" in said


def test_a_data_set_is_read_from_the_cache_offline_unless_a_shard_is_missing(hub):
    shards = [f"train-0000{n}-of-00002.jsonl" for n in range(2)]
    for repo in ("whole", "part"):
        publish(hub, repo, *shards)
    publish(hub, "old", "x/train.jsonl", revision="refs/convert/parquet")
    sources = ["whole", "old@refs/convert/parquet/x"]
    online = previews(hub, *sources, f"part/{shards[0]}")
    *offline, part, never = previews(hub, *sources, "part", "set", HF_HUB_OFFLINE="1")
    assert offline == online[:2] == [shards, ["x/train.jsonl"]]
    assert "Only some of the 2 files" in part and "HF_HUB_OFFLINE" in never


def test_a_revision_may_have_slashes(hub):
    publish(hub, "branch", "d/train.jsonl", revision="try/this")
    ways = ("try/this", "try/this/d/train.jsonl", "try%2Fthis/d", "try/that")
    *found, absent = previews(hub, *(f"branch@{way}" for way in ways))
    assert found == [["d/train.jsonl"]] * 3
    assert "at try/that: it has no such revision" in absent


def test_aliases_in_any_case():
    assert locate("OPT-125M") == "facebook/opt-125m"
    assert locate("SmolLM2-135M-instruct") == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("answer", [(503,), (429,), (401, b"", "GatedRepo")], ids=str)
def test_a_cached_model_loads_and_resumes_whatever_the_hub_answers(hub, data, answer):
    start = f"train --model me/tiny --data {data} --steps 4 --output cut"
    assert hub.run(start, before=STOP_AT_STEP_3)[0][0] == 1
    hub.outage = answer
    results = hub.run(
        "train --output cut --resume", "generate --model me/tiny --prompt a --max-new-tokens 1"
    )
    assert [status for status, _ in results] == [0, 0], results


def test_an_adapter_loads_from_the_hub_with_its_format_and_tokens(hub, train, data):
    run = train(system="Be brief.", add_tokens="<new>", eval_fraction=0.2)
    for file in (run / "best").iterdir():
        hub.files[f"/me/lora/resolve/main/{file.name}"] = file.read_bytes()
    hub.files["/me/tiny/resolve/main/tokenizer.model"] = b"pieces"
    ask = "--prompt <new> --max-new-tokens 9 --dtype fp32"
    remote, local, trained, merged, missing = hub.run(
        f"generate --adapter me/lora {ask}",
        f"generate --adapter {run / 'best'} {ask}",
        f"train --adapter me/lora --data {data} --steps 1",
        "merge --adapter me/lora --model me/tiny --output merged",
        "generate --adapter me/absent --prompt a",
    )
    assert remote[0] == trained[0] == merged[0] == 0
    assert remote[1].rpartition("attention")[2] == local[1].rpartition("attention")[2]
    assert tiny.contents("merged")["tokenizer.model"] == b"pieces"
    assert missing[0] == 2 and "me/absent at main: it does not exist" in missing[1]


@pytest.mark.slow
def test_a_vision_checkpoint_brings_its_processors_files_into_a_merge(hub, tmp_path):
    folder = seeing.write_model(tmp_path / "seeing", "qwen3_5")
    for file in folder.iterdir():
        hub.files[f"/Qwen/Qwen3.5-0.8B/resolve/main/{file.name}"] = file.read_bytes()
    train = "train --model qwen3.5-0.8b --data rows.jsonl --steps 1 --output run"
    results = hub.run(train, "merge --adapter run --output merged")
    assert [status for status, _ in results] == [0, 0], results
    assert seeing.tensors("merged").keys() == seeing.tensors(folder).keys()
    assert len(list((tmp_path / "merged").glob("*processor_config.json"))) == 3
