"""Chat templates, with the settings and helpers that they expect."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from minilora.data.sandbox import OverLimit, Sandbox
from minilora.data.values import to_json
from minilora.errors import InputError
from minilora.system.disk import ESCAPED_HALF, HALF, HALF_A_PAIR, Json

MARK = "\ufdd2"  # stands in a turn's content, to see what the template puts around it

Render = Callable[[list[Json], bool], str]  # messages, and whether to invite an answer -> text


class TemplateRefuses(InputError):
    """The template raised an error for these turns. It may take them in another form."""


class GenerationTag(Extension):
    """{% generation %} marks answers for other trainers. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def over_limit(error: Exception) -> InputError:
    cause = error if isinstance(error, OverLimit) else "it nests or recurses too deeply"
    return InputError(f"The chat template is past a limit: {cause}. Give another --chat-template.")


class ChatTemplate:
    def __init__(self, source: str, today: datetime, tokens: dict[str, str]) -> None:
        self.source = source
        self.may_write_a_half = bool(ESCAPED_HALF.search(source))
        self.sandbox = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        self.sandbox.filters["tojson"] = to_json  # Jinja's own escapes HTML.
        self.sandbox.globals |= tokens | {"raise_exception": raise_exception, "documents": None}
        self.sandbox.globals["strftime_now"] = today.strftime
        try:
            self.template = self.sandbox.build(source)
        except (TemplateSyntaxError, SyntaxError, ValueError) as error:
            # Python finds some faults in the code that Jinja makes, such as a stray break.
            where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            cause = getattr(error, "message", None) or getattr(error, "msg", error)
            raise InputError(
                f"The chat template is not valid Jinja{where}: {str(cause).rstrip('.')}. "
                "Fix it, or use --chat-template none."
            ) from None
        except (OverLimit, RecursionError, MemoryError) as error:
            raise over_limit(error) from None
        # Jinja copies the globals for every row, which is slow while they are a chain of maps.
        self.template.globals = dict(self.template.globals)

    def render(self, **variables: Any) -> str:
        self.sandbox.steps = 0
        try:
            text = self.template.render(variables)
            if self.may_write_a_half and HALF.search(text):
                raise ValueError(HALF_A_PAIR)
            return text
        except (OverLimit, RecursionError) as error:
            raise over_limit(error) from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateRefuses(
                f"the chat template refuses these turns: {str(error)[:500].rstrip('.')}. Change "
                "the turns or --system, or give another --chat-template."
            ) from None
