"""Turns a chat into its text and the spans to train on, or says what would be lost."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import brief
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing import completeness
from headrace_server.ingest.tokenizing.completeness import Fault, Part, lost_part, missing_parts, parts_of
from headrace_server.ingest.tokenizing.layouts import Layouts
from headrace_server.ingest.tokenizing.messages import ROLES, Chat, ChatError, function_of, too_long, weight_of
from headrace_server.ingest.tokenizing.sandbox import Budget
from headrace_server.ingest.tokenizing.templates import MARKS, ChatTemplate, budget_for
from headrace_server.ingest.tokenizing.turns import Span, TurnFinder
from headrace_server.ingest.tokenizing.variants import tool_variants, variants

UNKNOWN_ROLE = "has a role other than system, user, assistant and tool, which is not trained; rename it if it should be"
NULL_ARGUMENTS = (
    "has a call with an argument that is null, which is trained as it is; "
    "`datasets` adds such arguments when it writes JSON, so save it as Parquet instead"
)
ENDS_IN_ANSWER = (
    "ends with the assistant's turn, and a prompt for generation must stop before it; "
    "name the prompt alone, or set `accept: [lost_messages]` to leave that turn out"
)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    faults: list[Fault]


class _Attempt(NamedTuple):
    """One variant of a chat, rendered."""

    chat: Chat
    marked: str  # with the template's marks around the assistant's turns, if it has any
    text: str
    parts: list[Part]
    faults: list[Fault]


@functools.lru_cache(16)
def renderer_of(source: str, special_tokens: tuple[tuple[str, str], ...], added: frozenset[str]) -> "ChatRenderer":
    return ChatRenderer(ChatTemplate(source, dict(special_tokens)), added)


class ChatRenderer:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str] = ()) -> None:
        self._template, self._eos = template, template.special_tokens.get("eos_token", "")
        self._turns = TurnFinder(template, added_tokens, self._eos)
        bos = template.special_tokens.get("bos_token")
        self._bounding_tokens = tuple(filter(None, [bos, *self._turns.stop_tokens]))
        self._unknown_stops = tuple(token for token in self._turns.stop_tokens if token not in added_tokens)
        self.layouts = Layouts(template, self._turns, self._bounding_tokens)

    def render(self, given: Chat, recipe: ChatRecipe) -> Rendered:
        plain = self.layouts.render(given, recipe)
        return Rendered(*plain, []) if plain else self.render_in_full(given, recipe)

    def render_in_full(self, given: Chat, recipe: ChatRecipe) -> Rendered:
        budget = budget_for(given)
        chat, marked, text, parts, faults = self._best_variant(given, budget)
        weights = {at: weight_of(each) for at, each in enumerate(chat.messages) if each["role"] == "assistant"}
        trained = [at for at, weight in weights.items() if weight][-1 if recipe.train_on == "last" else 0 :]
        if not trained and recipe.train_on != "all":
            raise ChatError("has no turn of the assistant to train on; remove the row, or set `train_on: all`")
        faults = faults + _faults_of_turns(chat, {at: weights[at] for at in trained}, parts, recipe.train_on != "all")
        if any(fault.kind not in recipe.accept for fault in faults):
            return Rendered(text, [], faults)

        def spans_of(turns: list[int]) -> list[Span]:
            return self._turns.spans(chat, turns, marked, parts, budget) if turns else []

        last = len(chat.messages) - 1
        if recipe.train_on == "all":
            spans = _complement(spans_of([at for at in weights if not weights[at]]), len(text))
            must_stop = spans[-1:] if last in trained else []
        else:
            must_stop = spans = spans_of(trained)
            faults += _faults_of_spans(chat, [part for part in parts if part.message in trained], text, spans)

        if recipe.eos:
            ends = {span[1] for span in spans_of(list(weights)) if not self._turns.is_closed(text, span)}
            if last in weights and not text.rstrip().endswith(self._eos):
                ends.add(len(text))
            text, spans = _inserted(text, spans, sorted(ends), self._eos)
        elif unclosed := [text[slice(*span)] for span in must_stop if not self._turns.is_closed(text, span)]:
            reason = (
                f"has a turn that ends in {brief(unclosed[0][-30:])} and no stop token, so the model would not learn "
                "to stop; set `eos: true`, or name a `chat_template` that closes each turn"
            )
            faults.append(Fault("open_turns", reason))
        return Rendered(text, spans, faults)

    def render_prompt(self, given: Chat, recipe: ChatRecipe) -> Rendered:
        """The chat, and then the heading under which the model is to answer."""
        faults, asked = [], given.messages
        if asked[-1]["role"] == "assistant":
            if "lost_messages" not in recipe.accept:
                raise ChatError(ENDS_IN_ANSWER)
            faults.append(Fault("lost_messages", ENDS_IN_ANSWER))
            asked = asked[: max((at + 1 for at, each in enumerate(asked) if each["role"] != "assistant"), default=1)]
        given = given._replace(messages=asked)
        chat, _, text, parts, lost = self._best_variant(given, budget_for(given), prompt=True)
        return Rendered(text + self._turns.missing_heading, [], faults + lost + _faults_of_turns(chat, {}, parts, True))

    def remarks(self, chat: Chat, rendered: Rendered) -> set[str]:
        """What is served as `transformers` would serve it, and is probably not meant."""
        last = rendered.text[slice(*rendered.spans[-1])].rstrip() if rendered.spans else ""
        found = [f"has {token} twice in a row" for token in self._bounding_tokens if token * 2 in rendered.text]
        found += [f"ends in {token}, which is no one token" for token in self._unknown_stops if last.endswith(token)]
        remarks = {f"{each}; check that the chat template and the tokenizer belong together" for each in found}
        for message in chat.messages:
            if message["role"] not in ROLES:
                remarks.add(UNKNOWN_ROLE)
            for call in message.get("tool_calls", ()):
                if isinstance(arguments := function_of(call).get("arguments"), dict) and None in arguments.values():
                    remarks.add(NULL_ARGUMENTS)
        return remarks

    def _best_variant(self, given: Chat, budget: Budget, prompt: bool = False) -> _Attempt:
        """The first that loses nothing, or else the one that loses least."""
        attempts, errors = [], []
        messages, tool_forms = variants(given.messages, self._bounding_tokens), tool_variants(given.tools)
        for chat in (Chat(own, tools, given.variables) for own in messages for tools in tool_forms):
            try:
                marked = self._template.render(chat, budget, prompt)
            except ChatError as error:
                errors.append(error)
                continue
            if len(marked) > SIZES.max_text_characters:  # before it is rendered again for each turn
                raise ChatError(too_long(marked))
            text, parts = MARKS.sub("", marked) if self._template.has_markers else marked, parts_of(chat)
            if prompt:  # every answer in it is an earlier one, whose reasoning templates drop on purpose
                parts = [part for part in parts if part.kind != "lost_reasoning"]
            faults = completeness.faults_in_text(self._template, chat, parts, text)
            attempts.append(_Attempt(chat, marked, text, parts, faults))
            # Only the messages as they are stored, which come first, still have start or stop tokens of their own.
            may_double = len(attempts) <= len(tool_forms)
            if not (faults or (may_double and self._doubles_a_token(parts, text)) or _misprints(given, chat, text)):
                return attempts[-1]
        if not attempts:
            raise errors[0]
        return min(attempts, key=lambda attempt: len(attempt.faults))

    def _doubles_a_token(self, parts: list[Part], text: str) -> bool:
        """Whether a message brings a start or stop token of its own, beside the template's."""
        tokens = self._bounding_tokens
        for part in parts:
            if (words := part.words.strip()).startswith(tokens) or words.endswith(tokens):
                squeezed = "".join(text.split())
                own = (token for token in tokens if words.startswith(token) or words.endswith(token))
                if any(one + other in squeezed or other + one in squeezed for one in own for other in tokens):
                    return True
        return False


