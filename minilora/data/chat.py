"""How a model's prompts are written, and how its answers end. Every format is a chat template."""

import re
from dataclasses import dataclass, replace
from datetime import datetime

from minilora.data.built_in import NO_CHAT_FORMAT, REASONS
from minilora.data.conversation import Conversation, Events, Shared, Turn, escaped
from minilora.data.jinja import ChatTemplate, Render
from minilora.data.manner import ANSWER, QUESTION, THOUGHT, TOOL, attempt, find_manner
from minilora.data.messages import THINK, with_reasoning_apart, write_messages
from minilora.data.survival import check_places, check_prompt
from minilora.data.templates import Templates
from minilora.data.tokenizer import Tokenizer
from minilora.errors import InputError
from minilora.system.disk import Json


@dataclass(frozen=True)
class Wording:
    """The settings that decide a row's text, beside the chat template."""

    templates: Templates
    system: str
    answer_after: str
    trusts_special_tokens: bool
    today: datetime  # Some templates write the date, which must not move under a run.


class Format:
    def __init__(
        self, tokenizer: Tokenizer, source: str, wording: Wording, stops: list[int], shared: Shared
    ) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.wording = wording
        self.shared = shared  # A run replaces it, once it has read its rows.
        self.escape = str if wording.trusts_special_tokens else tokenizer.escape

        named_eos = tokenizer.special.get(tokenizer.roles.get("eos_token", ""))
        if named_eos is not None:
            # Some configs name an id that is ordinary text in this tokenizer, such as "#".
            added = [stop for stop in stops if tokenizer.decode([stop]) in tokenizer.added]
            stops = [named_eos, *added]
        if not stops:
            raise InputError("The model names no EOS. Set eos_token in tokenizer_config.json.")
        self.eos = tokenizer.decode(stops[:1])
        tokens = tokenizer.roles | {"eos_token": self.eos}
        if tokenizer.bos:
            tokens["bos_token"] = tokenizer.bos
        self.template = ChatTemplate(source, wording.today, tokens)
        self.manner = find_manner(self.template)
        self.block = self.manner.block or THINK
        prompt = attempt(self.template, self.manner, Conversation([QUESTION]), prompt=True)
        self.opens_block = prompt.rstrip().endswith(self.block.opener)

        self.closing, end_of_turn = self.find_end_of_turn()
        if end_of_turn:
            stops = [tokenizer.special[end_of_turn], *stops]
        self.stops = list(dict.fromkeys(stops))
        spellings = [tokenizer.decode([stop]) for stop in self.stops]
        self.ends = [text for text in spellings if text in tokenizer.special]
        # Data made for a base model ends in its EOS, which its chat model no longer calls that.
        base_ends = [text for text in tokenizer.special if re.search("end_?of_?text", text)]
        spelt = self.ends + base_ends
        self.spelt_ends = (*spelt, *map(tokenizer.escape, spelt))

    def find_end_of_turn(self) -> tuple[str, str | None]:
        """What the template puts after an answer, and the token in it that ends the turn."""
        plain = replace(self.manner, switch={})
        chat = Conversation([QUESTION, ANSWER])
        text = attempt(self.template, plain, chat)
        text = text or attempt(self.template, plain, replace(chat, tools=[TOOL]))
        closing = text.partition(ANSWER.text)[2]
        # A token that also ends the reasoning would stop the model before its answer.
        thought = attempt(self.template, self.manner, Conversation([QUESTION, THOUGHT]))
        inside = thought.partition(THOUGHT.reasoning)[2].partition(THOUGHT.text)[0]
        for token in self.tokenizer.spelling.findall(closing):
            if token not in inside:
                return closing, token
        return closing, None

    def prepare(self, chat: Conversation, events: Events) -> Conversation:
        """The chat with its system turn and tools, and its reasoning where this template has it."""
        chat = chat.with_system(self.escape(self.shared.system or self.wording.system))
        chat = replace(chat, tools=chat.tools or escaped(self.shared.tools, self.escape))
        check_places(chat, self.manner, self.source, events)
        turns = []
        for turn in chat.turns:
            if turn.role == "assistant" and (self.manner.reasoning or turn.reasoning):
                turn = with_reasoning_apart(turn, self.manner)
            if turn.reasoning and not self.manner.reasoning:  # So it opens the answer's text.
                turn = replace(turn, text=THINK.around(turn.reasoning) + turn.text, reasoning="")
            turns.append(turn)
        return Conversation(turns, chat.tools)

    def renderer(self, tools: list[Json] | None, thinking: bool) -> Render:
        variables = {"tools": tools or self.manner.no_tools}
        if thinking:
            variables |= self.manner.switch

        def render(messages: list[Json], invite: bool) -> str:
            text = self.template.render(
                messages=messages, add_generation_prompt=invite, **variables
            )
            return self.one_bos(text)

        return render

    def one_bos(self, text: str) -> str:
        bos = self.tokenizer.bos
        while bos and text.startswith(bos * 2):
            text = text[len(bos) :]
        return text

    def without_end(self, text: str) -> str:
        """`text`, less the end tokens that it spells at its own end."""
        while text.rstrip().endswith(self.spelt_ends):
            text = text.rstrip()
            end = next(end for end in self.spelt_ends if text.endswith(end))
            text = text.removesuffix(end)
        return text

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

    def with_end(self, text: str) -> str:
        """A plain text that ends in one end token: its own, or else EOS."""
        body = self.without_end(text)
        own_end = self.tokenizer.spelling.match(text, len(body))
        return body + (own_end[0] if own_end else self.eos)

    def with_bos(self, text: str) -> str:
        """A plain text after BOS, such that it gets the tokens that it would get alone."""
        tokenizer = self.tokenizer
        space = tokenizer.needs_space and not text.startswith((" ", *tokenizer.added))
        return self.one_bos(tokenizer.bos + " " * space + text)

    def user_turn(self, text: str) -> Turn:
        """A bare prompt as a turn. Under --prompt-template it takes the first field's place."""
        template = self.wording.templates.prompt
        content = self.escape(text)
        return Turn("user", content.join(template.around_first_field()) if template else content)

    def bare_prompt_ids(self, text: str) -> list[int]:
        if self.wording.answer_after and self.source.endswith(NO_CHAT_FORMAT):
            return self.prompt_ids(text)
        return self.prompt_ids(Conversation([self.user_turn(text)]))

    def prompt_ids(self, chat: Conversation | str) -> list[int]:
        """What generation feeds in. A string is plain text to go on from."""
        if isinstance(chat, str):
            return self.tokenizer.encode(self.with_bos(chat))
        chat = self.prepare(chat, [])
        render = self.renderer(chat.tools, self.shared.thinking)
        prompt = render(write_messages(chat.turns, self.manner), True)
        check_prompt(chat.turns, prompt)
        return self.tokenizer.encode(prompt)
