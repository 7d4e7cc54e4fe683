"""The formats that need no template of the model's, and which format a run gets."""

import json
from datetime import datetime
from pathlib import Path

from minilora.data.conversation import Conversation, Turn
from minilora.data.dialects import Shape
from minilora.data.jinja import ChatTemplate
from minilora.data.manner import ANSWER, QUESTION, attempt, with_content
from minilora.data.tokenizer import Tokenizer
from minilora.errors import InputError, did_you_mean
from minilora.system.disk import read_text
from minilora.system.messages import note

NAMED_FORMATS = ("model", "none", "tools")
BOS = "{{- bos_token }}"
# The turns one after another, for rows that bring their own format.
LITERAL = r"""{%- for m in messages %}
{{- m.content + {'system': '\n\n', 'assistant': eos_token}.get(m.role, '') }}
{%- endfor %}"""
# This ends the format of a run on plain text, so that a later run on chats knows to choose anew.
NO_CHAT_FORMAT = "{#- trained on plain text #}"
REASONS = "{#- trained to reason #}"  # In a merged template, this gives its answers more room.
# For a model with no template of its own.
PLAIN = r"""{%- for m in messages %}
{{- '' if loop.first else '\n\n' }}{{ '### ' + m.role.capitalize() + ':\n' + m.content }}
{{- eos_token if m.role == 'assistant' else '' }}
{%- endfor %}
{{- '\n\n### Assistant:\n' if add_generation_prompt else '' }}"""
# It goes before another template, and rewrites a chat with tools as one with only text in it.
TOOLS = Path(__file__).with_name("tools.jinja")


def template_file(choice: str | None) -> str | None:
    if choice is None or choice in NAMED_FORMATS:
        return None
    if not Path(choice).expanduser().is_file():
        raise InputError(
            f"--chat-template {choice} is no file. {did_you_mean(choice, NAMED_FORMATS)}"
            "Give model, none, tools or a Jinja file."
        )
    return read_text(Path(choice).expanduser())


def opening(tokenizer: Tokenizer, openers: list[str] | None = None) -> str:
    """BOS, and the space that the tokenizer would itself put before a text with no BOS.

    It puts none before a space or an added token. `openers` are those that may come first.
    """
    if not tokenizer.needs_space:
        return BOS if tokenizer.bos else ""
    if openers is None:
        return BOS + "{{- ' ' }}"
    spellings = ", ".join(json.dumps(text, ensure_ascii=False) for text in [" ", *openers])
    return BOS + f"{{{{- '' if messages[0].content.startswith(({spellings})) else ' ' }}}}"


def choose_template(
    choice: str | None,
    tokenizer: Tokenizer,
    shapes: list[Shape],
    *,
    no_roles: tuple[str, ...],
    openers: list[str],
    has_row_templates: bool,
    has_system: bool,
    has_adapter: bool,
    chatting: bool,
    opens_with_space: bool,
) -> tuple[str, str]:
    """The template's source and the reason, for data of these shapes or for a live chat."""
    literal = opening(tokenizer, openers) + LITERAL
    plain = opening(tokenizer) + PLAIN
    if not opens_with_space:
        literal = BOS * bool(tokenizer.bos) + LITERAL
        plain = BOS * bool(tokenizer.bos) + PLAIN
    own = tokenizer.chat_template
    file = template_file(choice)
    has_turns = any(not shape.text for shape in shapes)
    if own and own.endswith((NO_CHAT_FORMAT, LITERAL) if choice == "tools" else no_roles):
        note("This model was trained on text with no roles, which chose no chat format.")
        own = tokenizer.original_template

    if choice == "model" and not own:
        raise InputError("--chat-template model: this model has none. Give none or a Jinja file.")
    if shapes and not has_turns and not has_adapter:
        if has_system or choice not in (None, "none"):
            note("Plain text has no turns, so --system and --chat-template do not touch it.")
        return literal + NO_CHAT_FORMAT, "plain text, then EOS"
    if file is not None:
        return file, f"the chat template in {choice}"
    if choice == "tools":
        turns = "the model's own turns" if own else "### User / ### Assistant turns"
        return with_tools(own or plain, tokenizer), f"built-in tools and reasoning, in {turns}"
    if own and (choice == "model" or (choice is None and not has_row_templates)):
        return own, "the model's own chat template"
    if has_row_templates:
        return literal, "the text as it is, then EOS; an explicit template is the whole text"
    why = "set by --chat-template" if choice else "the model has no chat template"
    if not chatting and all(shape.literal for shape in shapes):
        return literal, f"the text as it is, then EOS; {why}"
    return plain, f"built-in ### User / ### Assistant turns, ending in EOS; {why}"


def with_tools(source: str, tokenizer: Tokenizer) -> str:
    tokens = {"bos_token": "", "eos_token": ""} | tokenizer.roles
    template = ChatTemplate(source, datetime.now(), tokens)
    chat = Conversation([Turn("system", "Ss1"), QUESTION, ANSWER])
    manner = with_content(template)
    settings = {
        "has_system_turns": "Ss1" in attempt(template, manner, chat),
        "takes_parts": manner.parts,
    }
    lines = [f"{{%- set {name} = {json.dumps(value)} %}}\n" for name, value in settings.items()]
    return "".join(lines) + TOOLS.read_text(encoding="utf-8") + source
