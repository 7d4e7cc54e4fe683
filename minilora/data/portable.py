"""A chat template and tokenizer settings that do all that a Format does, in other tools."""

import json
import re
from typing import Any

from minilora.data.built_in import BOS, NO_CHAT_FORMAT, REASONS
from minilora.data.chat import Format
from minilora.data.conversation import Conversation
from minilora.data.manner import ANSWER, QUESTION, attempt
from minilora.system.disk import Json

# This is how built_in.opening() writes a space, unless the text has one of several starts.
SPACE_UNLESS = re.compile(
    r"""\{\{- '' if messages\[0\]\.content\.startswith\(\((" ", .*?)\)\) else ' ' \}\}"""
)
# llama.cpp's startswith() takes no tuple. A loop's `else` runs if its `if` lets nothing through.
SPACE_UNLESS_AS_A_LOOP = (
    r"{%- for start in [\1] if messages[0].content.startswith(start) %}"
    "{%- else %}{{- ' ' }}{%- endfor %}"
)


def portable_template(form: Format) -> str:
    """The run's own template, after steps that add its prompt template, system turn and tools."""
    steps = [REASONS] * form.shared.thinking
    source = form.source
    bos = form.tokenizer.bos
    prompt_template = form.wording.templates.prompt
    if prompt_template:
        around = prompt_template.around_first_field()
        content = " ~ m.content ~ ".join(map(literal, around))
        turn = f"{{'role': 'user', 'content': {content}}}"  # llama.cpp's Jinja has no dict()
        if bos and around[0].startswith(bos):
            source = source.removeprefix(BOS)
        steps.append(
            "{%- set new = namespace(turns=[]) %}{%- for m in messages %}"
            f"{{%- set m = {turn} if m.role == 'user' else m %}}"
            "{%- set new.turns = new.turns + [m] %}{%- endfor %}{%- set messages = new.turns %}"
        )
    system = form.shared.system or form.wording.system
    if system:
        turn = literal({"role": "system", "content": system})
        steps.append(
            f"{{%- set messages = ([] if messages[0].role == 'system' else [{turn}]) + messages %}}"
        )
    if form.shared.tools:
        steps.append(
            f"{{%- set null = none %}}{{%- set tools = tools or {literal(form.shared.tools)} %}}"
        )
    for name in form.manner.switch if form.shared.thinking else ():
        steps.append(f"{{%- set {name} = {name} if {name} is defined else true %}}")
    if "eos_token" in source and portable_eos(form) != form.eos:
        steps.append(f"{{%- set eos_token = {literal(form.eos)} %}}")  # as it was in training
    return "".join(steps) + SPACE_UNLESS.sub(SPACE_UNLESS_AS_A_LOOP, source)


def portable_eos(form: Format) -> str:
    """The token that ends an answer. It need not be the one that the base calls its EOS."""
    return form.ends[0] if form.ends else form.eos


def portable_settings(form: Format) -> Json:
    """What tokenizer_config.json must say for llama.cpp, which has a tokenizer of its own."""
    tokenizer = form.tokenizer
    # Beside a SentencePiece tokenizer.model, llama.cpp looks for new tokens only here.
    added = {}
    for token in tokenizer.spec["added_tokens"]:
        added[str(token["id"])] = {key: value for key, value in token.items() if key != "id"}
    settings: Json = {"added_tokens_decoder": added}
    # A GGUF file takes its stop token from here, and ignores a list in generation_config.json.
    if form.ends:
        settings["eos_token"] = portable_eos(form)
    if form.source.endswith(NO_CHAT_FORMAT):
        return settings  # Plain text comes with no template, so the tokenizer must start it.

    # The template writes the whole prompt, so the tokenizer must put no space or BOS before it.
    if tokenizer.needs_space:
        settings["add_prefix_space"] = False
    chat = attempt(form.template, form.manner, Conversation([QUESTION, ANSWER]))
    if chat and not chat.startswith(tokenizer.bos):
        settings["add_bos_token"] = False
    return settings


def literal(value: Any) -> str:
    """Jinja reads JSON, except that it has no null."""
    return json.dumps(value, ensure_ascii=False)
