"""How a model's prompts are written, and how its answers end. Every format is a chat template."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from minilora.chat.checks import check_asked, check_places
from minilora.chat.conversation import Conversation, Remarks, Shared, Turn, map_leaves
from minilora.chat.jinja import ChatTemplate
from minilora.chat.messages import ANSWER, INLINE, QUESTION, THINK, THOUGHT, TOOLS, find_style
from minilora.chat.tokenizer import BREAK, NEVER, Tokenizer, broken
from minilora.errors import InputError
from minilora.system.disk import Json

# This ends the format of a run on plain text, so that a later run on chats knows to choose anew.
NO_CHAT_FORMAT = "{#- trained on plain text #}"
REASONS = "{#- trained to reason #}"  # In a merged template, this gives its answers more room.
# Data often leaves out the opener, which was the prompt's. After a space, a closer is just a word.
WRITTEN_THOUGHT = re.compile(
    rf"""(?:\s*<(?:{BREAK})?think>(.*?)|(.*?[^ `'"(]))<(?:{BREAK})?/think>(.*)""", re.DOTALL
)


@dataclass
class Format:
    tokenizer: Tokenizer
    source: str  # of the chat template
    stops: list[int]  # the tokens that end an answer. It starts as those that the configs name.
    today: datetime  # Some templates write the date, which must not move under a run.
    shared: Shared  # A run replaces it, once it has read its rows.
    system: str
    around_prompt: list[str]  # the text of --prompt-template on each side of its first field
    answer_after: str
    trusts_special_tokens: bool

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.escape = str if self.trusts_special_tokens else tokenizer.escape
        bos = re.escape(tokenizer.bos) or NEVER
        self.spare_bos = re.compile(rf"\A(?:{bos}(?={bos}))++")
        self.is_plain_text = self.source.endswith(NO_CHAT_FORMAT)

        stops = self.stops
        named_eos = tokenizer.special.get(tokenizer.roles.get("eos_token", ""))
        if named_eos is not None:
            # Some configs name an id that is ordinary text in this tokenizer, such as "#".
            stops = [named_eos, *(n for n in stops if tokenizer.decode([n]) in tokenizer.added)]
        if not stops:
            raise InputError("The model names no EOS. Set eos_token in tokenizer_config.json.")
        self.eos = tokenizer.decode(stops[:1])
        tokens = tokenizer.roles | {"eos_token": self.eos}
        if tokenizer.bos:
            tokens["bos_token"] = tokenizer.bos
        self.style = style = find_style(ChatTemplate(self.source, self.today, tokens))
        self.block = style.block or THINK
        self.opens_block = style.prompt_ends_in(self.block.opener)

        # The turn ends at the first special token that the template puts after an answer.
        plain = replace(style, switch=None)
        text = plain.attempt(QUESTION, ANSWER) or plain.attempt(QUESTION, ANSWER, tools=TOOLS)
        self.closing = text.partition("Aa1")[2]
        # But one that also ends the reasoning would stop the model before its answer.
        between = style.attempt(QUESTION, THOUGHT).partition("Rr1")[2].partition("Aa1")[0]
        closers = tokenizer.spelling.findall(self.closing)
        turn_ends = [tokenizer.special[token] for token in closers if token not in between]
        self.stops = list(dict.fromkeys(turn_ends[:1] + stops))

        spellings = [tokenizer.decode([stop]) for stop in self.stops]
        self.ends = [text for text in spellings if text in tokenizer.special]
        # Data made for a base model ends in its EOS, which its chat model no longer calls that.
        spelt = self.ends + [text for text in tokenizer.special if re.search("end_?of_?text", text)]
        # A regex cannot work back from a text's end, so this one is for the text reversed.
        backwards = [re.escape(end[::-1]) for end in (*spelt, *map(tokenizer.escape, spelt))]
        self.spelt_ends = re.compile(rf"(?:\s*+(?:{'|'.join(backwards) or NEVER}))*+")

    def prepare(self, chat: Conversation, remarks: Remarks) -> Conversation:
        """The chat with its system turn and tools, and its reasoning where this template has it."""
        chat = chat.with_system(self.escape(self.shared.system or self.system))
        tools = chat.tools or map_leaves(self.shared.tools, str, self.escape)
        check_places(chat.turns, tools, self.style, remarks)
        return Conversation(list(map(self.with_reasoning_placed, chat.turns)), tools)

    def with_reasoning_placed(self, turn: Turn) -> Turn:
        """An answer's own <think> block is reasoning too, and goes in the template's place."""
        style = self.style
        if turn.role != "assistant" or not (style.reasoning or turn.reasoning):
            return turn
        text = turn.text
        reasoning = turn.reasoning
        extras = turn.extras
        found = "/think>" in text and WRITTEN_THOUGHT.fullmatch(text)
        if found:
            if style.reasoning == INLINE and style.block == THINK and not reasoning:
                as_written = re.sub(f"<{BREAK}(/?think>)", r"<\1", text[: found.start(3)])
                extras = extras | {"content": as_written + self.with_tags_hidden(found[3])}
            thought = (found[1] or found[2] or "").strip()
            reasoning = "\n\n".join(dict.fromkeys(filter(None, [reasoning, thought])))
            text = found[3].lstrip()
        if not style.reasoning:  # The template has no place for it, so it opens the answer.
            return replace(turn, text=THINK.around(reasoning) + text, reasoning="")
        text, reasoning = map(self.with_tags_hidden, (text, reasoning))
        return replace(turn, text=text, reasoning=reasoning, extras=extras)

    def with_tags_hidden(self, text: str) -> str:
        """A template would cut an answer at a tag that it only mentions."""
        for tag in self.style.block[:2] if self.style.block else ():
            text = text.replace(tag, broken(tag))
        return text

    def render(
        self, messages: list[Json], invite: bool, tools: list[Json] | None, thinking: bool
    ) -> str:
        return self.one_bos(self.style.render(messages, tools, invite, thinking))

    def one_bos(self, text: str) -> str:
        return self.spare_bos.sub("", text)

    def with_bos(self, text: str) -> str:
        """A plain text after BOS, such that it gets the tokens that it would get alone."""
        tokenizer = self.tokenizer
        space = tokenizer.needs_space and not text.startswith((" ", *tokenizer.added))
        return self.one_bos(tokenizer.bos + " " * space + text)

    def without_end(self, text: str) -> str:
        """`text`, less the end tokens that it spells at its own end."""
        return self.spelt_ends.sub("", text[::-1], count=1)[::-1]

    def with_end(self, text: str) -> str:
        """A plain text that ends in one end token: its own, or else EOS."""
        body = self.without_end(text)
        own_end = self.tokenizer.spelling.match(text, len(body))
        return body + (own_end[0] if own_end else self.eos)

    def user_turn(self, text: str) -> Turn:
        """A bare prompt as a turn. Under --prompt-template it takes the first field's place."""
        return Turn("user", self.escape(text).join(self.around_prompt or ("", "")))

    def bare_prompt(self, text: str) -> Conversation | str:
        if self.answer_after and self.is_plain_text:
            return text
        return Conversation([self.user_turn(text)])

    def prompt_ids(self, chat: Conversation | str) -> list[int]:
        """What generation feeds in. A string is plain text to go on from."""
        if isinstance(chat, str):
            return self.tokenizer.encode(self.with_bos(chat))
        chat = self.prepare(chat, [])
        messages = self.style.messages(chat.turns)
        prompt = self.render(messages, True, chat.tools, self.shared.thinking)
        check_asked(chat.turns, prompt)
        return self.tokenizer.encode(prompt)

    @property
    def may_reason(self) -> bool:
        return self.shared.thinking or self.block.closer in self.source or REASONS in self.source

    def without_empty_block(self, answer: str) -> str:
        """Some templates have the model open and close its reasoning even where it has none."""
        thought, closer, rest = answer.partition(self.block.closer)
        return rest.lstrip() if closer and thought.strip() in ("", self.block.opener) else answer

    def final_answer(self, answer: str) -> str:
        """What follows the reasoning. It is empty if that never ended."""
        thought, closer, rest = self.without_end(answer).partition(self.block.closer)
        reasons = closer or self.opens_block or thought.lstrip().startswith(self.block.opener)
        return (rest if reasons else thought).strip()

    def text_pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """An answer as it grows. A token alone loses its spacing, so all are decoded each time."""
        ids = []
        text = shown = ""
        for token in tokens:
            ids.append(token)
            decoded = self.tokenizer.decode(ids)
            text = self.without_empty_block(decoded)
            may_be_empty_block = "".join(decoded.split()) in "".join(self.block)
            if not text.endswith("\ufffd") and not may_be_empty_block:  # That is half a character.
                yield text[len(shown) :]
                shown = text
        yield text[len(shown) :]
