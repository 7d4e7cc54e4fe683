"""Chat templates, run in Jinja's sandbox with the settings and helpers that they expect."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minilora.errors import InputError


class GenerationTag(Extension):
    """{% generation %} marks answers for other trainers. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def compile_template(source: str, today: datetime, tokens: dict[str, str]) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= tokens | {"raise_exception": raise_exception, "documents": None}
    environment.globals["strftime_now"] = today.strftime
    try:
        template = environment.from_string(source)
    except TemplateSyntaxError as error:
        raise InputError(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message} "
            "Fix it, or use --chat-template none."
        ) from None
    template.globals = dict(template.globals)  # Jinja copies its chain of maps for every row
    return template
