"""Tokenizes a batch of texts that are split into words, and finds the token at which each word starts."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from headrace.job.roles import IDS
from headrace_server.core.arrays import Array, offsets_of, reduce_pieces
from headrace_server.core.columns import Column
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import RowError
from headrace_server.ingest.recipe import TextRecipe
from headrace_server.ingest.tokenizing.encoder import TOKENS, Encoded, Encoder, flattened, lengths_of
from headrace_server.ingest.tokenizing.messages import too_long
from headrace_server.ingest.tokenizing.text_encoding import truncate

LOST_WORDS = "has a word that gives no token, such as an empty one; it is left out, with any label that it has"


def encode_words(encoder: Encoder, rows: list[list[str]], recipe: TextRecipe) -> tuple[Encoded, Column]:
    """Also gives a column that has the word's number at each word's first token, and -1 at every other token."""
    if long := [at for at, words in enumerate(rows) if sum(map(len, words)) > SIZES.max_text_characters]:
        raise RowError(long, too_long("".join(rows[long[0]])))
    if _needs_spaces(encoder.tokenizer):
        whole = encoder.added_tokens | {""}
        rows = [[word if word in whole or word[0] == " " else " " + word for word in words] for words in rows]
    encodings = encoder.encode(rows, recipe.special_tokens, with_offsets=True, is_split=True)
    lengths = lengths_of(encodings)
    firsts = _first_tokens(encodings, lengths)
    remarks = Counter({LOST_WORDS: int((reduce_pieces(np.add, firsts >= 0, lengths) < lengths_of(rows)).sum())})
    truncated, cut = truncate(encoder, lengths, rows, recipe)
    if cut:
        encodings = [cut.get(row, own) for row, own in enumerate(encodings)]
        lengths = lengths_of(encodings)
        firsts = _first_tokens(encodings, lengths)
    ids = flattened(encodings, lengths)
    if recipe.eos:
        eos, ends = encoder.vocabulary.eos_id or 0, np.cumsum(lengths)
        lacks = (lengths == 0) | (np.append(-1, ids)[ends] != eos)
        ids, firsts, lengths = np.insert(ids, ends[lacks], eos), np.insert(firsts, ends[lacks], -1), lengths + lacks
    encoded = Encoded({IDS: Column(TOKENS, ids, lengths)}, truncated, remarks, is_corrected=False)
    return encoded, Column(TOKENS, firsts, lengths)


def _needs_spaces(tokenizer: Any) -> bool:
    """Whether a space is part of the next word's token, as in GPT-2's, and the tokenizer adds none by itself."""

    def ids(text: Any) -> Any:
        return tokenizer.encode(text, is_pretokenized=isinstance(text, list), add_special_tokens=False).ids

    try:
        spaced = ids([" b"])
        is_known = bool(spaced) and spaced != ids([" q"])  # and not the token for what it does not know
        return is_known and ids(["b"]) != spaced == ids("a b")[-len(spaced) :]
    except Exception:  # a vocabulary with neither these letters nor a token for what it does not know
        return False


def _first_tokens(encodings: list[Any], lengths: Array) -> Array:
    numbers = itertools.chain.from_iterable(encoding.word_ids for encoding in encodings)
    words = np.fromiter((-1 if number is None else number for number in numbers), np.int32, int(lengths.sum()))
    goes_on = words == np.append(-1, words[:-1])
    goes_on[offsets_of(lengths)[:-1][lengths > 0]] = False
    return np.where(goes_on, -1, words)
