"""Renders chat templates as `transformers` does, in Jinja's sandbox, and finds what the assistant wrote.

A template with `{% generation %}` says so itself. For the others, a turn runs from the end of the prompt that asks for
it to the end of the chat that stops with it. Some templates write a turn differently once others follow. There a
stand-in takes the turn's place, and the text around the stand-in shows where the turn lies.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.exceptions import SecurityError

from headrace.errors import JobError
from headrace_server.sources.tokenizing.messages import MAX_TEXT_CHARACTERS, ChatError, Message, too_long
from headrace_server.sources.tokenizing.sandbox import Budget, Sandbox

Span = tuple[int, int]

# Templates that print the date get this one. Today's would change the data between a run and its resumption.
FIXED_DATE = datetime.datetime(2025, 1, 1)

# Unicode keeps these characters out of text, for just such use.
_OPEN, _CLOSE, _STAND_IN = "\ufdd0\ufdd1\ufdd2", "\ufdd0\ufdd1\ufdd3", "\ufdd0\ufdd1\ufdd4"
_MARKS = re.compile(f"{_OPEN}|{_CLOSE}")
_WORDS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_QUESTION = {"role": "user", "content": "Hello"}
_UNCLEAR = (
    "has an assistant's turn that cannot be found in what the chat template writes; "
    "name a `chat_template` with {% generation %} markers, or set `train_on: all`"
)


class _Chat(NamedTuple):
    """What all renders of one chat share."""

    tools: Any = None
    budget: Budget = Budget()  # each render spends a copy


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("marked"), [], [], body).set_lineno(line)

    def marked(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(16)
def template_of(source: str, special_tokens: tuple[tuple[str, str], ...]) -> "ChatTemplate":
    return ChatTemplate(source, dict(special_tokens))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": FIXED_DATE.strftime, **special_tokens}
        try:
            self._metered = sandbox.metered(source)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise JobError(f"the chat template is not valid Jinja at line {line} ({error}); repair it") from None
        self._has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        asked = self._try([_QUESTION], _Chat())
        # Without a prompt, what heads the assistant's turn would pass for part of it.
        self._prompts = self._try([_QUESTION], _Chat(), prompt=True) != asked
        self._always_prompts = not self._prompts and not self._has_markers and self._ends_with_heading(asked or "")

    def trained(self, messages: list[Message], tools: Any, train_on: str) -> tuple[str, list[Span]]:
        """The chat's text, and the spans of it to train on."""
        chat = _Chat(tools, Budget.for_chat(len(messages), len(repr((messages, tools)))))
        marked = self._render(messages, chat)
        text = _MARKS.sub("", marked) if self._has_markers else marked
        if len(text) > MAX_TEXT_CHARACTERS:  # before it is rendered again for each turn
            raise ChatError(too_long(text))
        if train_on == "all":
            return text, [(0, len(text))]
        if self._always_prompts:
            raise JobError(
                "the chat template ends every chat with the assistant's heading, which would be trained on; name a "
                "`chat_template` that has the heading within {% if add_generation_prompt %}"
            )
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        # A weight of 0 is how OpenAI's format leaves a turn out.
        chosen = [at for at in turns if messages[at].get("weight", 1) != 0][-1 if train_on == "last" else 0 :]
        if not chosen:
            raise ChatError("has no turn of the assistant to train on; remove the row, or set `train_on: all`")
        if not self._has_markers:
            return text, [self._turn(messages, at, chat, text) for at in chosen]
        bounds = [mark.start() - len(_OPEN) * number for number, mark in enumerate(_MARKS.finditer(marked))]
        spans = list(zip(bounds[::2], bounds[1::2]))
        if len(chosen) == len(turns):
            return text, spans
        counts = {
            stop: self._render(messages[:stop], chat).count(_OPEN) for at in chosen for stop in (at, at + 1) if stop
        }
        return text, [span for at in chosen for span in spans[counts.get(at, 0) : counts[at + 1]]]

    def _ends_with_heading(self, asked: str) -> bool:
        """Whether a question ends ready for its answer, and an answer ends alike, but only if nothing follows it."""
        answered = [_QUESTION, {"role": "assistant", "content": _STAND_IN}]
        before, _, closing = (self._try(answered, _Chat()) or "").partition(_STAND_IN)
        between = (self._try([*answered, _QUESTION], _Chat()) or "").partition(_STAND_IN)[2]
        asked, closing = (each.rstrip().removesuffix("<think>").rstrip() for each in (asked, closing))
        ends_alike = bool(asked) and _WORDS.findall(asked)[-1:] == _WORDS.findall(closing)[-1:]
        return ends_alike and before.startswith(asked) and bool(between) and not between.startswith(closing)

    def _turn(self, messages: list[Message], at: int, chat: _Chat, text: str) -> Span:
        asking = self._try(messages[:at], chat, prompt=True) if at and self._prompts else None
        through = text if at == len(messages) - 1 else self._try(messages[: at + 1], chat)
        start = len(asking) if asking and text.startswith(asking) else None
        stop = len(through) if through and text.startswith(through) else None
        if start is None or stop is None:
            own_start, own_stop = self._turn_by_stand_in(messages, at, chat, text)
            start, stop = own_start if start is None else start, own_stop if stop is None else stop
        content = messages[at]["content"].rpartition("</think>")[2].strip()  # templates may drop old reasoning
        if start >= stop or (content not in text[start:stop] and not messages[at].get("tool_calls")):
            raise ChatError(_UNCLEAR)
        return start, stop

    def _turn_by_stand_in(self, messages: list[Message], at: int, chat: _Chat, text: str) -> Span:
        opening = [*messages[:at], {"role": "assistant", "content": _STAND_IN}]
        before, found, after = self._render([*opening, *messages[at + 1 :]], chat).partition(_STAND_IN)
        closing = self._render(opening, chat).partition(_STAND_IN)[2]
        # What ends the turn is what follows it both at the end of a chat and in the middle of one.
        pairs = zip(_WORDS.findall(closing), (word[0] for word in _WORDS.finditer(after)))
        ending = sum(len(word) for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if not found or not text.startswith(before) or not text.endswith(after[ending:]):
            raise ChatError(_UNCLEAR)
        return len(before), len(text) - len(after) + ending

    def _render(self, messages: list[Message], chat: _Chat, prompt: bool = False) -> str:
        try:
            return self._metered(
                chat.budget, messages=messages, tools=chat.tools, documents=None, add_generation_prompt=prompt
            )
        except SecurityError as error:
            raise JobError(f"the chat template does what the sandbox forbids ({error}); use another") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(f"is refused by the chat template ({str(error)[:300]}); correct its messages") from None

    def _try(self, messages: list[Message], chat: _Chat, prompt: bool = False) -> str | None:
        """Some templates refuse a chat that is cut short."""
        try:
            return self._render(messages, chat, prompt)
        except ChatError:
            return None
