"""Conversations -> text, with the answers marked. Every format is a Jinja chat template.

An answer is what the template adds to the text that generation would feed in, up to the token that
ends the turn. So training and generation cannot disagree, and no template needs editing.
"""

import json
import os
import re
from datetime import datetime
from pathlib import Path

from minilora.data.jinja import compile_template
from minilora.data.shapes import Conversation, Shape
from minilora.data.templates import Templates
from minilora.data.tokenizer import BREAK, Tokenizer
from minilora.errors import InputError
from minilora.system.disk import Json, read_text
from minilora.system.messages import note

# The turns one after another, for rows that bring their own format.
LITERAL = r"""{%- for m in messages %}
{{- m.content + {'system': '\n\n', 'assistant': eos_token}.get(m.role, '') }}
{%- endfor %}"""
# For a model with no template of its own.
PLAIN = r"""{%- for m in messages %}
{{- '' if loop.first else '\n\n' }}{{ '### ' + m.role.capitalize() + ':\n' + m.content }}
{{- eos_token if m.role == 'assistant' else '' }}
{%- endfor %}
{{- '\n\n### Assistant:\n' if add_generation_prompt else '' }}"""
BOS = "{{- bos_token }}"
MARK = "\ufdd2"  # stands in for a turn's content, to see what the template puts around it

Pieces = list[str]  # untrained text, an answer, untrained text, an answer, ... untrained text


def template_file(choice: str | None) -> str | None:
    if choice in (None, "model", "none"):
        return None
    if not Path(choice).expanduser().is_file():
        raise InputError(f"--chat-template {choice} is no file. Give model, none or a Jinja file.")
    return read_text(Path(choice).expanduser())


def choose_template(
    choice: str | None,
    tokenizer: Tokenizer,
    shapes: list[Shape],
    *,
    has_row_templates: bool,
    has_system: bool,
    has_adapter: bool,
    chatting: bool,
) -> tuple[str, str]:
    """The template's source and the reason, for data of these shapes or for a live chat."""
    own = tokenizer.chat_template
    file = template_file(choice)
    bos = BOS if tokenizer.bos else ""
    if choice == "model" and not own:
        raise InputError("--chat-template model: this model has none. Give none or a Jinja file.")
    if shapes and all(shape.text for shape in shapes) and not has_adapter:
        if has_system or choice not in (None, "none"):
            note("Plain text has no turns, so --system and --chat-template do not touch it.")
        return bos + LITERAL, "plain text, then EOS"
    if file is not None:
        return file, f"the chat template in {choice}"
    if own and (choice == "model" or (choice is None and not has_row_templates)):
        return own, "the model's own chat template"
    if has_row_templates:
        return bos + LITERAL, "the text as it is, then EOS; an explicit template is the whole text"
    why = "set by --chat-template" if choice else "the model has no chat template"
    if not chatting and all(shape.literal for shape in shapes):
        return bos + LITERAL, f"the text as it is, then EOS; {why}"
    return bos + PLAIN, f"built-in ### User / ### Assistant turns, ending in EOS; {why}"


