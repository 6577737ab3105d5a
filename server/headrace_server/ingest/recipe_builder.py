"""Works out a source's recipe from the job's settings and the tokenizer."""

import codecs
from collections.abc import Mapping

from headrace.errors import JobError
from headrace.job import Column, Source
from headrace.job.columns import ORIGINS, is_system_field
from headrace.job.roles import ATTENTION_MASK, LABELS, TOKEN_TYPES, beside, is_ids
from headrace.job.sources import LengthSum
from headrace_server.ingest.media import audio
from headrace_server.ingest.media.cuts import reads_cuts
from headrace_server.ingest.media.references import STATED_LENGTH
from headrace_server.ingest.recipe import (
    ChatRecipe,
    ColumnRecipe,
    Condition,
    MediaRecipe,
    Reading,
    Recipe,
    TemplateRecipe,
    TextRecipe,
    Transform,
    Vocabulary,
    stored_field,
)


def build_recipe(
    source: Source, vocabulary: Vocabulary | None, transform: Transform | None, widest: int | None, loss: str | None
) -> Recipe:
    """`widest` is the longest row that fits the job's batches, and `loss` is the job's."""
    stated = source.columns or {}
    made = {each for name, column in stated.items() for each in _made_beside(name, column, stated, vocabulary)}
    columns = {name: _column(name, source, own, vocabulary, widest) for name, own in stated.items() if name not in made}
    made_anyway = {beside(name, LABELS) for name, column in stated.items() if column.makes_labels}
    if source.process and columns and isinstance(source.length, str) and source.length not in {*stated, *made_anyway}:
        columns[STATED_LENGTH] = ColumnRecipe([source.length], "int64")
    reading = Reading(
        source.format,
        _encoding(source.encoding or "utf-8"),
        source.delimiter,
        source.quotes,
        source.decimal,
        source.column_names,
        source.aligned,
        dot_is_stated=source.decimal == "." and "decimal" in source.model_fields_set,
        header=source.header,
    )
    has_stored_ids = not columns or any(
        is_ids(name) and not (own.is_tokenized or own.media) for name, own in columns.items()
    )
    obeys = has_stored_ids and (source.loss or loss) == "causal" and not any(own.train_on for own in stated.values())
    where = {name: Condition(own.in_, own.not_ or [], own.min, own.max) for name, own in (source.where or {}).items()}
    skips = source.on_error == "skip"
    return Recipe(columns or None, vocabulary, reading, transform, skips, obeys_masks=obeys, where=where)


def _made_beside(name: str, column: Column, stated: Mapping[str, Column], vocabulary: Vocabulary | None) -> list[str]:
    """Columns that tokenizing makes. A job may list them too, and they are then not looked for in the files."""
    if not column.is_tokenized or not is_ids(name):
        return []
    is_pair = len(column.text or ()) == 2 or "completion" in column.templates
    segments = vocabulary is not None and vocabulary.has_segments and is_pair
    roles = {ATTENTION_MASK: True, LABELS: column.makes_labels, TOKEN_TYPES: segments}
    names = [beside(name, role) for role, is_made in roles.items() if is_made]
    return [each for each in names if each in stated and not stated[each].stated(*ORIGINS)]


def _column(
    name: str, source: Source, column: Column, vocabulary: Vocabulary | None, widest: int | None
) -> ColumnRecipe:
    if column.audio:
        audio.check_libraries()
        how = reads_cuts(column.audio), source.too_long in ("truncate", "split")
        return ColumnRecipe(
            [column.audio], media=MediaRecipe(column.rate, column.duration, column.offset, column.prefix, *how)
        )
    if column.file:
        return ColumnRecipe([column.file], media=MediaRecipe(0, prefix=column.prefix))
    if not column.is_tokenized or vocabulary is None:
        return ColumnRecipe(
            [column.from_ or name], column.dtype, column.classes, words=column.per and source.words_of(name)
        )
    if column.eos and vocabulary.eos_id is None:
        raise JobError(f"the tokenizer {source.tokenizer} names no end-of-sequence token; remove `eos` from {name!r}")
    accept: list[str] = sorted(set(column.accept))
    template = _template(column) if column.templates else None
    fields = column.text or (column.chat if isinstance(column.chat, list) else [column.words or ""])
    fields = list(dict.fromkeys(map(stored_field, template.fields))) if template else fields
    if column.chat:
        if not vocabulary.templates:
            raise JobError(
                f"the tokenizer {source.tokenizer} has no chat template; choose that of a chat model, "
                "or name a Jinja file in `chat_template`"
            )
        chat = ChatRecipe(column.train_on or "assistant", column.tools, column.eos, accept, column.generation_prompt)
        return ColumnRecipe(fields, column.dtype, chat=chat, template=template)
    # The index cuts a row's end off. That would take the closing token, so such tokenizers cut for themselves.
    cuts = source.too_long == "truncate" and vocabulary.closes and column.special_tokens
    text = TextRecipe(
        column.prefix,
        column.special_tokens,
        eos=column.eos and not (column.special_tokens and vocabulary.ends_with_eos),
        label_last=column.train_on == "last",
        truncate=_cut_at(name, source, column, source.max_length or widest) if cuts else None,
        accept=accept,
        may_stay_open=column.train_on == "last" and not column.eos and "eos" in column.model_fields_set,
        is_split=bool(column.words),
    )
    return ColumnRecipe(fields, column.dtype, text=text, template=template)


def _template(column: Column) -> TemplateRecipe:
    """Besides what the job lists, rows may lack what they usually do: a system's prompt and an instruction's input."""
    fields, stated = column.template_fields, sorted(set(column.optional or ()))
    usual = [
        name
        for name in fields
        if is_system_field(name)
        or column.templates.get("system") == [f"{{{name}}}"]
        or (name in ("input", "context") and "instruction" in fields)
    ]
    optional = sorted({*stated, *usual})
    return TemplateRecipe(column.templates, optional if len(optional) < len(fields) else stated, stated)


def _cut_at(name: str, source: Source, column: Column, row_limit: int | None) -> int | None:
    """The length to which a tokenizer must cut a column, so that the index has nothing left to cut."""
    stated = source.columns or {}
    measured = source.length.sum if isinstance(source.length, LengthSum) else [source.length or name]
    alike = {name, beside(name, LABELS)} if column.makes_labels else {name}
    alike |= {each for each, own in stated.items() if own.per and source.words_of(each) == name}
    limits = [stated[each].max_length for each in alike if each in stated]
    if row_limit and not source.chunk and alike & set(measured):
        shares = [stated[each].max_length if each in stated else None for each in measured]
        if len(measured) > 1 and sum(share or row_limit for share in shares) > row_limit:
            raise JobError(
                f"cutting rows by a sum of lengths would take the closing token from {name!r}; give each of "
                f"{measured} a `max_length`, at most {row_limit} together, or set `too_long: skip`"
            )
        limits.append(row_limit)
    return min(filter(None, limits), default=None)


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # refuses codecs that are not for text
    except (LookupError, ValueError):
        raise JobError(f"`encoding: {name}` is unknown; use a name such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name.removesuffix("-sig")
