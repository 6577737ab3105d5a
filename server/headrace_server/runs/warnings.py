"""Warnings about a run that works, but probably not as its author hopes."""

from collections import Counter
from collections.abc import Iterator

from headrace_server.core.findings import QUOTE, RunWarning
from headrace_server.core.formatting import counted
from headrace_server.datasets.prepared import Amount, PreparedSource
from headrace_server.ingest.named_files import FOUND
from headrace_server.ingest.splits import notes_on_overlap
from headrace_server.runs.plan_warnings import batch_setting, plan_warnings
from headrace_server.runs.run import Run, Split
from headrace_server.runs.slots import largest_batch

AUDIO_FIELDS = "audio", "recording"
OLDER_FILES = (
    "the job's files changed after its first rank opened it, and this rank is served the same older data; "
    "close all its loaders to see the new files"
)
# A source that loses more than this share of its tokens or of its targets draws a warning.
WARNING_SHARE = 0.05
CAUSES = {
    "too_long": "`too_long: skip` leaves out {}",
    "truncated": "`too_long: truncate` cuts {}",
    "no_target": "it skips {} for want of a target",
}
RAISE_LIMIT = "raise `max_length`, and the batch's limit if that is too low"


def warnings_for(run: Run) -> list[RunWarning]:
    about_sources = [RunWarning("data", own) if isinstance(own, str) else own for own in _about_sources(run)]
    return [*about_sources, *_about_changes(run), *_about_sizes(run), *plan_warnings(run.train.schedule)]


def _about_changes(run: Run) -> Iterator[RunWarning]:
    """Two slips in an entry that would repeat or lose a whole source."""
    record, first = run.record, run.written.sources
    for name, source in record.sources.items():
        for other in first if name not in first else ():
            theirs = record.sources[other].listing
            shared = set(source.listing.files) & set(theirs.files)
            if shared and source.listing.recipe == theirs.recipe:
                message = (
                    f"a change adds source {name!r}, which reads {min(own.name for own in shared)} as {other!r} does, "
                    f"so those rows come twice in a pass; if it is meant to change that source, call it {other!r}"
                )
                yield RunWarning("data", message)
    known = {name: len(source.listing.files) for name, source in record.sources.items()}
    for own in record.revised:
        before, known[own.name] = known[own.name], sum(len(each.listing.files) for each in record.groups_of(own))
        if len(own.removed) == before < known[own.name]:
            message = (
                f"the change at step {run.written.changes[own.change].step:,} takes away all earlier files of source "
                f"{own.name!r}, with the rows that they have not served; to add files, list the old `path` beside them"
            )
            yield RunWarning("lost_data", message)


def _about_sizes(run: Run) -> Iterator[RunWarning]:
    for kind, split in ("source", run.train), *(("evaluation set", own) for own in run.eval.values()):
        for number, name in enumerate(split.job.sources):
            source = split.datasets[number].source
            notes = (RunWarning("data", note) for note in source.notes)
            for own in *notes, *_about_losses(source, name), *_about_slots(split, number, name):
                yield RunWarning(own.kind, f"{kind} {name!r}: {own.message}", own.setting if kind == "source" else None)


