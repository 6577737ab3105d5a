"""Turns a chat into its text and the spans to train on, or says what would be lost."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from headrace_server.ingest.raw_batch import brief
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing.conservation import (
    Fault,
    Part,
    faults_in_text,
    lost_part,
    missing_parts,
    parts_of,
)
from headrace_server.ingest.tokenizing.messages import (
    MAX_TEXT_CHARACTERS,
    ROLES,
    Chat,
    ChatError,
    function_of,
    too_long,
    weight_of,
)
from headrace_server.ingest.tokenizing.sandbox import Budget
from headrace_server.ingest.tokenizing.spellings import spellings, tool_spellings
from headrace_server.ingest.tokenizing.templates import MARKS, ChatTemplate, budget_for
from headrace_server.ingest.tokenizing.turns import Span, TurnFinder

UNKNOWN_ROLE = "has a role other than system, user, assistant and tool, which is not trained; rename it if it should be"
NULL_ARGUMENTS = (
    "has a call with an argument that is null, which is trained as it is; "
    "`datasets` adds such arguments when it writes JSON, so save it as Parquet instead"
)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    faults: list[Fault]


class _Attempt(NamedTuple):
    chat: Chat
    marked: str
    parts: list[Part]
    faults: list[Fault]


@functools.lru_cache(16)
def renderer_of(source: str, special_tokens: tuple[tuple[str, str], ...], added: frozenset[str]) -> "ChatRenderer":
    return ChatRenderer(source, dict(special_tokens), added)


class ChatRenderer:
    def __init__(self, source: str, special_tokens: dict[str, str], added_tokens: Collection[str] = ()) -> None:
        self._template = ChatTemplate(source, special_tokens)
        self._eos = special_tokens.get("eos_token", "")
        self._turns = TurnFinder(self._template, added_tokens, self._eos)
        self._bounds = tuple(filter(None, [special_tokens.get("bos_token"), *self._turns.stop_tokens]))
        self._unknown_stops = tuple(token for token in self._turns.stop_tokens if token not in added_tokens)

    def render(self, given: Chat, recipe: ChatRecipe) -> Rendered:
        budget = budget_for(given)
        chat, marked, parts, faults = self._best_spelling(given, budget)
        text = MARKS.sub("", marked) if self._template.has_markers else marked
        weights = {at: weight_of(each) for at, each in enumerate(chat.messages) if each["role"] == "assistant"}
        trained = [at for at, weight in weights.items() if weight][-1 if recipe.train_on == "last" else 0 :]
        if not trained and recipe.train_on != "all":
            raise ChatError("has no turn of the assistant to train on; remove the row, or set `train_on: all`")
        faults = faults + _faults_of_turns(chat, {at: weights[at] for at in trained}, parts, recipe.train_on != "all")
        if any(fault.kind not in recipe.accept for fault in faults):
            return Rendered(text, [], faults)

        def find(turns: list[int]) -> list[Span]:
            return self._turns.spans(chat, turns, marked, parts, budget) if turns else []

        if recipe.train_on == "all":
            bounds = [0, *(bound for span in find([at for at in weights if not weights[at]]) for bound in span)]
            spans = [span for span in zip(bounds[::2], [*bounds[1::2], len(text)]) if span[0] < span[1]]
            closed = spans[-1:] if trained[-1:] == [len(chat.messages) - 1] else []
        else:
            closed = spans = find(trained)
            own = [part for part in parts if part.message in trained]
            lost = set(missing_parts(own, "".join(text[start:stop] for start, stop in spans)))
            lost -= set(missing_parts(lost, text))
            faults += (lost_part(chat, part, "which lies outside the turn that is trained") for part in sorted(lost))
        if recipe.eos:
            ends = [span[1] for span in find(list(weights)) if not self._turns.is_closed(text, span)]
            is_open = weights.get(len(chat.messages) - 1) is not None and not text.rstrip().endswith(self._eos)
            text, spans = _inserted(text, spans, sorted({*ends, *[len(text)] * is_open}), self._eos)
        elif unclosed := [text[start:stop] for start, stop in closed if not self._turns.is_closed(text, (start, stop))]:
            reason = (
                f"has a turn that ends in {brief(unclosed[0][-30:])} and no stop token, so the model would not learn "
                "to stop; set `eos: true`, or name a `chat_template` that closes each turn"
            )
            faults.append(Fault("open_turns", reason))
        return Rendered(text, spans, faults)

    def remarks(self, chat: Chat, rendered: Rendered) -> set[str]:
        """What is served as `transformers` would serve it, and is probably not meant."""
        last = rendered.text[slice(*rendered.spans[-1])].rstrip() if rendered.spans else ""
        found = [f"has {token} twice in a row" for token in self._bounds if token * 2 in rendered.text]
        found += [f"ends in {token}, which is no one token" for token in self._unknown_stops if last.endswith(token)]
        remarks = {f"{each}; check that the chat template and the tokenizer belong together" for each in found}
        for message in chat.messages:
            if message["role"] not in ROLES:
                remarks.add(UNKNOWN_ROLE)
            for call in message.get("tool_calls", ()):
                if isinstance(arguments := function_of(call).get("arguments"), dict) and None in arguments.values():
                    remarks.add(NULL_ARGUMENTS)
        return remarks

    def _best_spelling(self, given: Chat, budget: Budget) -> _Attempt:
        """The first that loses nothing, or else the one that loses least."""
        attempts, errors = [], []
        forms = tool_spellings(given.tools)
        for chat in (
            Chat(own, tools, given.variables) for own in spellings(given.messages, self._bounds) for tools in forms
        ):
            try:
                marked = self._template.render(chat, budget)
            except ChatError as error:
                errors.append(error)
                continue
            if len(marked) > MAX_TEXT_CHARACTERS:  # before it is rendered again for each turn
                raise ChatError(too_long(marked))
            text, parts = MARKS.sub("", marked) if self._template.has_markers else marked, parts_of(chat)
            attempts.append(_Attempt(chat, marked, parts, faults_in_text(self._template, chat, parts, text)))
            if (
                not attempts[-1].faults
                and not (len(attempts) <= len(forms) and self._doubles(parts, text))
                and not _misprints(given, chat, text)
            ):
                return attempts[-1]
        if not attempts:
            raise errors[0]
        return min(attempts, key=lambda attempt: len(attempt.faults))

    def _doubles(self, parts: list[Part], text: str) -> bool:
        """Whether a message brings a start or stop token of its own, beside the template's."""
        for part in parts:
            if (words := part.words.strip()).startswith(self._bounds) or words.endswith(self._bounds):
                squeezed = "".join(text.split())
                own = (token for token in self._bounds if words.startswith(token) or words.endswith(token))
                if any(one + other in squeezed or other + one in squeezed for one in own for other in self._bounds):
                    return True
        return False


