"""Renders plain chats without running the template for each. Those with the same roles share one layout.

A chat is plain if its messages have only a usual role and a text. A layout is made by rendering sealed texts, and only
where chats.py would find no fault and would need none of its remedies. So both give the same text and spans.
"""

import functools
import itertools
import re
from operator import itemgetter
from typing import NamedTuple

from headrace.errors import JobError
from headrace_server.core.lru import SizedLruCache
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing.messages import PLAIN_ROLES, Chat, ChatError, Message, too_long
from headrace_server.ingest.tokenizing.sandbox import Budget
from headrace_server.ingest.tokenizing.sealed import Opened, Sealed
from headrace_server.ingest.tokenizing.templates import AFTER_MESSAGE, MARKS, ChatTemplate
from headrace_server.ingest.tokenizing.turns import Span, TurnFinder

KEPT_BYTES = 64 * 2**20
_WHOLE, _TRIMMED, _END = "\ufdd0\ufdd6", "\ufdd0\ufdd7", "\ufdd0\ufdd9"
_PLACEHOLDER = re.compile(rf"({_WHOLE}|{_TRIMMED})(\d+)\ufdd8")
_KEYS = {("role", "content"), ("content", "role")}
_ROLES = {role[0]: role for role in PLAIN_ROLES}
_role_of, _content_of = itemgetter("role"), itemgetter("content")

_kept = SizedLruCache(KEPT_BYTES, worth_keeping=0)


class Layout(NamedTuple):
    between: list[str]  # what the template writes before each message's text, and after the last
    trims: bool
    turns: list[tuple[int, int, int]]  # each trained message, with how far its span reaches before and after its text
    token_counts: list[int]


