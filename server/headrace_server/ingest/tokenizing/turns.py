"""Finds the assistant's turns in the text of a chat, each through the token that stops it.

A template with `{% generation %}` says where they are. For the others, a turn runs from the end of the prompt that asks
for it to the end of the chat that stops with it. Some templates write a turn differently once others follow. There a
placeholder takes the turn's place, and the text around the placeholder shows where the turn lies.
"""

import itertools
import re
from collections.abc import Collection

from headrace_server.ingest.tokenizing.completeness import Part
from headrace_server.ingest.tokenizing.messages import Chat, ChatError, Message
from headrace_server.ingest.tokenizing.sandbox import Budget
from headrace_server.ingest.tokenizing.templates import MARKS, OPEN, ChatTemplate
from headrace_server.ingest.tokenizing.variants import variants

Span = tuple[int, int]

UNCLEAR = (
    "has an assistant's turn that cannot be found in what the chat template writes; "
    "name a `chat_template` with {% generation %} markers, or set `train_on: all`"
)
_ASKED, _ANSWERED = "\ufdd0\ufdd1\ufdd5", "\ufdd0\ufdd1\ufdd4"
_QUESTION, _ANSWER = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}
_CALL = {"id": "a00000000", "type": "function", "function": {"name": "f", "arguments": {"a": _ANSWERED}}}
# What looks like a special token, whether or not the tokenizer knows it.
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_WORDS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