def _misprints(given: Chat, chat: Chat, text: str) -> bool:
    """Whether arguments that were stored as JSON came out as Python spells them."""
    for stored, variant in zip(given.messages, chat.messages):
        for before, after in zip(stored.get("tool_calls", ()), variant.get("tool_calls", ())):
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
    questions = [at for at, message in enumerate(chat.messages) if message["role"] not in ("system", "assistant")]
    if (questions or needs_question) and filled.isdisjoint(questions):
        reason = "has a user who says nothing; check the fields of `chat`, or remove the row"
        faults.append(Fault("empty_turns", reason))
    return faults


def _faults_of_spans(chat: Chat, parts: list[Part], text: str, spans: list[Span]) -> list[Fault]:
    """For parts of trained turns that are in the text, but not in its trained spans."""
    lost = set(missing_parts(parts, "".join(text[start:stop] for start, stop in spans)))
    lost -= set(missing_parts(lost, text))
    return [lost_part(chat, part, "which lies outside the turn that is trained") for part in sorted(lost)]


def _complement(spans: list[Span], length: int) -> list[Span]:
    bounds = [0, *(bound for span in spans for bound in span), length]
    return [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2]) if start < stop]


def _inserted(text: str, spans: list[Span], places: list[int], token: str) -> tuple[str, list[Span]]:
    """A span takes in a token that is put at its end."""

    def moved(position: int) -> int:
        return position + len(token) * sum(place <= position for place in places)

    pieces = [text[start:stop] for start, stop in zip([0, *places], [*places, len(text)])]
    spans = [(start, len(text) if not text[stop:].strip() else stop) for start, stop in spans]
    return token.join(pieces), [(moved(start), moved(stop)) for start, stop in spans]
