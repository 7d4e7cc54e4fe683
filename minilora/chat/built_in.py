"""The Jinja that minilora writes: formats of its own, and any format as other programs need it."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from minilora.chat.conversation import Turn
from minilora.chat.format import REASONS, Format
from minilora.chat.jinja import ChatTemplate
from minilora.chat.messages import ANSWER, QUESTION, content_style
from minilora.chat.tokenizer import Tokenizer
from minilora.system.disk import Json

NAMED_FORMATS = ("model", "none", "tools")
BOS = "{{- bos_token }}"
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
# It goes before another template, and rewrites a chat with tools as one with only text in it.
TOOLS_TEMPLATE = Path(__file__).with_name("tools.jinja")

SPACE = "{{- ' ' }}"
SPACE_UNLESS = "{{- '' if messages[0].content.startswith((%s)) else ' ' }}"
FIND_SPACE_UNLESS = (
    r"""\{\{- '' if messages\[0\]\.content\.startswith\(\((" ", .*?)\)\) else ' ' \}\}"""
)
# llama.cpp's startswith() takes no tuple. A loop's `else` runs if its `if` lets nothing through.
SPACE_UNLESS_AS_A_LOOP = (
    r"{%- for start in [\1] if messages[0].content.startswith(start) %}"
    "{%- else %}{{- ' ' }}{%- endfor %}"
)


def literal(value: Any) -> str:
    """Jinja reads JSON, except that it has no null."""
    return json.dumps(value, ensure_ascii=False)


def space_unless(openers: list[str]) -> str:
    """A tokenizer that starts a text with a space puts none before a space or an added token."""
    return SPACE_UNLESS % ", ".join(map(literal, [" ", *openers]))


def with_tools(source: str, tokenizer: Tokenizer) -> str:
    tokens = {"bos_token": "", "eos_token": ""} | tokenizer.roles
    style = content_style(ChatTemplate(source, datetime.now(), tokens))
    has_system_turns = "Ss1" in style.attempt(Turn("system", "Ss1"), QUESTION, ANSWER)
    return (
        f"{{%- set has_system_turns = {literal(has_system_turns)} %}}\n"
        f"{{%- set takes_parts = {literal(style.parts)} %}}\n"
        f"{TOOLS_TEMPLATE.read_text('utf-8')}{source}"
    )


def export_template(form: Format) -> str:
    """The run's own template, after steps that add its prompt template, system turn and tools."""
    shared = form.shared
    steps = REASONS * shared.thinking
    source = form.source
    bos = form.tokenizer.bos
    if form.around_prompt:
        if bos and form.around_prompt[0].startswith(bos):
            source = source.removeprefix(BOS)
        content = " ~ m.content ~ ".join(map(literal, form.around_prompt))
        steps += (  # llama.cpp's Jinja has no dict().
            "{%- set new = namespace(turns=[]) %}{%- for m in messages %}"
            f"{{%- set m = {{'role': 'user', 'content': {content}}} if m.role == 'user' else m %}}"
            "{%- set new.turns = new.turns + [m] %}{%- endfor %}{%- set messages = new.turns %}"
        )
    system = shared.system or form.system
    if system:
        turn = literal({"role": "system", "content": system})
        steps += (
            f"{{%- set messages = ([] if messages[0].role == 'system' else [{turn}]) + messages %}}"
        )
    if shared.tools:
        steps += f"{{%- set null = none %}}{{%- set tools = tools or {literal(shared.tools)} %}}"
    switch = form.style.switch
    if switch and shared.thinking:
        steps += f"{{%- set {switch} = {switch} if {switch} is defined else true %}}"
    if "eos_token" in source and form.ends and form.ends[0] != form.eos:
        steps += f"{{%- set eos_token = {literal(form.eos)} %}}"  # as it was in training
    return steps + re.sub(FIND_SPACE_UNLESS, SPACE_UNLESS_AS_A_LOOP, source)


def export_settings(form: Format) -> Json:
    """What tokenizer_config.json must say for llama.cpp, which has a tokenizer of its own."""
    tokenizer = form.tokenizer
    # Beside a SentencePiece tokenizer.model, llama.cpp looks for new tokens only here.
    added = map(dict, tokenizer.added.values())
    settings: Json = {"added_tokens_decoder": {str(token.pop("id")): token for token in added}}
    # A GGUF file takes its stop token from here, and ignores a list in generation_config.json.
    if form.ends:
        settings["eos_token"] = form.ends[0]
    if form.is_plain_text:
        return settings  # Plain text comes with no template, so the tokenizer must start it.

    # The template writes the whole prompt, so the tokenizer must put no space or BOS before it.
    if tokenizer.needs_space:
        settings["add_prefix_space"] = False
    chat = form.style.attempt(QUESTION, ANSWER)
    if chat and not chat.startswith(tokenizer.bos):
        settings["add_bos_token"] = False
    return settings
