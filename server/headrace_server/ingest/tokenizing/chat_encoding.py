"""Tokenizes a batch of chats. Each is rendered as text, and the tokens of its trained spans become its labels."""

import bisect
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from headrace.job.roles import IDS, LABELS
from headrace_server.core.arrays import Array, offsets_of, reduce_pieces
from headrace_server.core.columns import Column
from headrace_server.ingest.raw_batch import RowError
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing.encoder import (
    TOKENS,
    Encoded,
    Encoder,
    accepted_remark,
    labels_for,
    tokens_of,
    with_accept_hint,
)
from headrace_server.ingest.tokenizing.loading import needs
from headrace_server.ingest.tokenizing.messages import Chat, ChatError, messages_of, parse_json, prompt_of, tools_of
from headrace_server.ingest.tokenizing.word_cache import Tokens


class ChatRow(NamedTuple):
    values: tuple[Any, ...]  # of the fields that `chat` names
    tools: Any
    variables: Any


def encode_chats(
    encoder: Encoder, rows: Iterable[ChatRow], fields: list[str], recipe: ChatRecipe, are_cells: bool
) -> Encoded:
    needs("jinja2")
    from headrace_server.ingest.tokenizing.chats import renderer_of

    templates, special_tokens = encoder.vocabulary.templates, tuple(encoder.vocabulary.special_tokens.items())
    chats, errors, remarks = [], {}, Counter[str]()
    read = prompt_of if recipe.is_prompt else messages_of
    for at, row in enumerate(rows):
        try:
            messages, variables = read(row.values, fields, are_cells), parse_json(row.variables)
            tools = tools_of(row.tools, bool(recipe.tools), messages)
            chat = Chat(messages, tools, variables if isinstance(variables, dict) else None)
            template = (tools and templates.get("tool_use")) or templates["default"]
            renderer = renderer_of(template, special_tokens, encoder.added_tokens)
            rendered = (renderer.render_prompt if recipe.is_prompt else renderer.render)(chat, recipe)
            if refused := [fault for fault in rendered.faults if fault.kind not in recipe.accept]:
                raise ChatError(with_accept_hint(*refused[0], "serve" if recipe.is_prompt else "train on"))
        except ChatError as error:
            errors[at] = str(error)
            continue
        chats.append(rendered)
        accepted = {accepted_remark(fault.kind) for fault in rendered.faults}
        remarks.update(sorted(accepted | renderer.remarks(chat, rendered)))
    if errors:
        raise RowError(list(errors), next(iter(errors.values())))

    # The template has put in all the special tokens that a chat needs.
    texts = [each.text for each in chats]
    tokens = encoder.words.encode([texts], special_tokens=False)
    # Without the words' help, one encoding gives both the ids and their offsets.
    encodings = [] if tokens else encoder.encode(texts, special_tokens=False, with_offsets=not recipe.is_prompt)
    ids, lengths, _ = tokens = tokens or tokens_of(encodings, is_pair=False)
    if recipe.is_prompt:
        return Encoded({IDS: Column(TOKENS, ids, lengths)}, {}, remarks)
    starts, sizes = _trained_tokens(encoder, texts, [each.spans for each in chats], tokens, encodings)
    counts = np.array([len(each.spans) for each in chats])
    if len(empty := np.flatnonzero(reduce_pieces(np.add, sizes, counts) == 0)):
        raise RowError(empty, "has no token to train on; check its turns and the chat template")
    labels = labels_for(ids, starts, sizes)
    return Encoded({IDS: Column(TOKENS, ids, lengths), LABELS: Column(TOKENS, labels, lengths)}, {}, remarks)


def _trained_tokens(
    encoder: Encoder, texts: list[str], spans: list[list[tuple[int, int]]], tokens: Tokens, encodings: list[Any]
) -> tuple[Array, Array]:
    """For each span of characters, the first of the batch's tokens that overlap it, and their count."""
    first_spans, first_tokens = offsets_of(list(map(len, spans))), offsets_of(tokens.lengths)
    found, unsure = np.zeros((first_spans[-1], 2), np.int64), list(range(len(texts)))
    if not encodings and (known := encoder.words.token_bounds(texts, tokens)):
        bounds, is_spelt = known
        places = np.array([span for own in map(_in_bytes, texts, spans) for span in own], np.int64).reshape(-1, 2)
        places += np.repeat(bounds[first_tokens[:-1]], np.diff(first_spans))[:, None]
        found[:, 0], found[:, 1] = (
            bounds[1:].searchsorted(places[:, 0], "right"),
            bounds[:-1].searchsorted(places[:, 1]),
        )
        unsure = np.flatnonzero(~is_spelt).tolist()
    encodings = encodings or encoder.encode([texts[row] for row in unsure], special_tokens=False, with_offsets=True)
    for row, encoding in zip(unsure, encodings):
        found[first_spans[row] : first_spans[row + 1]] = first_tokens[row] + _tokens_in(encoding.offsets, spans[row])
    return found[:, 0], np.maximum(found[:, 1] - found[:, 0], 0)


def _in_bytes(text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    if text.isascii() or not spans:
        return spans
    characters = np.flatnonzero(np.frombuffer(text.encode() + b".", np.uint8) >> 6 != 2)
    return list(characters[np.array(spans)].tolist())


def _tokens_in(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> Array:
    """The first token that overlaps each span, and the one after the last."""
    firsts = [bisect.bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
    return np.array([firsts, [bisect.bisect_left(offsets, stop, key=itemgetter(0)) for _, stop in spans]]).T
