"""Jinja's sandbox keeps a template from Python. This one also gives each render a budget of size and of steps.

Every value is charged by its size once it is made. Operations that can make a huge one are charged beforehand.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from headrace_server.ingest.tokenizing.sealed import Sealed, placeholder_of

BASE_SIZE, BASE_STEPS = 2**20, 100_000
# Making a value costs steps by its size, so the steps also bound all that a render holds at once.
SIZE_PER_STEP = 256
MOST_EXPONENT = 64

_TAKE_A_WIDTH = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes", "tojson"}
_FIELDS = re.compile(r"%(?:\([^()]*\))?([-+#\d .*]*)|:([^{}:]*[{}])")


@dataclass
class Budget:
    size: int = BASE_SIZE  # of one value
    steps: int = BASE_STEPS

    @classmethod
    def for_chat(cls, messages: int, characters: int) -> "Budget":
        """Real templates compare each message with every other, and copy the text so far for each."""
        return cls(BASE_SIZE + 8 * characters, BASE_STEPS + characters + messages * (16 * messages + characters // 16))

    def spend(self, size: int) -> None:
        self.steps -= 1 + size // SIZE_PER_STEP
        if size > self.size:
            raise SecurityError(f"it makes a value of size {size:,}, above the limit of {self.size:,} for this chat")
        if self.steps < 0:
            raise SecurityError("it takes too many steps for this chat")


_budget: ContextVar[Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def metered(self, tree: nodes.Template) -> Callable[[Budget, dict[str, Any]], str]:
        """Gives a function that takes a budget and the template's variables. An environment serves one template."""
        del self.globals["lipsum"]
        self.filters = {name: _metered_filter(name, own) for name, own in self.filters.items()}
        # A filter that takes the context is never worked out ahead, by the compiler.
        self.filters["charged"] = jinja2.pass_context(lambda _, value: _charged(value))
        self.filters["written"] = jinja2.pass_context(lambda _, value: _charged(_written(value)))
        self.filters["stepped"] = jinja2.pass_context(lambda _, values: _stepped(values))
        _budget.set(Budget())
        template = self.from_string(_Meter().visit(tree).set_environment(self))

        def render(budget: Budget, variables: dict[str, Any]) -> str:
            _budget.set(Budget(budget.size, budget.steps))
            return str(_charged(template.render(variables)))

        return render

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # most of what a template does
            return _charged(left + right)
        if operator == "**" and max(abs(left), abs(right)) > MOST_EXPONENT:
            raise SecurityError("`**` would give too large a result")
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _budget.get().spend(max(0, count) * _size_of_items(repeated))
        if operator == "%" and isinstance(left, str):
            _budget.get().spend(_estimated_growth("format", [left, *(right if isinstance(right, tuple) else [right])]))
        return _charged(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(owner := getattr(method, "__self__", None), str | bytes | int):
            if method.__name__ == "join" and arguments:
                arguments = (list(arguments[0]), *arguments[1:])
            _budget.get().spend(_estimated_growth(method.__name__, [owner, *arguments, *named.values()]))
        return _charged(super().call(context, function, *arguments, **named))


class _Meter(NodeTransformer):
    """Adds the filters that count what the sandbox has no hook for: loops, `~` and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("stepped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("written", each) for each in node.nodes]
        return _through("charged", node) if isinstance(node, nodes.Concat) else node


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets Jinja's state before its value

    @functools.wraps(function)
    def metered(*arguments: Any, **named: Any) -> Any:
        if name == "join":
            arguments = (*arguments[:first], list(arguments[first]), *arguments[first + 1 :])
        _budget.get().spend(_estimated_growth(name, [*arguments[first:], *named.values()]))
        return _charged(function(*arguments, **named))

    return metered


def _estimated_growth(name: str, arguments: Sequence[Any]) -> int:
    """About how much a filter or a method adds to its value, which is the first argument."""
    value, *others = arguments
    widest = max((abs(each) for each in others if isinstance(each, int)), default=0)
    longest = max((len(each) for each in others if isinstance(each, str)), default=0)
    if name in _TAKE_A_WIDTH:
        return widest
    if name == "join":
        glue, items = (longest, value) if isinstance(value, list) else (len(value), others[0])
        return glue * len(items) + _size_of_items(items)
    if not isinstance(value, str):
        return 0
    if name == "replace" and len(others) > 1:
        return value.count(str(others[0])) * len(str(others[1]))
    if name in ("indent", "expandtabs"):
        return (value.count("\n" if name == "indent" else "\t") + 1) * max(widest, longest)
    if name in ("format", "format_map"):
        fields = " ".join(map("".join, _FIELDS.findall(value)))
        stated = sum(int(width[:18]) for width in re.findall(r"[1-9]\d*", fields))
        return stated + widest * len(re.findall("[*{]", fields))
    return 0


def _size(value: Any) -> int:
    if type(value) is Sealed:
        return len(placeholder_of(value))
    if isinstance(value, (str, bytes, list, tuple, range)):
        return len(value)
    return value.bit_length() if isinstance(value, int) else 0


def _size_of_items(value: Any) -> int:
    return _size(value) + (sum(map(_size, value)) if isinstance(value, list | tuple) else 0)


def _written(value: Any) -> Any:
    return placeholder_of(value) if type(value) is Sealed else value


def _charged(value: Any) -> Any:
    _budget.get().spend(len(value) if type(value) is str else _size(value))
    return value


def _stepped(values: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for value in values:
        budget.spend(0)
        yield value
