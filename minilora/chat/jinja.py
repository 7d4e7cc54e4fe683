"""Runs a chat template, with the helpers that it expects, and within a budget.

A chat template is a program that comes with a model. Jinja's sandbox keeps it away from Python, but
lets it loop for ever, or double a string until memory is full. So each operation first pays for the
most that it could write.
"""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from operator import length_hint
from sys import getsizeof
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from minilora.chat.conversation import to_json
from minilora.errors import InputError

MAX_SOURCE = 2**20  # characters
MAX_OUTPUT = 2**25  # characters, twice what a row may have
BUDGET = 500_000_000  # characters handled in one render
STEP = 100  # A round of a loop, or an item of a list, costs as much as this many characters.
MAX_BITS = 3000  # of a number

# fmt: off
# These cost a step whatever they are given, and these a step for each item of a list.
INSTANT = {"length", "count", "first", "last", "default", "d", "attr", "startswith", "endswith"}
SHALLOW = {
    "list", "items", "reverse", "map", "dictsort", "sort", "unique",
    "select", "reject", "selectattr", "rejectattr",
}
# These can write an argument, or that many spaces, many times.
FORMATS = {"%", "format", "format_map"}
GROWING = {
    *FORMATS, "*", "join", "replace", "indent", "expandtabs", "wordwrap", "tojson",
    "center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes",
}
# fmt: on
FIELD_WIDTH = re.compile(r"[%:][^\d\s]{0,4}(\d{1,12})")  # as in %9s and {:>9}
DICT_ATTRIBUTES = frozenset(dir(dict))


class OverLimit(InputError):
    """The template does or writes more than any chat needs."""

    def __str__(self) -> str:
        return f"The chat template is past a limit: {self.args[0]}. Give another --chat-template."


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


class ChatTemplate(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    spent = 0  # in this render

    def __init__(self, source: str, today: datetime, tokens: dict[str, str]) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, GenerationTag],
            finalize=self.written,  # Jinja calls it on the value of each {{ }}.
        )
        self.source = source
        self.filters["tojson"] = to_json  # Jinja's own escapes HTML.
        self.filters = {name: self.paying(name, run) for name, run in self.filters.items()}
        self.filters |= {"_looped": self.looped, "_written": self.written}
        del self.globals["lipsum"]
        self.globals |= tokens | {
            "raise_exception": raise_exception,
            "strftime_now": today.strftime,
            "documents": None,
        }
        if len(source) > MAX_SOURCE:
            raise OverLimit("it is too long")
        try:
            self.template = self.from_string(self.parse_with_checks(source))
        except (RecursionError, MemoryError):
            raise OverLimit("it nests too deeply") from None
        except (TemplateError, SyntaxError, ValueError) as error:  # Python finds a stray break.
            raise InputError(
                f"The chat template is not valid Jinja (line {getattr(error, 'lineno', 1)}): "
                f"{error.args[0]} Fix it, or use --chat-template none."
            ) from None
        # Jinja copies the globals for every row, which is slow while they are a chain of maps.
        self.template.globals = dict(self.globals)

    def render(self, **variables: Any) -> str:
        self.spent = 0
        try:
            text = self.template.render(variables)
            text.encode()  # This fails on half of a surrogate pair, which is no character.
            return text
        except OverLimit:
            raise
        except RecursionError:
            raise OverLimit("it recurses too deeply") from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateRefuses(
                f"the chat template refuses these turns: {str(error)[:500].rstrip('.')}. Change "
                "the turns or --system, or give another --chat-template."
            ) from None

    def pay(self, characters: int, steps: int = 0) -> None:
        self.spent += characters + STEP * steps
        if characters > MAX_OUTPUT or self.spent > BUDGET:
            raise OverLimit("it does or writes far more than a chat needs")

    def size_of(self, value: Any) -> int:
        """About how long `value` is as text. A short list may hold one long text many times."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, Namespace):
            value = value._Namespace__attrs
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if not isinstance(value, list | tuple):
            return 8
        self.pay(0, len(value))
        return 8 + sum(map(self.size_of, value))

    def pay_for(self, operation: str, subject: Any, *arguments: Any) -> None:
        """The one rule: a result is at most its subject, and the widest argument in each place."""
        if operation in INSTANT or operation in SHALLOW:
            return self.pay(0, length_hint(subject) if operation in SHALLOW else 1)
        size = self.size_of(subject)
        self.pay(size)
        if operation not in GROWING:
            return
        widths = [abs(one) if isinstance(one, int) else self.size_of(one) for one in arguments]
        places = len(subject) if operation == "join" else size
        if operation == "replace":
            places = str(subject).count(str(arguments[0]))
        if operation in FORMATS:
            places = sum(map(str(subject).count, "%{"))
            widths += map(int, FIELD_WIDTH.findall(str(subject)))
        self.pay((places + 1) * max(widths, default=0))

    # The rest leads each kind of operation to that rule.

    def parse_with_checks(self, source: str) -> nodes.Template:
        """Jinja has no hook for loops and `~`, so filters are put into the parsed template."""

        def through(name: str, value: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = through("_looped", loop.iter)
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [through("_written", part) for part in joined.nodes]
        tree.set_environment(self)
        return tree

    def looped(self, items: Iterable[Any]) -> list[Any]:
        items = list(items)
        self.pay(0, len(items))
        return items

    def written(self, value: Any) -> Any:
        self.pay(self.size_of(value))
        return value

    def paying(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(run, "jinja_pass_arg"))  # Some filters take Jinja's context first.

        @wraps(run)
        def paid(*arguments: Any, **options: Any) -> Any:
            subject, *rest = arguments[first:]
            if name == "join":
                subject = list(subject)  # A generator has no size.
            self.pay_for(name, subject, *rest, *options.values())
            return run(*arguments[:first], subject, *rest, **options)

        return paid

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self.pay(0, steps=10)
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str) and method.__name__ == "join":
            arguments = (list(*arguments),)
            self.pay_for("join", *arguments, subject)
        elif isinstance(subject, str | int):
            self.pay_for(method.__name__, subject, *arguments, *options.values())
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # A sum is at most twice the limit, so it may pay afterwards.
            total = left + right
            self.pay(len(total) if isinstance(total, str) else getsizeof(total))
            return total
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1)
            if bits + right.bit_length() > MAX_BITS:
                raise OverLimit("it makes a number that is too large")
        elif isinstance(left, int):
            self.pay_for(operator, right, left)
        else:
            self.pay_for(operator, left, *(right if isinstance(right, tuple) else [right]))
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins the output of the template, and of each macro, through this."""
        kept = []
        size = 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > MAX_OUTPUT:
                break
        self.pay(size)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, and that failure is slow.
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        # Most templates ask for these in every turn, and they need none of the sandbox's checks.
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)