class Layouts:
    def __init__(self, template: ChatTemplate, turns: TurnFinder, bounding_tokens: tuple[str, ...]) -> None:
        self._template, self._turns = template, turns
        self._tokens = (*bounding_tokens, "</think>", _WHOLE[0])  # a text that has one of these is not plain

    def render(self, chat: Chat, recipe: ChatRecipe) -> tuple[str, list[Span]] | None:
        messages = chat.messages
        if chat.tools or chat.variables or recipe.eos or not self._template.can_be_sealed:
            return None
        if len(keys := set(map(tuple, messages))) > 1 or not keys <= _KEYS:
            return None
        roles, texts = list(map(_role_of, messages)), list(map(_content_of, messages))
        if not PLAIN_ROLES.issuperset(roles) or set(map(type, texts)) != {str} or not all(map(str.strip, texts)):
            return None
        if sum(map(len, texts)) > SIZES.max_text_characters:
            return None
        shape = "".join(map(itemgetter(0), roles)), keys.pop(), recipe.train_on

        def make() -> Layout | None:
            try:
                return self._layout(*shape)
            except ChatError:
                return None

        if not (layout := _kept.get((self, *shape), make, lambda own: _size_of(own.between if own else []))):
            return None
        pieces = [""] * (2 * len(texts) + 1)
        pieces[::2], pieces[1::2] = layout.between, map(str.strip, texts) if layout.trims else texts
        text = "".join(pieces)
        if len(text) > SIZES.max_text_characters:
            raise ChatError(too_long(text))
        is_near_limit = 2 * len(text) > SIZES.max_text_characters  # which chats.py applies to the text with its marks
        if is_near_limit or list(map(text.count, self._tokens)) != layout.token_counts:
            return None
        if recipe.train_on == "all":
            return text, [(0, len(text))]
        ends = list(itertools.accumulate(map(len, pieces)))
        return text, [(ends[2 * at] - before, ends[2 * at + 1] + after) for at, before, after in layout.turns]

    def _layout(self, roles: str, keys: tuple[str, ...], train_on: str) -> Layout | None:
        answers = [at for at, role in enumerate(roles) if role == "a"]
        if not answers or "u" not in roles:
            return None
        text = MARKS.sub("", marked := "".join(self._render(roles, keys, False)))
        found = list(_PLACEHOLDER.finditer(text))
        kinds, between = {own[1] for own in found}, _PLACEHOLDER.split(text)[::3]
        if len(kinds) != 1 or [int(own[2]) for own in found] != list(range(len(roles))):
            return None
        if len(text) > SIZES.max_text_characters:  # before it is rendered again for each turn. No chat has these counts
            return Layout(between, kinds == {_TRIMMED}, [], [])
        if not (spans := self._spans(roles, keys, answers, marked)) or len(spans) != len(answers):
            return None
        turns = [(at, found[at].start() - start, stop - found[at].end()) for at, (start, stop) in zip(answers, spans)]
        for at, before, after in turns:
            # The template itself closes the turn, and heads the next, so no text can move the span's end.
            closing, rest = between[at + 1][:after], between[at + 1][after:]
            is_within = 0 <= before <= len(between[at]) and 0 < after <= len(between[at + 1])
            if not (
                is_within and self._turns.is_closed(closing, (0, after)) and (rest.strip() or at + 1 == len(roles))
            ):
                return None
        if train_on == "all" and roles[-1] == "a" and not self._turns.is_closed(between[-1], (0, len(between[-1]))):
            return None
        if train_on == "last" and self._template.has_markers:  # turns.py then asks the template about the earlier ones
            return None
        counts = [sum(map(str.count, between, itertools.repeat(token))) for token in self._tokens]
        return Layout(between, kinds == {_TRIMMED}, turns[-1:] if train_on == "last" else turns, counts)

    def _spans(self, roles: str, keys: tuple[str, ...], answers: list[int], marked: str) -> list[Span] | None:
        """As turns.py finds them, if the chat begins with each prompt and with each turn, or has markers."""
        if self._template.has_markers:
            return self._turns.spans(_sealed_chat(roles, keys), answers, marked, [], Budget())
        if not self._turns.heads_on_request or not answers[0]:
            return None
        written = self._render(roles, keys, False)[:-1]
        ends, bounds = [0, *itertools.accumulate(map(len, written))], []
        endings = [self._render(roles, keys, prompt)[-1] for prompt in (False, True)] if written else []
        for count, prompt in (own for at in answers for own in [(at, True), (at + 1, False)]):
            start, rest = (
                (ends[count], endings[prompt]) if written else (0, self._render(roles[:count], keys, prompt)[0])
            )
            if not start + len(rest) or not marked.startswith(rest, start):
                return None
            bounds.append(start + len(rest))
        return list(zip(bounds[::2], bounds[1::2]))

    def _render(self, roles: str, keys: tuple[str, ...], prompt: bool) -> list[str]:
        """If the template only appends, the text for each message and then the rest. Otherwise just the whole text."""
        count = len(roles)
        if self._template.only_appends:  # then one render serves every chat that begins so
            roles = (roles + ("ua" if roles[-1] == "a" else "au") * count)[: 1 << count.bit_length()]

        def render() -> list[str]:
            try:
                return self._template.render(_sealed_chat(roles, keys), Budget.for_chat(len(roles), 0), prompt).split(
                    _END
                )
            except (Opened, JobError, ChatError):
                return []

        if not (parts := _kept.get((self, roles, keys, prompt), render, _size_of)):
            raise ChatError("has no layout")
        return [*parts[:-1][:count], parts[-1]]


def _sealed_chat(roles: str, keys: tuple[str, ...]) -> Chat:
    messages = list(map(_sealed_message, range(len(roles)), roles, itertools.repeat(keys)))
    return Chat(messages, variables={AFTER_MESSAGE: _END})


@functools.cache
def _sealed_message(at: int, role: str, keys: tuple[str, ...]) -> Message:
    message = {"role": _ROLES[role], "content": Sealed(f"{_WHOLE}{at}\ufdd8", f"{_TRIMMED}{at}\ufdd8")}
    return {key: message[key] for key in keys}


def _size_of(texts: list[str]) -> int:
    """With what the cache itself needs for an entry, and a layout for a turn."""
    return 3000 + 2 * sum(map(len, texts)) + 150 * len(texts)
