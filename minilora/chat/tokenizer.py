"""Text to ids and back, with tokenizers 0.2x or 1.x.

The tokenizer is edited and saved as JSON: the two versions share no editing API, and 0.2x cannot
read what 1.x writes.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from operator import add
from pathlib import Path
from shlex import quote

import tokenizers

from minilora.errors import InputError
from minilora.system.disk import Json, optional_json, read_json, read_text, write_json, write_text

# Put inside a special token's spelling, this stops it from matching. The normaliser then removes
# it, so the spelling is encoded as the plain text it is. Unicode reserves these for such use.
BREAK = "\ufdd0\ufdd1"
NEVER = "(?!)"  # a regex that matches nothing
USUAL_TOKEN = 6  # A token seldom has more characters than this, on average.
SPARE_TOKENS = 64  # tokens. A cut changes only the last few before it.
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def broken(spelling: str) -> str:
    return spelling[0] + BREAK + spelling[1:]


def readable(text: str) -> str:
    return text.replace(BREAK, "")


@dataclass(repr=False, eq=False)
class Tokenizer:
    spec: Json  # what tokenizer.json holds
    roles: dict[str, str]  # such as eos_token
    chat_template: str | None = None
    # A model that we trained on plain text keeps its base's template here, for later chats.
    original_template: str | None = None

    def __post_init__(self) -> None:
        spec = self.spec
        # Truncation and padding left in the file by whoever saved it would be obeyed silently.
        spec["truncation"] = spec["padding"] = None
        self.added = {token["content"]: token for token in spec["added_tokens"]}
        for text, token in self.added.items():
            token["special"] |= text in self.roles.values()
            token["normalized"] &= not token["special"]
        self.special = {text: token["id"] for text, token in self.added.items() if token["special"]}

        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        steps += filter(None, [spec.get("normalizer")])
        normalizer = {"type": "Sequence", "normalizers": steps}
        core = tokenizers.Tokenizer.from_str(json.dumps(spec | {"normalizer": normalizer}))
        self.core = core.compile() if hasattr(core, "compile") else core  # Version 1.x needs that.
        # The fast form does not work out where each token stands in the text.
        self.encode_batch = getattr(self.core, "encode_batch_fast", self.core.encode_batch)
        self.size: int = max(self.vocab.values()) + 1
        # What repeats from row to row, such as a system turn, is encoded once.
        self.encode_cached = lru_cache(32)(self.encode)

        longest_first = sorted(self.special, key=len, reverse=True)
        self.spelling = re.compile("|".join(map(re.escape, longest_first)) or NEVER)
        # Some added tokens look at what stands before them, or hold a special token's spelling.
        needs_context = any(
            token["lstrip"] or token["single_word"] or self.spelling.search(text, 1)
            for text, token in self.added.items()
        )
        self.boundary = re.compile(NEVER if needs_context else f"({self.spelling.pattern})")

        # This is the text that starts every row. It is empty for a model that uses none.
        first = self.core.encode("a").ids[:1]
        self.bos = "" if first == self.encode("a")[:1] else self.decode(first)
        # Mistral's kind puts a space before a text's first word, but not if BOS stands before it.
        alone = self.encode(self.bos) + self.encode("a")
        self.needs_space = self.encode(self.bos + "a") != alone == self.encode(self.bos + " a")

    @property
    def vocab(self) -> dict[str, int]:
        return self.core.get_vocab()

    def encode(self, text: str) -> list[int]:
        """Adds no BOS: formats write their own."""
        return self.encode_batch([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.core.decode(list(ids), skip_special_tokens=False)

    def escape(self, text: str) -> str:
        """`text`, such that no special token comes of it."""
        return self.spelling.sub(lambda found: broken(found[0]), text)

    def encode_exchange(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """The ids of a prompt alone, and those that follow them for its answer."""
        # No token spans a cut before a special one, so the stretches between are encoded apart.
        parts = self.boundary.split(prompt)  # text, a token, text, a token, ... text
        prompt_ids = []
        for stretch in [parts[0], *map(add, parts[1::2], parts[2::2])]:
            prompt_ids += self.encode_cached(stretch)
        return prompt_ids, self.continuation(answer, stretch) if answer else []

    def continuation(self, text: str, after: str = "\n") -> list[int]:
        """`text` as it goes on from other text: SentencePiece would start it with a space."""
        # If the two fuse into one token, which generation could never produce, we try another.
        for anchor in (after, "\n", ".", "0"):
            before = self.encode_cached(anchor)
            joined = self.encode(anchor + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode(text)

    def room(self, text: str, max_length: int) -> int:
        """How many characters of `text` are enough to give its first `max_length` tokens."""
        enough = max_length + SPARE_TOKENS
        length = USUAL_TOKEN * enough
        while length < len(text) and len(self.encode(text[:length])) <= enough:
            length *= 2
        return length

    def extended(self, tokens: Sequence[str], special: Collection[str]) -> "Tokenizer":
        added = dict(self.added)
        roles = dict(self.roles)
        new_ids = count(self.size)
        for text in tokens:
            if text not in added:
                known = self.core.token_to_id(text)
                number = next(new_ids) if known is None else known
                added[text] = added_token(text, number, text in special)
            if text.lower() in ("[pad]", "<pad>", "<|pad|>"):
                roles["pad_token"] = text
        return replace(self, spec=self.spec | {"added_tokens": list(added.values())}, roles=roles)

    def save(
        self,
        folder: Path,
        chat_template: str | None,
        original: str | None = None,
        more_settings: Json | None = None,
    ) -> None:
        write_text(folder / "tokenizer.json", json.dumps(self.spec, ensure_ascii=False))
        settings: Json = {
            # This class takes tokenizer.json as it is; a family's own would rebuild parts of it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],  # and no token_type_ids
        }
        if chat_template:
            settings["chat_template"] = chat_template
        if original:
            settings["original_chat_template"] = original
        write_json(folder / "tokenizer_config.json", self.roles | settings | (more_settings or {}))


def added_token(text: str, number: int, special: bool) -> Json:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": number, "content": text, "special": special, **flags}


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file()


def load_tokenizer(folder: Path) -> Tokenizer:
    if not has_tokenizer(folder):
        raise InputError(
            f"{folder} has no tokenizer.json or vocab.json. Give --tokenizer. If it has only a "
            "SentencePiece tokenizer.model, convert that once:\n"
            "  pip install transformers sentencepiece protobuf\n"
            "  python -c 'import sys, transformers; transformers.AutoTokenizer"
            f'.from_pretrained(sys.argv[1]).save_pretrained("converted")\' {quote(str(folder))}\n'
            "and then add --tokenizer converted."
        )
    settings = optional_json(folder / "tokenizer_config.json")
    named = optional_json(folder / "special_tokens_map.json")
    try:
        roles = {}
        for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
            token = settings.get(role) or named.get(role)
            if token:
                roles[role] = token["content"] if isinstance(token, dict) else token
        spec = optional_json(folder / "tokenizer.json") or byte_level(folder, settings, roles)
        # A token with a role must be an added one, or its spelling would be split.
        vocab = spec["model"]["vocab"]
        added = spec["added_tokens"] = spec.get("added_tokens") or []
        unlisted = set(roles.values()) - {token["content"] for token in added}
        added += [
            added_token(text, vocab[text], True) for text in sorted(unlisted) if text in vocab
        ]
        original = str(settings.get("original_chat_template") or "")
        return Tokenizer(spec, roles, own_chat_template(folder, settings), original)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise InputError(
            f"The tokenizer in {folder} is damaged ({error!r}). Fetch it anew, or give --tokenizer."
        ) from None


def byte_level(folder: Path, settings: Json, roles: dict[str, str]) -> Json:
    """What tokenizer.json would hold for GPT-2's kind of vocab.json and merges.txt."""
    vocab = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    added = {text: (vocab[text], True) for text in roles.values() if text in vocab}
    added |= {text: (n, False) for text, n in optional_json(folder / "added_tokens.json").items()}
    for n, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = int(n), token.get("special", False)
    splitter = {
        "type": "ByteLevel",
        "trim_offsets": True,
        "use_regex": True,
        "add_prefix_space": bool(settings.get("add_prefix_space")),
    }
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
        first = [start, {"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": first,
            "pair": [*first, start, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {bos: {"id": bos, "ids": [added[bos][0]], "tokens": [bos]}},
        }
    return spec


def own_chat_template(folder: Path, settings: Json) -> str | None:
    stored = settings.get("chat_template")
    # Mistral Small 3.1 has one only in its processor's file.
    stored = stored or optional_json(folder / "chat_template.json").get("chat_template")
    named = {"default": stored}
    if isinstance(stored, list):
        named = {entry["name"]: entry["template"] for entry in stored}
    for name, file in TEMPLATE_FILES.items():
        if not (folder / file).is_file():
            break
        named[name] = read_text(folder / file)
    sources = [source for source in map(named.get, ("tool_use", "default")) if source]
    if len(sources) < 2:
        return "".join(sources) or None
    # Some models have a second template, for chats with tools. Jinja drops a file's last new line.
    for_tools, default = (source.removesuffix("\n") for source in sources)
    return f"{{% if tools %}}\n{for_tools}{{% else %}}\n{default}{{% endif %}}"