class TurnFinder:
    """It first learns from a few small chats how the template opens and closes the assistant's turn."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str], eos: str | None) -> None:
        self._template = template
        asked, answered = self._sample([_QUESTION]), self._sample([_QUESTION, _ANSWER])
        between = self._sample([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWERED)[2]  # an answer and a question

        # How a turn opens. Without a generation prompt, what heads the turn would pass for part of it.
        prompts = self._sample([_QUESTION], prompt=True) != asked
        self._always_prompts = not prompts and not template.has_markers and _ends_with_heading(asked, answered, between)
        self._prompts = prompts or self._always_prompts
        self.heads_on_request = prompts
        self._heading = answered.partition(_ASKED)[2].partition(_ANSWERED)[0]
        # What a prompt lacks, if the template heads an answer but ignores `add_generation_prompt`.
        before = answered.partition(_ANSWERED)[0]
        lacks = bool(asked) and not self._prompts and _ANSWERED in answered and before.startswith(asked)
        self.missing_heading = before[len(asked) :].rstrip(" ") if lacks else ""

        # How it closes.
        after_answer, after_question = answered.partition(_ANSWERED)[2], asked.partition(_ASKED)[2]
        if self._always_prompts:  # then both end in the next heading, which is no stop token
            shared = after_answer[: _common_length(after_answer, between)]
            after_answer, after_question = re.split(rf"(?<=[>\]\s])(?={_TAG})", shared, maxsplit=1)[0], ""
        called = self._sample([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        added = [token for token in added_tokens if token.strip() and token in after_answer + after_question]
        tokens_in = re.compile("|".join([_TAG, *map(re.escape, sorted(added, key=len, reverse=True))])).findall
        self._closes = bool(tokens_in(after_answer))
        stops = tokens_in(after_answer) + tokens_in(after_question)
        if self._closes and not self._always_prompts:  # only then may a call have a stop token of its own
            stops += tokens_in(called.partition(_ANSWERED)[2])[-1:]
        self.stop_tokens = tuple(dict.fromkeys(filter(None, [*stops, eos])))
        self._stop = re.compile("|".join(map(re.escape, self.stop_tokens)) or "(?!)")
        self._follows = re.compile(rf"\s*(?:{self._stop.pattern})")
        self._trailing_space = after_answer[len(after_answer.rstrip()) :]

    def spans(self, chat: Chat, turns: list[int], marked: str, parts: list[Part], budget: Budget) -> list[Span]:
        """Where these messages lie in the text, which is `marked` without its marks."""
        if not self._template.has_markers:
            return [self._through_stop(marked, self._unmarked_span(chat, at, marked, parts, budget)) for at in turns]
        text, merged = MARKS.sub("", marked), list[Span]()
        for start, stop in self._marked_spans(chat, turns, marked, budget):
            if merged and not text[merged[-1][1] : start].strip() and not self.is_closed(text, merged[-1]):
                merged[-1] = merged[-1][0], stop
            elif start < stop:
                merged.append((start, stop))
        return [self._through_stop(text, span) for span in merged]

    def is_closed(self, text: str, span: Span) -> bool:
        return text[span[0] : span[1]].rstrip().endswith(self.stop_tokens)

    def _through_stop(self, text: str, span: Span) -> Span:
        """Markers are often set just before the stop token, and a model that is not trained on it never stops."""
        following = None if self.is_closed(text, span) else self._follows.match(text, span[1])
        return (span[0], self._past_space(text, following.end())) if following else span

    def _past_space(self, text: str, stop: int) -> int:
        return stop + len(self._trailing_space) * text.startswith(self._trailing_space, stop)

    def _marked_spans(self, chat: Chat, turns: list[int], marked: str, budget: Budget) -> list[Span]:
        bounds = [mark.start() - len(OPEN) * number for number, mark in enumerate(MARKS.finditer(marked))]
        spans = list(zip(bounds[::2], bounds[1::2]))
        every = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if turns == every:
            return spans

        def count_before(at: int) -> int:
            if at in (0, len(chat.messages)):
                return at and len(spans)
            return self._template.render(chat._replace(messages=chat.messages[:at]), budget).count(OPEN)

        following = dict(itertools.pairwise([*every, len(chat.messages)]))
        return [span for at in turns for span in spans[count_before(at) : count_before(following[at])]]

    def _unmarked_span(self, chat: Chat, at: int, text: str, parts: list[Part], budget: Budget) -> Span:
        messages = chat.messages

        def render(own: list[Message], prompt: bool = False) -> str:
            return self._template.try_render(chat._replace(messages=own), budget, prompt) or ""

        up_to_turn = render(messages[:at], prompt=True) if at and self._prompts else ""
        through_turn = "" if self._always_prompts else text if at == len(messages) - 1 else render(messages[: at + 1])
        start = len(up_to_turn) if up_to_turn and text.startswith(up_to_turn) else None
        stop = len(through_turn) if through_turn and text.startswith(through_turn) else None
        if start is None or stop is None:  # the template writes this turn otherwise once others follow
            content = [{"type": "text", "text": _ANSWERED}] if type(messages[at].get("content")) is list else _ANSWERED
            opening = [*messages[:at], _ANSWER | {"content": content}]
            before, found, after = render([*opening, *messages[at + 1 :]]).partition(_ANSWERED)
            start = self._start(text, before if found else "", up_to_turn) if start is None else start
            if stop is None and found and not (self._always_prompts or messages[at].get("tool_calls")):
                # What ends the turn is what follows it both at the end of a chat and in the middle of one.
                rest = after[_common_length(render(opening).partition(_ANSWERED)[2], after) :]
                stop = len(text) - len(rest) if text.endswith(rest) else None
            stop = self._first_stop(text, start, [own for own in parts if own.message == at]) if stop is None else stop
        if start >= stop:
            raise ChatError(UNCLEAR)
        return start, stop

    def _start(self, text: str, before: str, up_to_turn: str) -> int:
        """A heading may end in an empty block of reasoning, which the turn fills or lacks."""
        for own in filter(None, [before, up_to_turn]):
            common = len(own) if text.startswith(own) else _common_length(own, text)
            if own[common:].strip() in self._heading:
                return common
        raise ChatError(UNCLEAR)

    def _first_stop(self, text: str, start: int, parts: list[Part]) -> int:
        """The end of the first stop token after the turn's last words, or of those words if no token closes turns."""
        end = start
        for part in sorted(parts, key=lambda part: part.kind != "lost_reasoning"):
            if (at := text.find(words := part.words.strip(), end)) >= 0:
                end = at + len(words)
        if self._closes and (stop := self._stop.search(text, end)):
            return self._past_space(text, stop.end())
        if any(part.kind == "lost_tool_calls" for part in parts):
            raise ChatError(UNCLEAR)
        return end

    def _sample(self, messages: list[Message], prompt: bool = False) -> str:
        """The text of a small chat, in the first variant that the template keeps."""
        texts = (self._template.try_render(Chat(own), prompt=prompt) or "" for own in variants(messages, ()))
        return MARKS.sub("", next((text for text in texts if _ASKED in text), ""))


def _ends_with_heading(asked: str, answered: str, between: str) -> bool:
    """Whether a question ends ready for its answer, and an answer ends alike, but only if nothing follows it."""
    before, _, closing = answered.partition(_ANSWERED)
    asked, closing = (each.rstrip().removesuffix("<think>").rstrip() for each in (asked, closing))
    ends_alike = bool(asked) and _WORDS.findall(asked)[-1:] == _WORDS.findall(closing)[-1:]
    return ends_alike and before.startswith(asked) and bool(between) and not between.startswith(closing)


def _common_length(one: str, other: str) -> int:
    """Of the words and tags with which both begin."""
    pairs = zip(_WORDS.finditer(one), _WORDS.finditer(other))
    return sum(len(own[0]) for own, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))