def _misprints(given: Chat, chat: Chat, text: str) -> bool:
    """Whether arguments that were stored as JSON came out as Python spells them."""
    for stored, spelt in zip(given.messages, chat.messages):
        for before, after in zip(stored.get("tool_calls", ()), spelt.get("tool_calls", ())):
            arguments = function_of(after).get("arguments")
            if arguments and isinstance(arguments, dict) and before != after and repr(arguments) in text:
                return True
    return False


def _faults_of_turns(chat: Chat, weights: dict[int, float], parts: list[Part], needs_question: bool) -> list[Fault]:
    faults, filled = [], {part.message for part in parts if part.kind != "lost_reasoning"}
    for at, weight in weights.items():
        if at not in filled:
            faults.append(Fault("empty_turns", f"has nothing to train on in message {at}; fill it in, or remove it"))
        if weight != 1:
            reason = f"gives message {at} a weight other than 0 or 1, and a turn is either trained or not; correct it"
            faults.append(Fault("turn_weights", reason))
    asking = [at for at, message in enumerate(chat.messages) if message["role"] not in ("system", "assistant")]
    if (asking or needs_question) and filled.isdisjoint(asking):
        faults.append(
            Fault("empty_turns", "has a user who says nothing; check the fields of `chat`, or remove the row")
        )
    return faults


def _inserted(text: str, spans: list[Span], places: list[int], token: str) -> tuple[str, list[Span]]:
    """A span takes in a token that is put at its end."""

    def moved(position: int) -> int:
        return position + len(token) * sum(place <= position for place in places)

    pieces = [text[start:stop] for start, stop in zip([0, *places], [*places, len(text)])]
    spans = [(start, len(text) if not text[stop:].strip() else stop) for start, stop in spans]
    return token.join(pieces), [(moved(start), moved(stop)) for start, stop in spans]
