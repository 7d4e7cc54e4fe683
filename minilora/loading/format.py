"""The options about text, and what an adapter recorded of them, turned into a Format."""

from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from minilora.data.built_in import LITERAL, NO_CHAT_FORMAT, choose_template, template_file
from minilora.data.chat import Format, Wording
from minilora.data.conversation import Shared
from minilora.data.dialects import Shape
from minilora.data.templates import Templates, parse_templates, unescape
from minilora.data.tokenizer import Tokenizer
from minilora.formats.run_folder import names
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.messages import chose, note


def row_templates(config: Config) -> Templates:
    return parse_templates(config.prompt_template, config.response_template, config.text_template)


def choose_format(
    config: Config,
    record: Json,
    tokenizer: Tokenizer,
    shapes: list[Shape],
    stops: list[int],
    chatting: bool,
    today: str | None,
    training: bool,
) -> Format:
    wording = Wording(
        templates=row_templates(config),
        system=config.system or "",
        answer_after=unescape(config.answer_after or ""),
        trusts_special_tokens=config.trust_special_tokens,
        today=datetime.fromisoformat(today or record.get("date") or date.today().isoformat()),
    )
    if wording.answer_after and shapes and not any(shape.text for shape in shapes):
        note("--answer-after is not used, since these rows are not plain text.")
    choice = config.chat_template
    no_roles = formats_without_roles(shapes, training and not any(wording.templates))
    is_the_adapters = record and choice == str(Path(str(config.adapter), names.FORMAT))
    if is_the_adapters and (template_file(choice) or "").endswith(no_roles):
        note("The adapter was trained on text with no roles, which chose no chat format.")
        choice = None
    source, reason = choose_template(
        choice,
        tokenizer,
        shapes,
        no_roles=no_roles,
        openers=possible_openers(tokenizer, wording),
        has_row_templates=any(wording.templates),
        has_system=bool(config.system),
        has_adapter=bool(config.adapter),
        chatting=chatting,
        opens_with_space=not config.old_tokens,
    )
    note(f"{'format':<14}{reason}")
    return Format(tokenizer, source, wording, stops, recorded_shared(config, record))


def formats_without_roles(shapes: list[Shape], training: bool) -> tuple[str, ...]:
    """The endings of the formats that would join these rows' turns together."""
    turns = [shape for shape in shapes if not shape.text]
    # Prompts and completions bring their own format, and so may a pair of answers to such a prompt.
    if training and any(shape.has_turns or shape.prompt != "prompt" for shape in turns):
        return NO_CHAT_FORMAT, LITERAL
    return (NO_CHAT_FORMAT,) if turns else ()


def possible_openers(tokenizer: Tokenizer, wording: Wording) -> list[str]:
    """The added tokens that a prompt can start with. A special one in a cell is only text."""
    prompt = wording.templates.prompt
    fixed_start = prompt.segments[0].literal if prompt else ""
    any_can = wording.trusts_special_tokens
    return [
        token
        for token in tokenizer.added
        if any_can or token not in tokenizer.special or fixed_start.startswith(token)
    ]


def recorded_shared(config: Config, record: Json) -> Shared:
    shared = Shared(**record.get("shared", {}))
    if config.system != record.get("settings", {}).get("system"):
        shared = replace(shared, system="")  # The user has given --system, and that wins.
    announce_shared(shared, "the adapter's training rows all had them")
    return shared


def announce_shared(shared: Shared, reason: str) -> None:
    parts = ["a system turn"] if shared.system else []
    if shared.tools:
        parts.append(f"{len(shared.tools)} tool{'s' * (len(shared.tools) > 1)}")
    if parts:
        chose("new prompts", f"get {' and '.join(parts)}", reason)
