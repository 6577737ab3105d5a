"""Lets a run go on although this release reads its files more correctly than the one that saved its state."""

from typing import get_args

from headrace.job import Job
from headrace.job.sources import Column, Fault, Source
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.formats import delimited, format_of

# The first reader checked no chat, so its runs have been training on rows that are now broken.
FIRST_CHECKING_READER = 2
FAULTS = list(get_args(Fault))


def accepting_faults(job: Job) -> Job:
    """The job with every fault of its chats accepted, which keeps the rows that such a run had."""
    if not any(map(_checked_columns, (*job.sources.values(), *job.eval.values()))) or accepts_faults(job):
        return job

    def accepting(source: Source) -> Source:
        own = {name: column.model_copy(update={"accept": FAULTS}) for name, column in _checked_columns(source).items()}
        return source.model_copy(update={"columns": (source.columns or {}) | own}) if own else source

    sections = {"sources": job.sources, "eval": job.eval}
    return job.model_copy(
        update={key: {name: accepting(each) for name, each in own.items()} for key, own in sections.items() if own}
    )


def accepts_faults(job: Job) -> bool:
    columns = [
        own for source in (*job.sources.values(), *job.eval.values()) for own in _checked_columns(source).values()
    ]
    return bool(columns) and all(column.accept == FAULTS for column in columns)


def may_read_otherwise(source: PreparedSource) -> bool:
    """Whether the first reader may have made other rows of the same files. Its digests cannot tell."""
    recipe = source.listing.recipe
    formats = {format_of(file, recipe.reading) for file in source.listing.files}
    skips_otherwise = recipe.skip_broken and ("broken" in source.counts or any(each.IS_TEXT for each in formats))
    return source.contents.is_corrected or delimited in formats or skips_otherwise


def _checked_columns(source: Source) -> dict[str, Column]:
    return {name: column for name, column in (source.columns or {}).items() if column.makes_labels}
