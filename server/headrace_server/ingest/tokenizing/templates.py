"""Renders chat templates as `transformers` does, in Jinja's sandbox."""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.exceptions import SecurityError

from headrace.errors import JobError
from headrace_server.ingest.tokenizing.messages import Chat, ChatError
from headrace_server.ingest.tokenizing.sandbox import Budget, Sandbox

# Templates that print the date get this one. Today's would change the data between a run and its resumption.
FIXED_DATE = datetime.datetime(2025, 1, 1)
# These stand where `{% generation %}` and its end do. Unicode keeps such characters out of text, for just such use.
OPEN, CLOSE = "\ufdd0\ufdd1\ufdd2", "\ufdd0\ufdd1\ufdd3"
MARKS = re.compile(f"{OPEN}|{CLOSE}")
AFTER_MESSAGE = "_after_message"  # a variable that a template which `only_appends` writes after each message
CACHED_RENDERS, LARGEST_CACHED = 512, 2**14


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("marked"), [], [], body).set_lineno(line)

    def marked(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reads_its_output(template: nodes.Template) -> bool:
    """Once written, sealed text is a usual string, which a macro or a block could change or look into."""
    captures = template.find_all((nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.Block, nodes.Scope))
    calls = (own for own in template.find_all(nodes.CallBlock) if type(own.call.node) is not nodes.ExtensionAttribute)
    return any([*captures, *calls]) or any(loop.recursive for loop in template.find_all(nodes.For))


def _appending_loop(template: nodes.Template) -> nodes.For | None:
    """The loop over the messages, if it writes each without regard to later ones, and what follows it to any."""

    def names_in(*roots: nodes.Node) -> list[str]:
        return [own.name for root in roots for own in root.find_all(nodes.Name)]

    loops = list(template.find_all(nodes.For))
    if len(loops) != 1 or loops[0] not in template.body or loops[0].iter != nodes.Name("messages", "load"):
        return None
    end = template.body.index(loops[0]) + 1
    names, later = names_in(*template.body[:end]), names_in(*template.body[end:])
    first = nodes.Getitem(loops[0].iter, nodes.Const(0), "load")
    counters = [nodes.Getattr(nodes.Name("loop", "load"), own, "load") for own in ("first", "index", "index0")]
    uses = list(template.find_all((nodes.Getitem, nodes.Getattr)))
    looks_ahead = (names + later).count("messages") > 1 + uses.count(first) or "add_generation_prompt" in names
    looks_ahead |= (names + later).count("loop") > sum(map(uses.count, counters))
    has_state = {"namespace", "cycler", "joiner"}.intersection(names) or template.find((nodes.Break, nodes.Continue))  # type: ignore[arg-type]
    return None if looks_ahead or has_state or loops[0].test else loops[0]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": FIXED_DATE.strftime, **special_tokens}
        sandbox.globals[AFTER_MESSAGE] = ""
        try:
            tree = sandbox.parse(source)
            self.can_be_sealed = not _reads_its_output(tree)
            if loop := _appending_loop(tree):
                loop.body.append(nodes.Output([nodes.Name(AFTER_MESSAGE, "load", lineno=1)], lineno=1))
            self.only_appends = bool(loop)
            self._metered = sandbox.metered(tree)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise JobError(f"the chat template is not valid Jinja at line {line} ({error}); repair it") from None
        self.special_tokens = special_tokens
        self.has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._cached: dict[str, str | None] = {}

    def render(self, chat: Chat, budget: Budget | None = None, prompt: bool = False) -> str:
        """The text, with OPEN and CLOSE in it if the template has markers."""
        variables = {"documents": None, **(chat.variables or {})}
        variables |= {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompt}
        try:
            return self._metered(budget or budget_for(chat), variables)
        except SecurityError as error:
            raise JobError(f"the chat template does what the sandbox forbids ({error}); use another") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(f"is refused by the chat template ({str(error)[:300]}); correct its messages") from None

    def try_render(self, chat: Chat, budget: Budget | None = None, prompt: bool = False) -> str | None:
        """For a chat that was cut short or altered, which some templates refuse."""
        try:
            return self.render(chat, budget, prompt)
        except ChatError:
            return None

    def render_cached(self, chat: Chat) -> str | None:
        if (text := self._cached.get(key := repr(chat), key)) is key:
            text = self.try_render(chat, Budget.for_chat(len(chat.messages), len(key)))
            if len(self._cached) >= CACHED_RENDERS:
                self._cached.clear()
            if len(key) <= LARGEST_CACHED:
                self._cached[key] = text
        return text


def budget_for(chat: Chat) -> Budget:
    return Budget.for_chat(len(chat.messages), len(repr(chat)))
