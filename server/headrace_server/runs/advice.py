"""Warnings about a run that works, but probably not as its author hopes."""

from collections.abc import Iterator

from headrace_server.planning.advice import advise
from headrace_server.runs.run import Run

OLDER_FILES = (
    "the job's files changed after its first rank opened it, and this rank is served the same older data; "
    "close all its loaders to see the new files"
)


def warnings_for(run: Run) -> list[str]:
    return [*_about_sources(run), *advise(run.train.schedule)]


def _about_sources(run: Run) -> Iterator[str]:
    for name, source in run.record.sources.items():
        if count := source.counts.get("no_target"):
            yield f"source {name!r}: rows with no target are skipped ({count:,}); if that is many, check the labels"
        if count := source.counts.get("first_label"):
            yield (
                f"source {name!r}: a packed row's first label is always ignored, and {count:,} rows have a real one "
                "there; to train on those, start each row with a special token, or use the padded layout"
            )
    for name, source in (run.record.sources | run.record.eval).items():
        yield from (f"source {name!r}: {note}" for note in source.listing.notes)
        if left_out := source.contents.left_out:
            yield f"source {name!r}: the columns {left_out} cannot be served; name the others in `columns`"
        if fault := source.contents.first_fault:
            yield f"source {name!r}: {source.counts.get('broken', 0):,} broken rows are skipped. The first: {fault}"
        own = run.job.sources.get(name) or run.job.eval[name]
        if run.job.smallest_batch_of(own).buckets:
            for column, kind in source.types.items():
                if kind.kind == "scalar" and kind.dtype.startswith("float") and "label" in column:
                    yield (
                        f"source {name!r}: short batches of a bucket are filled with rows whose {column!r} is the pad "
                        "value, which a regression loss does not ignore; "
                        "leave them out with `batch.mask(column)`, or set `drop_remainder`"
                    )
