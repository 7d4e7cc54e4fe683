"""Jinja's sandbox, with limits on how much a template may do and write.

A chat template is a program that comes with a model. Jinja keeps it away from Python, but lets it
loop for ever or double a string until memory is full. Here each render has a budget of steps.
"""

import re
from collections.abc import Callable, Iterable, Sized
from functools import wraps
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SOURCE = 2**20  # characters
MAX_OUTPUT = 2**25  # characters, twice what a row may have
MAX_STEPS = 5_000_000  # One is a round of a loop, or 100 characters handled.
CHARACTERS_IN_A_STEP = 100
STEPS_IN_A_CALL = 10
MAX_DIGITS = 1000

# These can make far more than they are given, so their result is estimated before it is made.
PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
PER_LINE = {"indent", "expandtabs", "wordwrap", "tojson"}
# These take a step whatever they are given, and these a step for each item of a list.
INSTANT = {"length", "count", "first", "last", "default", "d", "attr", "startswith", "endswith"}
SHALLOW = {
    *("list", "items", "reverse", "map", "dictsort", "sort", "unique"),
    *("select", "reject", "selectattr", "rejectattr"),
}
DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_POSITIONS = frozenset(["first", "last", "index", "index0"])


class OverLimit(Exception):
    """The template does or writes more than any chat needs."""


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])
    steps = 0  # in this render

    def build(self, source: str) -> Template:
        if len(source) > MAX_SOURCE:
            raise OverLimit(f"it is longer than {MAX_SOURCE:,} characters")
        del self.globals["lipsum"]
        self.filters = {name: self.guarded(name, run) for name, run in self.filters.items()}
        self.filters |= {"_loop": self.loop, "_made": self.made, "_shown": self.shown}
        tree = AddChecks().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise OverLimit(f"it takes more than {MAX_STEPS:,} steps")

    def reserve(self, size: int) -> None:
        if size > MAX_OUTPUT:
            raise OverLimit(f"it writes more than {MAX_OUTPUT:,} characters")
        self.spend(size // CHARACTERS_IN_A_STEP)

    def loop(self, items: Iterable[Any]) -> Iterable[Any]:
        if not isinstance(items, Sized):
            items = list(items)
        self.spend(len(items))
        return items

    def made(self, value: Any) -> Any:
        if isinstance(value, str):
            if len(value) >= CHARACTERS_IN_A_STEP:
                self.reserve(len(value))
        elif isinstance(value, list | tuple):
            self.reserve(8 * len(value))
        return value

    def shown(self, value: Any) -> Any:
        """`value` is about to be written out. A list may hold one long text many times over."""
        if not isinstance(value, str):
            self.size_of(value)
        elif len(value) >= CHARACTERS_IN_A_STEP:
            self.reserve(len(value))
        return value

    def size_of(self, value: Any) -> int:
        size = 0
        waiting = [value]
        while waiting and size <= MAX_OUTPUT:
            item = waiting.pop()
            size += len(item) + 1 if isinstance(item, str) else 8
            if isinstance(item, Namespace):
                item = item._Namespace__attrs
            if isinstance(item, dict | list | tuple):
                self.spend(len(item))
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
        self.reserve(size)
        return size

    def check_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        if name in SHALLOW or name in INSTANT:
            self.spend(len(subject) if isinstance(subject, Sized) and name in SHALLOW else 1)
            return
        size = len(subject) if isinstance(subject, str) else self.size_of(subject)
        widths = [abs(argument) for argument in arguments if isinstance(argument, int)]
        texts = [argument for argument in arguments if isinstance(argument, str)]
        if name in PADDING:
            size += max(widths, default=0)
        elif name in PER_LINE:
            lines = size // 8 if name == "tojson" else str(subject).count("\n") + 1
            size += lines * max([*widths, *map(len, texts)], default=0)
        elif name == "replace" and len(texts) > 1:
            size += str(subject).count(texts[0]) * len(texts[1])
        elif name == "join" and isinstance(subject, Sized):
            size += len(subject) * sum(map(len, texts))
        elif name == "format":
            size += self.size_of_fields(str(subject), arguments)
        self.reserve(size)

    def size_of_fields(self, pattern: str, arguments: Any) -> int:
        """A field may be padded to a width that the pattern, or an argument, names."""
        widths = [int(digits[:12]) for digits in re.findall(r"[%:][^\d\s]{0,4}(\d+)", pattern)]
        if re.search(r"%.?\*|:[^}]*\{", pattern):
            widths += [abs(argument) for argument in arguments if isinstance(argument, int)]
        fields = pattern.count("%") + pattern.count("{")
        return sum(widths) + fields * self.size_of(arguments)

    def guarded(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        skipped = int(hasattr(run, "jinja_pass_arg"))  # Some filters take Jinja's context first.

        @wraps(run)
        def checked(*arguments: Any, **options: Any) -> Any:
            subject, *rest = arguments[skipped:]
            if name == "join":
                subject = list(subject)
            self.check_call(name, subject, [*rest, *options.values()])
            return run(*arguments[:skipped], subject, *rest, **options)

        return checked

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self.spend(STEPS_IN_A_CALL)
        # The sandbox wraps str.format in a function of its own.
        method = getattr(function, "__wrapped__", function)
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str) and method.__name__ == "join" and arguments:
            arguments = (list(arguments[0]),)
            self.check_call("join", arguments[0], [subject])
        elif isinstance(subject, str | int):
            self.check_call(method.__name__, subject, [*arguments, *options.values()])
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            self.reserve(self.size_of_fields(left, right if isinstance(right, tuple) else [right]))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits + right.bit_length() > 3 * MAX_DIGITS:
                raise OverLimit(f"it makes a number of over {MAX_DIGITS:,} digits")
        elif operator == "*" and isinstance(right, int):
            self.reserve(self.size_of(left) * max(right, 0))
        elif operator == "*" and isinstance(left, int):
            self.reserve(self.size_of(right) * max(left, 0))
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
        self.reserve(size)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, and that failure is slow.
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        # Most templates ask for these in every turn, and they need none of the sandbox's checks.
        if type(obj) is LoopContext and attribute in LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class AddChecks(NodeTransformer):
    """Rewrites a parsed template, so that its loops, sums and output go through the sandbox."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = through("_loop", node.iter)
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        # In `a + "b" + c`, adding a constant can make little, so the check of the whole covers it.
        inner = getattr(node.left, "node", None) if is_check(node.left) else None
        if isinstance(inner, nodes.Add) and isinstance(inner.right, nodes.Const):
            node.left = inner
        return through("_made", node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [through("_shown", part) for part in node.nodes]
        return through("_made", node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        for index, part in enumerate(node.nodes):
            if not isinstance(part, nodes.TemplateData | nodes.Const):
                node.nodes[index] = through("_shown", part)
        return node


def is_check(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name == "_made"


def through(name: str, value: Any) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)
