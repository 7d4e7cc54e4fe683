"""The options about text, and what an adapter recorded of them -> a tokenizer and a format."""

import re
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from minilora.chat.built_in import (
    BOS,
    LITERAL,
    NAMED_FORMATS,
    PLAIN,
    SPACE,
    space_unless,
    with_tools,
)
from minilora.chat.conversation import Shared
from minilora.chat.format import NO_CHAT_FORMAT, Format
from minilora.chat.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from minilora.data.dialects import Shape
from minilora.data.rows import RowTemplate, Templates, unescape
from minilora.errors import InputError
from minilora.files import names
from minilora.options.config import Config
from minilora.system.disk import Json, optional_json, read_text
from minilora.system.hub import SMALL_FILES, download
from minilora.system.terminal import chose, note


def choose_tokenizer(
    config: Config, folder: Path, record: Json, model_vocab: int
) -> tuple[Tokenizer, range, bool]:
    """The tokenizer, its ids that are new to the base in `folder`, and whether it differs."""
    other = None
    # A tokenizer beside one of our adapters may be that of a merge, or the user's.
    may_bring_one = record.get("brings_tokenizer", True)
    if config.tokenizer:
        chose("tokenizer", config.tokenizer, "set by --tokenizer")
        other = download(config.tokenizer, None, SMALL_FILES)
    elif config.adapter and may_bring_one and has_tokenizer(Path(config.adapter)):
        chose("tokenizer", config.adapter, "the adapter brings its own")
        other = Path(config.adapter)
    tokenizer = load_tokenizer(other or folder)
    if not other and not config.add_tokens:
        return tokenizer, range(0), False

    base_size = size_of_base_tokenizer(folder, tokenizer) if other else tokenizer.size
    known = min(model_vocab, base_size or model_vocab)
    is_ours = record and not config.tokenizer
    if is_ours and other:  # The template file beside it is for servers, and has the whole format.
        settings = optional_json(other / "tokenizer_config.json")
        tokenizer.chat_template = settings.get("chat_template")
    template = template_file(config.chat_template) or tokenizer.chat_template or ""
    if not is_ours:  # For ours, this was done when it was saved.
        tokenizer = with_sayable_tokens(tokenizer, template, known)
    if config.add_tokens:
        # A token that the chat template writes is structure, so no turn may forge it.
        special = [token for token in config.add_tokens if token in template]
        tokenizer = tokenizer.extended(config.add_tokens, special)
    return tokenizer, range(known, tokenizer.size), True


def size_of_base_tokenizer(folder: Path, replacement: Tokenizer) -> int | None:
    try:
        own = load_tokenizer(folder)
    except InputError:  # That it is unusable may be the very reason why another is given.
        return None
    moved = own.vocab.items() - replacement.vocab.items()
    if moved:
        note(f"Warning: {len(moved):,} of the model's tokens have other ids in this one.")
    return own.size


def with_sayable_tokens(tokenizer: Tokenizer, template: str, first_new_id: int) -> Tokenizer:
    """A new special token that is no part of the format was added for the rows to use."""
    structure = template + " ".join(tokenizer.roles.values())
    for token, number in tokenizer.special.items():
        # A template may put a token together from the name of a role.
        names_a_role = re.search("(?i)system|user|assistant", token)
        if number >= first_new_id and token not in structure and not names_a_role:
            chose("new token", token, "the format does not use it, so a turn may say it")
            tokenizer.added[token]["special"] = False
    return replace(tokenizer)  # This builds it again, with those changes.


def row_templates(config: Config) -> Templates:
    texts = (config.prompt_template, config.response_template, config.text_template)
    if config.text_template and any(texts[:2]):
        raise InputError("--text-template is the whole row. Drop it, or the other templates.")
    return Templates(*(RowTemplate(text) if text else None for text in texts))