class Format:
    """How a model's prompts and answers are written, and how an answer ends."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        templates: Templates,
        system: str | None,
        stops: list[int],
        today: datetime,
    ) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.templates = templates
        self.system = system or ""
        self.today = today  # Some templates write the date, which must not move under a run.

        named_eos = tokenizer.special.get(tokenizer.roles.get("eos_token", ""))
        if named_eos is not None:
            stops = [named_eos, *stops]
        if not stops:
            raise InputError("The model names no EOS. Set eos_token in tokenizer_config.json.")
        self.eos = tokenizer.decode(stops[:1])
        tokens = tokenizer.roles | {"eos_token": self.eos}
        if tokenizer.bos:
            tokens["bos_token"] = tokenizer.bos
        self.template = compile_template(source, today, tokens)

        # The first special token that the template puts after an answer is the one that ends it.
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}]
        _, answer, self.closing = self.render(Conversation(probe), 2).partition(MARK)
        if not answer:
            raise InputError("The chat template leaves out the answer. Give another template.")
        end_of_turn = tokenizer.spelling.search(self.closing)
        if end_of_turn:
            stops = [tokenizer.special[end_of_turn[0]], *stops]
        self.stops = list(dict.fromkeys(stops))
        spellings = [tokenizer.decode([stop]) for stop in self.stops]
        self.ends = [text for text in spellings if text in tokenizer.special]
        # Data made for a base model ends in its EOS, which its chat model no longer calls that.
        base_ends = [text for text in tokenizer.special if re.search("end_?of_?text", text)]
        spelt = self.ends + base_ends
        self.spelt_ends = (*spelt, *map(tokenizer.escape, spelt))

    def render(self, chat: Conversation, turns: int, prompt: bool = False) -> str:
        """The first `turns` turns, and with `prompt` what invites an answer."""
        try:
            text = self.template.render(
                messages=chat.messages[:turns], tools=chat.tools, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the chat template refuses these turns: {error}. Change the turns or --system, "
                "or give another --chat-template."
            ) from None
        return self.one_bos(text)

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

    def user_turn(self, text: str) -> Json:
        """A bare prompt as a turn. Under --prompt-template it takes the first field's place."""
        content = self.tokenizer.escape(text)
        if self.templates.prompt:
            content = content.join(self.templates.prompt.around_first_field())
        return {"role": "user", "content": content}

    def bare_prompt_ids(self, text: str) -> list[int]:
        return self.prompt_ids(Conversation([self.user_turn(text)]))

    def prompt_ids(self, chat: Conversation | str) -> list[int]:
        """What generation feeds in. A string is plain text to go on from."""
        if isinstance(chat, str):
            return self.tokenizer.encode(self.one_bos(self.tokenizer.bos + chat))
        chat = chat.with_system(self.tokenizer.escape(self.system))
        return self.tokenizer.encode(self.render(chat, len(chat.messages), prompt=True))

    def mark_answers(self, chat: Conversation) -> list[Pieces]:
        """One text for the whole conversation, or several if the template rewrites its past."""
        chat = chat.with_system(self.tokenizer.escape(self.system))
        for turn in chat.messages:
            if turn["role"] == "assistant":  # The template adds the end token.
                turn["content"] = self.without_end(turn["content"])
        texts: list[Pieces] = []
        rendered = ""
        covered = ""  # what the pieces of the last text spell so far
        for index, turn in enumerate(chat.messages):
            if not is_trained(turn):
                continue
            rendered = self.render(chat, index + 1)
            prompt, answer = self.split_turn(chat, index, rendered)
            if not texts or not prompt.startswith(covered):
                texts.append([])
                covered = ""
            texts[-1] += [prompt[len(covered) :], answer]
            covered = prompt + answer
        if chat.tools and "tools" not in self.source:
            raise InputError("this chat template would drop its tools. Give one that renders them.")
        if not texts:
            return []

        # Every text ends in an untrained piece. For the last, that is the rest of the chat.
        for pieces in texts:
            pieces.append("")
        if chat.messages[-1]["role"] != "assistant":
            rendered = self.render(chat, len(chat.messages))
        if rendered.startswith(covered):
            texts[-1][-1] = rendered[len(covered) :]
        return texts

    def split_turn(self, chat: Conversation, index: int, text: str) -> tuple[str, str]:
        """The prompt for the answer at `index`, and that answer. `text` is rendered up to it."""
        prompt = self.render(chat, index, prompt=True) if index else None
        if prompt is not None and text.startswith(prompt):
            answer = text[len(prompt) :]
        else:
            # The template is not prefix-stable, so we see what it puts before a stand-in answer.
            marked = [*chat.messages[:index], {"role": "assistant", "content": MARK}]
            before = self.render(Conversation(marked, chat.tools), index + 1).partition(MARK)[0]
            before = os.path.commonprefix([before, text])
            if prompt is None:
                prompt = before
            if not prompt.endswith(" "):  # A space before the answer is then the answer's own.
                before = before.rstrip(" ")
            answer = text[len(before) :]
        calls = chat.messages[index].get("tool_calls")
        if calls:
            names = re.findall(r'"name": "([^"]*)"', json.dumps(calls, ensure_ascii=False))
            if not names or names[0] not in answer:
                raise InputError(
                    "it has tool calls, which this chat template does not render. Give a "
                    "--chat-template that does, or write the calls as text."
                )
        for end in (*self.ends, self.eos):
            if end in answer:
                return prompt, answer[: answer.rindex(end) + len(end)]
        # The template has no end token. We add one, or the model could never learn to stop.
        return prompt, answer.removesuffix(self.closing) + self.eos

    def portable_template(self) -> str:
        """One template that does it all, --system and --prompt-template too, for other tools."""
        steps = []
        source = self.source
        bos = self.tokenizer.bos
        if self.templates.prompt:
            around = self.templates.prompt.around_first_field()
            pieces = [json.dumps(piece, ensure_ascii=False) for piece in around]
            content = " ~ m.content ~ ".join(pieces)
            turn = f"{{'role': 'user', 'content': {content}}}"  # llama.cpp's Jinja has no dict()
            if bos and around[0].startswith(bos):
                source = source.removeprefix(BOS)
            steps.append(
                "{%- set new = namespace(turns=[]) %}{%- for m in messages %}"
                f"{{%- set m = {turn} if m.role == 'user' else m %}}"
                "{%- set new.turns = new.turns + [m] %}{%- endfor %}{%- set messages = new.turns %}"
            )
        if self.system:
            turn = json.dumps({"role": "system", "content": self.system}, ensure_ascii=False)
            steps.append(
                f"{{%- set messages = ([] if messages[0].role == 'system' else [{turn}]) "
                "+ messages %}"
            )
        return "".join(steps) + source


def is_trained(turn: Json) -> bool:
    says_something = turn["content"].strip() or turn.get("tool_calls")
    switched_off = turn.get("weight") in (0, "0")
    return turn["role"] == "assistant" and bool(says_something) and not switched_off


def readable(text: str) -> str:
    return text.replace(BREAK, "")
