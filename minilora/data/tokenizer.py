"""Text to ids and back, with tokenizers 0.2x or 1.x.

The tokenizer is edited and saved as JSON: the two versions share no editing API, and 0.2x cannot
read what 1.x writes.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import add
from pathlib import Path
from typing import Any

import tokenizers

from minilora.errors import InputError
from minilora.system.disk import Json, read_json, read_text, write_json, write_text
from minilora.system.hub import Repo

# Put inside a special token's spelling, this stops it from matching. The normaliser then removes
# it, so the spelling is encoded as the plain text it is. Unicode reserves these for such use.
BREAK = "\ufdd0\ufdd1"
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
NEVER = "(?!)"  # a regex that matches nothing
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
ORIGINAL_TEMPLATE = "original_chat_template"  # a key of tokenizer_config.json


def broken(spelling: str) -> str:
    return spelling[0] + BREAK + spelling[1:]


def readable(text: str) -> str:
    return text.replace(BREAK, "")


def join(stretches: list[str], ids_of: dict[str, list[int]]) -> list[int]:
    ids: list[int] = []
    for stretch in stretches:
        ids += ids_of[stretch]
    return ids


class Tokenizer:
    def __init__(
        self,
        spec: Json,
        roles: dict[str, str],
        chat_template: str | None = None,
        original_template: str | None = None,
    ) -> None:
        self.spec = spec  # what tokenizer.json holds
        self.roles = roles
        self.chat_template = chat_template
        # A model that we trained on plain text keeps its base's template here, for later chats.
        self.original_template = original_template
        # Truncation and padding left in the file by whoever saved it would be obeyed silently.
        spec["truncation"] = spec["padding"] = None
        for token in spec["added_tokens"]:
            token["special"] |= token["content"] in roles.values()
            token["normalized"] &= not token["special"]
        self.core = build_core(spec)
        self.size: int = max(self.vocab.values()) + 1

        added = spec["added_tokens"]
        self.added = tuple(token["content"] for token in added)
        self.special = {token["content"]: token["id"] for token in added if token["special"]}
        longest_first = sorted(self.special, key=len, reverse=True)
        self.spelling = re.compile("|".join(map(re.escape, longest_first)) or NEVER)
        # Some added tokens look at what stands before them, or hold a special token's spelling.
        needs_context = any(
            token["lstrip"] or token["single_word"] or self.spelling.search(token["content"], 1)
            for token in added
        )
        self.boundary = re.compile(NEVER if needs_context else f"({self.spelling.pattern})")

        # This is the text that starts every row. It is empty for a model that uses none.
        self.bos = ""
        first = self.core.encode("a").ids[:1]
        if first != self.encode("a")[:1]:
            self.bos = self.decode(first)
        # Mistral's kind puts a space before a text's first word, but not if BOS stands before it.
        alone = self.encode(self.bos) + self.encode("a")
        self.needs_space = self.encode(self.bos + "a") != alone == self.encode(self.bos + " a")

    @property
    def vocab(self) -> dict[str, int]:
        return self.core.get_vocab()

    def encode(self, text: str) -> list[int]:
        """Adds no BOS: formats write their own."""
        return self.core.encode(text, add_special_tokens=False).ids

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        cut = [self.stretches(text) for text in texts]
        ids_of = self.encode_each(chain.from_iterable(cut))
        return [join(stretches, ids_of) for stretches in cut]

    def stretches(self, text: str) -> list[str]:
        """`text`, cut before each special token. No token spans such a cut."""
        pieces = self.boundary.split(text)  # text, a token, text, a token, ... text
        return [pieces[0], *map(add, pieces[1::2], pieces[2::2])]

    def encode_each(self, stretches: Iterable[str]) -> dict[str, list[int]]:
        """A stretch that repeats, such as a system turn, is encoded once."""
        distinct = list(dict.fromkeys(stretches))
        encode = getattr(self.core, "encode_batch_fast", self.core.encode_batch)
        encodings = encode(distinct, add_special_tokens=False)
        return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}

    def continuation(self, text: str) -> list[int]:
        """`text` as it goes on from other text: SentencePiece would start it with a space."""
        for anchor in ("\n", ".", "0"):  # any that does not fuse with it
            before = self.encode(anchor)
            joined = self.encode(anchor + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.core.decode(list(ids), skip_special_tokens=False)

    def escape(self, text: str) -> str:
        """`text`, such that no special token comes of it."""
        return self.spelling.sub(lambda found: broken(found[0]), text)

    def extended(self, tokens: Iterable[str], special: Iterable[str]) -> "Tokenizer":
        added = {token["content"]: dict(token) for token in self.spec["added_tokens"]}
        roles = dict(self.roles)
        size = self.size
        for text in tokens:
            if text not in added:
                number = self.core.token_to_id(text)
                if number is None:
                    number = size
                    size += 1
                added[text] = added_token(text, number, text in special)
            if text.lower() in ("[pad]", "<pad>", "<|pad|>"):
                roles["pad_token"] = text
        spec = self.spec | {"added_tokens": list(added.values())}
        return Tokenizer(spec, roles, self.chat_template, self.original_template)

    def with_ordinary(self, tokens: Collection[str]) -> "Tokenizer":
        """These stay single tokens, but are no longer special, so a turn may say them."""
        added = [dict(token) for token in self.spec["added_tokens"]]
        for token in added:
            token["special"] &= token["content"] not in tokens
        spec = self.spec | {"added_tokens": added}
        return Tokenizer(spec, self.roles, self.chat_template, self.original_template)

    def save(
        self,
        folder: Path,
        chat_template: str | None,
        original: str | None = None,
        more_settings: Json | None = None,
    ) -> None:
        write_text(folder / "tokenizer.json", json.dumps(self.spec, ensure_ascii=False))
        # This class takes tokenizer.json as it is; a family's own would rebuild parts of it.
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],  # and no token_type_ids
        }
        if chat_template:
            settings["chat_template"] = chat_template
        if original:
            settings[ORIGINAL_TEMPLATE] = original
        write_json(folder / "tokenizer_config.json", self.roles | settings | (more_settings or {}))


def build_core(spec: Json) -> Any:
    normalizers = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
    if spec.get("normalizer"):
        normalizers.append(spec["normalizer"])
    spec = spec | {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    core = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return core.compile() if hasattr(core, "compile") else core  # Version 1.x needs this step.


def added_token(text: str, number: int, special: bool) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": special, **flags}


def byte_level(repo: Repo, vocab: Json, settings: Json, roles: dict[str, str]) -> Json:
    """What tokenizer.json would hold for GPT-2's kind of vocab.json and merges.txt."""
    lines = read_text(repo.need("merges.txt")).split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    added = {text: (vocab[text], True) for text in roles.values() if text in vocab}
    added |= {text: (n, False) for text, n in repo.json("added_tokens.json").items()}
    for n, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = int(n), token.get("special", False)
    splitter = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    splitter["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    spec = {
        "version": "1.0",
        "added_tokens": [
            added_token(text, *added[text]) for text in sorted(added, key=added.__getitem__)
        ],
        "pre_tokenizer": splitter,
        "decoder": splitter,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    if settings.get("add_bos_token"):
        bos = roles["bos_token"]
        start = {"SpecialToken": {"id": bos, "type_id": 0}}
        first = {"Sequence": {"id": "A", "type_id": 0}}
        second = {"Sequence": {"id": "B", "type_id": 0}}
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {bos: {"id": bos, "ids": [added[bos][0]], "tokens": [bos]}},
        }
    return spec


