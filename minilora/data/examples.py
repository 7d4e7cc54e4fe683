"""Marked text -> examples: token ids, and which of them are trained."""

import hashlib
from array import array
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from minilora.data.chat import Format, Pieces
from minilora.data.tokenizer import Tokenizer

STRETCH = 2**18  # characters of a long text that are encoded at once


class Example(NamedTuple):
    ids: list[int]
    trained: list[bool]  # trained[i]: token i is a target, so never the first


def digest(ids: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(array("i", ids), digest_size=8).digest())


class Examples:
    """Many examples in a few flat arrays: five bytes a token, where lists would take forty."""

    def __init__(self) -> None:
        self.ids, self.trained, self.ends = array("i"), bytearray(), array("q", [0])
        self.prompt_lengths = array("i")  # tokens before the first answer; 0 for plain text
        self.prompts, self.wholes = array("Q"), array("Q")  # digests, to find repeats

    def append(self, example: Example, prompt_length: int = 0) -> None:
        self.ids.extend(example.ids)
        self.trained.extend(example.trained)
        self.ends.append(len(self.ids))
        self.prompt_lengths.append(prompt_length)
        self.wholes.append(digest(example.ids))
        self.prompts.append(digest(example.ids[:prompt_length] or example.ids))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self.ends[index], self.ends[index + 1]
        return Example(self.ids[start:end].tolist(), list(map(bool, self.trained[start:end])))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.ends)]

    def subset(self, indices: list[int]) -> "Examples":
        chosen = Examples()
        for index in indices:
            chosen.append(self[index], self.prompt_lengths[index])
        return chosen

    def fingerprint(self) -> str:
        return hashlib.sha256(bytes(self.wholes) + self.trained).hexdigest()


def encode_marked(texts: list[Pieces], tokenizer: Tokenizer) -> list[Example]:
    """Each prompt is encoded as generation will encode it, and each answer as what follows it."""
    asked = []
    for pieces in texts:
        context = ""  # the token that ended the last answer: the tokenizer looks back no further
        for prompt, answer in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
            asked.append(context + prompt)
            if answer:
                asked.append(context + prompt + answer)
            context = "".join(tokenizer.spelling.findall(answer)[-1:])
    encoded, examples = iter(tokenizer.encode_all(asked)), []
    for pieces in texts:
        ids: list[int] = []
        trained: list[bool] = []
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                before = next(encoded)
                new = before[1:] if index and before[:1] == ids[-1:] else before
            elif (joined := next(encoded))[: len(before)] == before:
                new = joined[len(before) :]
            else:  # they fused into one token at the seam, which generation could never produce
                new = tokenizer.continuation(piece)
            ids += new
            trained += [index % 2 == 1] * len(new)
        examples.append(Example(ids, [False, *islice(trained, 1, None)]))
    return examples


def encode_plain(texts: list[str], form: Format) -> list[list[int]]:
    """Each text without its BOS, and ending in one end token. A long one goes in stretches."""
    tokenizer, stretches = form.tokenizer, []
    for text in texts:
        body = form.without_end(text)
        end = tokenizer.spelling.match(text, len(body))
        text, cuts = form.one_bos(tokenizer.bos + body).removeprefix(tokenizer.bos), [0]
        text += end[0] if end else form.eos
        while (cut := text.find("\n", cuts[-1] + STRETCH)) > 0:
            cuts.append(cut)
        stretches.append([text[a:b] for a, b in pairwise([*cuts, len(text)])])
    results = tokenizer.encode_all([first for first, *_ in stretches])
    for ids, (_, *rest) in zip(results, stretches, strict=True):
        for stretch in rest:
            ids += tokenizer.continuation(stretch)
    return results


def blocks(ids: list[int], bos: list[int], max_length: int) -> Iterator[Example]:
    """Plain text, cut so that every token is in one block, and every block has a target."""
    cuts = [*range(0, len(ids), max_length - len(bos)), len(ids)]
    if len(cuts) > 2 and len(bos) + cuts[-1] - cuts[-2] == 1:
        cuts[-2] -= 1
    for start, end in pairwise(cuts):
        block = bos + ids[start:end]
        yield Example(block, [False] + [True] * (len(block) - 1))