def _about_slots(split: Split, number: int, name: str) -> Iterator[RunWarning]:
    schedule, rules = split.schedule, split.datasets[number].source.rules
    if not split.job.smallest_batch_of(split.job.sources[name]).max_tokens:
        return
    # An endless run is not planned further for the sake of a warning.
    largest = largest_batch(split, number, schedule.length or schedule.epoch_at(0)[1] or 1)
    if not largest or not largest.max_tokens or largest.slots <= largest.max_tokens:
        return
    names, limit = list(largest.widths), largest.max_tokens
    searched = "" if largest.is_exact and schedule.length else " early in the run"
    what = "a row's tokens but not each column's padding" if rules.summed else "one sequence of a row"
    first = "" if set(names) <= set(rules.measured) else "remove `length`, and then "
    message = (
        f"`max_tokens: {limit}` does not bound a whole batch, as it counts {what}: the largest{searched} holds "
        f"{largest.slots:,} slots in {' and '.join(map(repr, names))}. If that is too many, {first}divide `max_tokens` "
        f"by {len(names)}: with {limit // len(names)}, no batch holds more than {limit:,}. "
        "Or limit batches by `max_rows` and `max_length` alone"
    )
    setting = None if first else batch_setting(split.job, name, max_tokens=limit // len(names))
    yield RunWarning("large_batch", message, setting)


def _about_sources(run: Run) -> Iterator[str | RunWarning]:
    held_out = {name: source.listing.files for name, source in run.record.eval.items()}
    for name, source in run.record.sources.items():
        own_sets = run.job.sources[name].holdout or {}
        others = {other: files for other, files in held_out.items() if other not in own_sets}
        yield from (f"source {name!r}: {note}" for note in notes_on_overlap(source.listing.files, others))
        if count := source.counts.get("no_target", 0) - source.counts.get("one_sided", 0):
            message = f"source {name!r}: rows with no target are skipped ({count:,}); if that is many, check the labels"
            yield RunWarning("no_target", message)
        if count := source.counts.get("first_label", 0):
            yield (
                f"source {name!r}: a packed row's first label is always ignored, and {count:,} rows have a real one "
                "there; to train on those, start each row with a special token, or use the padded layout"
            )
    for name, source in (run.record.sources | run.record.eval).items():
        yield from (f"source {name!r}: {note}" for note in source.listing.notes)
        if left_out := source.contents.left_out:
            hint = "".join(f", and decode audio with `{{audio: {own}}}`" for own in left_out if own in AUDIO_FIELDS)
            yield f"source {name!r}: the columns {left_out} cannot be served; name the others in `columns`" + hint
        remarks = Counter[str]()
        for remark, count in source.contents.remarks.items():
            if run.record.user or not remark.startswith(FOUND):
                remarks[remark.removeprefix(FOUND)] += count
        for remark, count in remarks.items():
            yield f"source {name!r}, in {count:,} of {sum(source.contents.file_rows):,} rows: {remark}"
        for unseen in source.listing.recipe.never_filled(source.contents.filled):
            yield f"source {name!r}: no row has a value in the field {unseen!r}; check its name in `columns`"
        if fault := source.contents.first_fault:
            yield f"source {name!r}: {source.counts.get('broken', 0):,} broken rows are skipped.{QUOTE}{fault}"
        if count := source.contents.repeated_headers:
            yield (
                f"source {name!r}: rows that equal their table's header are skipped ({count:,}). "
                f"The first: {source.contents.first_repeat}"
            )
        own = run.job.sources.get(name) or run.job.eval[name]
        if run.job.smallest_batch_of(own).has_fixed_shapes:
            for column, kind in source.types.items():
                if kind.kind == "scalar" and kind.dtype.startswith("float") and "label" in column:
                    yield (
                        f"source {name!r}: short batches of a bucket are filled with rows whose {column!r} is the pad "
                        "value, which a regression loss does not ignore; "
                        "leave them out with `batch.mask(column)`, or set `drop_remainder`"
                    )


def shares_of(amount: Amount, source: PreparedSource) -> tuple[float, float]:
    """Of the source's tokens, and of its targets."""
    whole = source.whole
    return amount.tokens / max(1, whole.tokens), amount.targets / max(1, whole.targets)


def _about_losses(source: PreparedSource, name: str) -> Iterator[RunWarning]:
    counts, rules = source.counts, source.rules
    lost = {reason: amount for reason, amount in source.lost.items() if reason in CAUSES}
    summed = sum(lost.values(), Amount())
    if max(shares := shares_of(summed, source)) > WARNING_SHARE:
        parts = [
            f"{share:.1%} of its {unit} ({amount:,} of {whole:,})"
            for unit, share, amount, whole in [
                ("tokens", shares[0], summed.tokens, source.whole.tokens),
                ("targets" if rules.targets_from else "rows", shares[1], summed.targets, source.whole.targets),
            ]
            if amount
        ]
        causes = [CAUSES[reason].format(counted(counts[reason], "row")) for reason in lost]
        can_split = not rules.summed and len(set(rules.groups.values())) == 1 and rules.targets_from
        remedy = RAISE_LIMIT + ", or serve long rows in pieces with `too_long: split`" * bool(can_split)
        message = (
            f"{' and '.join(parts)} are never served, as {', and '.join(causes)}; "
            f"{remedy if lost.keys() - {'no_target'} else 'check the labels'}"
        )
        splits = can_split and lost.keys() - {"no_target"}
        yield RunWarning("lost_data", message, {"sources": {name: {"too_long": "split"}}} if splits else None)
    if count := counts.get("one_sided"):
        message = (
            f"a pair needs a target in each of {rules.sides}, and those that lack one are skipped ({count:,}); "
            + (f"if truncation cut their answers off, {RAISE_LIMIT}" if "truncated" in counts else "check the labels")
        )
        yield RunWarning("lost_data", message)
    if count := counts.get("no_stop"):
        message = (
            f"truncation cuts the stop token off {counted(count, 'row')}, so the model does not learn to stop there; "
            f"{RAISE_LIMIT}, or set `too_long: skip`"
        )
        yield RunWarning("no_stop", message, {"sources": {name: {"too_long": "skip"}}})
