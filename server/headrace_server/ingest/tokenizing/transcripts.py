"""What the tokenizers of speech models need besides a text: in a source's recipe, and as its rows are tokenized."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.errors import JobError
from headrace.job import Source
from headrace_server.ingest.recipe import Recipe, TextRecipe
from headrace_server.ingest.tokenizing.encoder import Encoded, Encoder
from headrace_server.ingest.tokenizing.text_encoding import encode_texts
from headrace_server.ingest.tokenizing.whisper import encode_for_whisper, prefixes_of, whisper_text
from headrace_server.storage.cache import Cache


def with_transcripts(recipe: Recipe, source: Source, cache: Cache) -> tuple[Recipe, list[str]]:
    """Also gives warnings. The recipe of any other source stays as it is."""
    if not recipe.tokenizes or not recipe.vocabulary:
        return recipe, []
    columns, notes, prefixes = dict(recipe.columns or {}), list[str](), prefixes_of(cache, recipe)
    for name, own in columns.items():
        if not (text := own.text):
            continue
        stated = (source.columns or {})[name]
        keys = stated.stated("normalize", "task", "language")
        is_ctc = bool(keys and Encoder(cache, recipe.vocabulary).alphabet)
        if stated.normalize and not is_ctc:
            raise JobError(f"`normalize` is for the characters of a CTC tokenizer; remove it from column {name!r}")
        # Loading a CTC tokenizer has used its `language`.
        unused = [key for key in keys if key != "normalize" and not (is_ctc and isinstance(stated.language, str))]
        if (unused or stated.task) and not prefixes:
            key = "task" if stated.task else "language"
            raise JobError(f"this `{key}` has a meaning only for Whisper's tokenizer; remove it from column {name!r}")
        text = whisper_text(name, source, text, prefixes, notes) if prefixes else text
        columns[name] = replace(own, text=replace(text, normalize=stated.normalize))
    return replace(recipe, columns=columns), notes


def encode_text_fields(
    encoder: Encoder, fields: list[list[str]], recipe: TextRecipe, values_of: Callable[[str], Sequence[Any]]
) -> Encoded:
    """`values_of` gives another field of the same rows."""
    if recipe.whisper:
        by_row = {key: values_of(name) for key, name in recipe.whisper.fields.items()}
        return encode_for_whisper(encoder, fields[0], by_row, recipe)
    if not encoder.alphabet:
        return encode_texts(encoder, fields, recipe)
    texts, remarks = zip(*(encoder.alphabet.checked(own, recipe.normalize) for own in fields))
    encoded = encode_texts(encoder, list(texts), recipe)
    return encoded._replace(remarks=sum(remarks, encoded.remarks))