def template_file(choice: str | None) -> str:
    """The text of the file that --chat-template names, if it names one."""
    if choice is None or choice in NAMED_FORMATS:
        return ""
    path = Path(choice).expanduser()
    if not path.is_file():
        raise InputError(f"--chat-template {choice} is no file. Give one, or model, none or tools.")
    return read_text(path)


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
    """For data of these `shapes`, or for a live chat. `record` is the adapter's minilora.json."""
    source, reason = choose_template(config, tokenizer, shapes, chatting, training)
    note(f"format        {reason}")

    shared = Shared(**record.get("shared", {}))
    if config.system != record.get("settings", {}).get("system"):
        shared = replace(shared, system="")  # The user has given --system, and that wins.
    announce_shared(shared, "the adapter's training rows all had them")
    prompt = row_templates(config).prompt
    return Format(
        tokenizer,
        source,
        stops,
        datetime.fromisoformat(today or record.get("date") or str(date.today())),
        shared,
        config.system or "",
        prompt.around_first_field() if prompt else [],
        unescape(config.answer_after or ""),
        config.trust_special_tokens,
    )


def choose_template(
    config: Config,
    tokenizer: Tokenizer,
    shapes: list[Shape],
    chatting: bool,
    training: bool,
) -> tuple[str, str]:
    """The template's source, and the reason."""
    templates = row_templates(config)
    choice = config.chat_template
    file = template_file(choice)
    own = tokenizer.chat_template

    # A format with no roles, which an earlier run left, would join these rows' turns together.
    with_turns = [shape for shape in shapes if not shape.text]
    no_roles: tuple[str, ...] = (NO_CHAT_FORMAT,) if with_turns else ()
    # Prompts and completions bring their own format, and so may a pair of answers to such a prompt.
    need_roles = any(shape.has_turns or shape.prompt != "prompt" for shape in with_turns)
    if choice == "tools" or (need_roles and training and not any(templates)):
        no_roles = (NO_CHAT_FORMAT, LITERAL)
    is_the_adapters = choice == str(Path(str(config.adapter), names.FORMAT))
    if is_the_adapters and file.endswith(no_roles):
        note("The adapter was trained on text with no roles, which chose no chat format.")
        choice = None
    if own and own.endswith(no_roles):
        note("This model was trained on text with no roles, which chose no chat format.")
        own = tokenizer.original_template

    # With BOS before it, a text lacks the space that some tokenizers start one with.
    bos = BOS * bool(tokenizer.bos)
    literal = bos + LITERAL
    plain = bos + PLAIN
    if tokenizer.needs_space and not config.old_tokens:
        fixed_start, _ = templates.prompt.segments[0] if templates.prompt else ("", [])
        openers = [  # A special token in a cell is only text, so no prompt starts with that.
            token
            for token in tokenizer.added
            if config.trust_special_tokens
            or token not in tokenizer.special
            or fixed_start.startswith(token)
        ]
        literal = BOS + space_unless(openers) + LITERAL
        plain = BOS + SPACE + PLAIN

    if choice == "model" and not own:
        raise InputError("--chat-template model: this model has none. Give none or a Jinja file.")
    if shapes and not with_turns and not config.adapter:
        return literal + NO_CHAT_FORMAT, "plain text, then EOS; it has no turns, so no system turn"
    if choice not in (None, *NAMED_FORMATS):
        return file, f"the chat template in {choice}"
    if choice == "tools":
        return with_tools(own or plain, tokenizer), "built-in tools and reasoning, in plain turns"
    if own and (choice == "model" or not (choice or any(templates))):
        return own, "the model's own chat template"
    if any(templates):
        return literal, "the text as it is, then EOS; an explicit template is the whole text"
    why = "set by --chat-template" if choice else "the model has no chat template"
    if not chatting and all(shape.literal for shape in shapes):
        return literal, f"the text as it is, then EOS; {why}"
    return plain, f"built-in ### User / ### Assistant turns, ending in EOS; {why}"


def announce_shared(shared: Shared, reason: str) -> None:
    if shared.system or shared.tools:
        chose("new prompts", "get the same system turn and tools", reason)