def has_tokenizer(repo: Repo) -> bool:
    return bool(repo.find("tokenizer.json") or repo.find("vocab.json"))


def own_chat_template(repo: Repo, settings: Json) -> str | None:
    stored = settings.get("chat_template")
    named = {"default": stored}
    if isinstance(stored, list):
        named = {entry["name"]: entry["template"] for entry in stored}
    for name, path in TEMPLATE_FILES.items():
        file = repo.find(path)
        if not file:
            break
        named[name] = read_text(file)
    default = named.get("default")
    for_tools = named.get("tool_use")
    if not all(isinstance(source, str | None) for source in (default, for_tools)):
        raise TypeError("chat_template is not text")
    if not (default and for_tools):
        return default or for_tools
    # Some models have a second template, for chats with tools. Jinja drops a file's last new line.
    sources = [source.removesuffix("\n") for source in (for_tools, default)]
    return "{% if tools %}\n" + sources[0] + "{% else %}\n" + sources[1] + "{% endif %}"


def load_tokenizer(repo: Repo) -> Tokenizer:
    if not has_tokenizer(repo):
        if repo.find("tokenizer.model"):
            convert = (
                "import sys, transformers; "
                'transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("converted")'
            )
            raise InputError(
                f"{repo.name} has only a SentencePiece tokenizer.model. Convert it once:\n"
                "  pip install transformers sentencepiece protobuf\n"
                f"  {shlex.join(['python', '-c', convert, repo.name])}\n"
                "and then add --tokenizer converted."
            )
        if not repo.local:
            repo.need("tokenizer.json")  # This raises, with the real cause.
        raise InputError(f"{repo.name} has no tokenizer.json or vocab.json. Give --tokenizer.")
    settings = repo.json("tokenizer_config.json")
    named = repo.json("special_tokens_map.json")
    named |= {key: value for key, value in settings.items() if value}
    try:
        roles = {}
        for role in ROLES:
            token = named.get(role)
            if token:
                roles[role] = token["content"] if isinstance(token, dict) else token
        spec = repo.json("tokenizer.json")
        if not spec:
            spec = byte_level(repo, read_json(repo.need("vocab.json")), settings, roles)
        spec["added_tokens"] = spec.get("added_tokens") or []
        # A token with a role must be an added one, or its spelling would be split.
        listed = {token["content"] for token in spec["added_tokens"]}
        for text in sorted(set(roles.values()) - listed):
            if text in spec["model"]["vocab"]:
                spec["added_tokens"].append(added_token(text, spec["model"]["vocab"][text], True))
        original = str(settings.get(ORIGINAL_TEMPLATE) or "")
        return Tokenizer(spec, roles, own_chat_template(repo, settings), original)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise InputError(
            f"The tokenizer of {repo.name} is damaged ({error!r}). "
            "Fetch it again, or give --tokenizer."
        ) from None
