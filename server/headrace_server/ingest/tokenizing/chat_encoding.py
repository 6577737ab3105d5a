"""Tokenizes a batch of chats. Each is rendered as text, and the tokens of its trained spans become its labels."""

import bisect
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from headrace.job.roles import IDS, LABELS
from headrace_server.core.arrays import offsets_of
from headrace_server.core.columns import Column
from headrace_server.ingest.raw_batch import RowError
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing.encoder import (
    TOKENS,
    Encoded,
    Encoder,
    accepted_remark,
    flattened,
    labels_for,
    lengths_of,
    with_accept_hint,
)
from headrace_server.ingest.tokenizing.loading import needs
from headrace_server.ingest.tokenizing.messages import Chat, ChatError, messages_of, parse_json, prompt_of, tools_of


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
    encodings = encoder.encode([each.text for each in chats], special_tokens=False, with_offsets=not recipe.is_prompt)
    lengths = lengths_of(encodings)
    ids = flattened(encodings, lengths)
    if recipe.is_prompt:
        return Encoded({IDS: Column(TOKENS, ids, lengths)}, {}, remarks)
    ranges = [_tokens_in(encoding.offsets, each.spans) for encoding, each in zip(encodings, chats)]
    if empty := [at for at, own in enumerate(ranges) if not any(size for _, size in own)]:
        raise RowError(empty, "has no token to train on; check its turns and the chat template")
    starts, sizes = np.array([each for own in ranges for each in own]).T
    labels = labels_for(ids, starts + np.repeat(offsets_of(lengths)[:-1], list(map(len, ranges))), sizes)
    return Encoded({IDS: Column(TOKENS, ids, lengths), LABELS: Column(TOKENS, labels, lengths)}, {}, remarks)


def _tokens_in(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The first token and the count of those that overlap each span of characters."""
    firsts = [bisect.bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
    stops = [bisect.bisect_left(offsets, stop, key=itemgetter(0)) for _, stop in spans]
    return [(first, max(stop - first, 0)) for first, stop in zip(firsts, stops)]
