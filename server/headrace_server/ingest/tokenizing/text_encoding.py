"""Tokenizes a batch of texts, or of pairs such as a prompt and its completion."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.job.roles import IDS, LABELS, TOKEN_TYPES
from headrace_server.core.arrays import Array, expand_ranges, offsets_of
from headrace_server.core.columns import Column
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import ColumnError, RowError
from headrace_server.ingest.recipe import TextRecipe
from headrace_server.ingest.tokenizing.encoder import (
    TOKENS,
    Encoded,
    Encoder,
    accepted_remark,
    labels_for,
    tokenizer_of,
    tokens_of,
    with_accept_hint,
)
from headrace_server.ingest.tokenizing.messages import too_long
from headrace_server.ingest.tokenizing.word_cache import Tokens

OPEN_COMPLETION = (
    "ends in no stop token, so the model would not learn to stop; set `eos: true`, or `eos: false` if that is meant"
)


def encode_texts(encoder: Encoder, fields: list[list[str]], recipe: TextRecipe) -> Encoded:
    """Takes the texts of one field, or of the two of a pair."""
    vocabulary = encoder.vocabulary
    if recipe.prefix:
        fields = [[recipe.prefix + text for text in fields[0]], *fields[1:]]
    remarks = check_texts(fields, recipe)

    # The model will see a prompt and its completion as one text, unless it tells segments apart as BERT does.
    joins = recipe.label_last and not vocabulary.has_segments
    texts = [list(map("".join, zip(*fields)))] if joins else fields
    is_pair = len(texts) > 1
    inputs: Sequence[Any] = list(zip(*texts)) if is_pair else texts[0]
    tokens = encoder.tokens(texts, recipe.special_tokens)
    truncated, cut = truncate(encoder, tokens.lengths, inputs, recipe, is_pair)
    ids, lengths, types = _replaced(tokens, list(cut), tokens_of(list(cut.values()), is_pair)) if cut else tokens
    made = {IDS: ids}
    if types is not None and vocabulary.has_segments:
        made[TOKEN_TYPES] = types
    if recipe.label_last:
        if joins:
            starts = _prompt_lengths(ids, lengths, encoder.tokens(fields[:1], recipe.special_tokens))
        else:
            encodings = (cut.get(row, own) for row, own in enumerate(encoder.encode(inputs, recipe.special_tokens)))
            starts = np.array([(*encoding.sequence_ids, 1).index(1) for encoding in encodings])  # the end, if empty
        made[LABELS] = labels_for(made[IDS], offsets_of(lengths)[:-1] + starts, lengths - starts)

    first_release_tokens = len(made[IDS]) + len(lengths) * recipe.eos
    made, lengths = _without_doubles(made, lengths, *encoder.bounding_tokens)
    last_ids = np.where(lengths > 0, np.append(np.int32(-1), made[IDS])[np.cumsum(lengths)], -1)
    lacks_eos = last_ids != (-2 if vocabulary.eos_id is None else vocabulary.eos_id)
    if (recipe.eos or recipe.label_last) and (token := vocabulary.special_tokens.get("eos_token")):
        lacks_eos &= [row in truncated or not text.rstrip().endswith(token) for row, text in enumerate(fields[-1])]
    if recipe.eos:
        ends, eos = np.cumsum(lengths)[lacks_eos], vocabulary.eos_id or 0
        made = {role: np.insert(own, ends, 1 if role == TOKEN_TYPES else eos) for role, own in made.items()}
        lengths = lengths + lacks_eos
    elif recipe.label_last and not (recipe.may_stay_open or (recipe.special_tokens and vocabulary.closes)):
        remarks[OPEN_COMPLETION] = int(lacks_eos.sum())
    columns = {role: Column(TOKENS, own, lengths) for role, own in made.items()}
    return Encoded(columns, truncated, remarks, is_corrected=joins or len(made[IDS]) != first_release_tokens)


def check_texts(fields: list[list[str]], recipe: TextRecipe) -> Counter[str]:
    """Refuses rows that are too long or have no completion. Gives the warning for those that the job accepts."""
    for texts in fields:
        if max(map(len, texts)) > SIZES.max_text_characters:
            long = [row for row, text in enumerate(texts) if len(text) > SIZES.max_text_characters]
            raise RowError(long, too_long(texts[long[0]]))
    empty = [row for row, text in enumerate(fields[1]) if not text.strip()] if recipe.label_last else []
    if empty and "empty_turns" not in recipe.accept:
        raise RowError(empty, with_accept_hint("empty_turns", "has an empty completion; fill it in, or remove the row"))
    return Counter({accepted_remark("empty_turns"): len(empty)} if empty else {})


def truncate(
    encoder: Encoder, lengths: Array, inputs: Sequence[Any], recipe: TextRecipe, is_pair: bool = False
) -> tuple[dict[int, int], dict[int, Any]]:
    """Encodes the long rows again, cut as `transformers` cuts them: the longer text first, and no special token.

    Gives the tokens that each of them loses, and its encoding.
    """
    if not recipe.truncate:
        return {}, {}
    limit = recipe.truncate - recipe.eos
    if limit <= (added := encoder.tokenizer.num_special_tokens_to_add(is_pair)):
        raise ColumnError(
            f"has {added + recipe.eos} special tokens, which leave no room in {recipe.truncate}; "
            "raise `max_length`, or the batch's limit"
        )
    if not (excess := {row: int(lengths[row]) - limit for row in np.flatnonzero(lengths > limit).tolist()}):
        return {}, {}
    truncating = tokenizer_of(encoder.cache, encoder.vocabulary.digest, limit)
    method = truncating.encode_batch if recipe.is_split else truncating.encode_batch_fast  # which numbers no words
    return excess, dict(zip(excess, method([inputs[row] for row in excess], is_pretokenized=recipe.is_split)))


def _replaced(tokens: Tokens, rows: list[int], others: Tokens) -> Tokens:
    starts, lengths = offsets_of(tokens.lengths)[:-1], tokens.lengths.copy()
    starts[rows], lengths[rows] = len(tokens.ids) + offsets_of(others.lengths)[:-1], others.lengths
    places = expand_ranges(starts, lengths)
    types = None if tokens.types is None or others.types is None else np.append(tokens.types, others.types)[places]
    return Tokens(np.append(tokens.ids, others.ids)[places], lengths, types)


def _without_doubles(
    made: dict[str, Array], lengths: Array, first: list[int], last: list[int]
) -> tuple[dict[str, Array], Array]:
    """Text that was formatted beforehand has the tokens already that the tokenizer puts around it."""
    ids, bounds = made[IDS], offsets_of(lengths)
    rows = np.flatnonzero(lengths > 1)
    outer = (bounds[rows], 1, first), (bounds[rows + 1] - 1, -1, last)
    # Of two equal tokens the later one goes, so that both ends of a short row name the same one.
    doubled = np.unique(
        np.concatenate([at[np.isin(ids[at], own) & (ids[at] == ids[at + way])] + (way > 0) for at, way, own in outer])
    )
    if not len(doubled):
        return made, lengths
    removed = np.diff(doubled.searchsorted(bounds))
    return {name: np.delete(own, doubled) for name, own in made.items()}, lengths - removed


def _prompt_lengths(ids: Array, lengths: Array, prompts: Tokens) -> Array:
    """How many first tokens each row shares with its prompt. A token that spans the boundary is the completion's."""
    own = prompts.lengths
    sizes: Array = np.minimum(own, lengths)
    within = expand_ranges(np.zeros_like(sizes), sizes)
    prompted = prompts.ids[within + np.repeat(offsets_of(own)[:-1], sizes)]
    differs = prompted != ids[within + np.repeat(offsets_of(lengths)[:-1], sizes)]
    np.minimum.at(sizes, np.repeat(np.arange(len(sizes)), sizes)[differs], within[differs])
    return sizes
