"""Words the entry of `changes` that would do what a user meant by editing a job, or its files, before a resume."""

import json
from collections.abc import Sequence
from typing import Any

from headrace.job import Batching, Source
from headrace.job.batching import REPLACED_BY_BUCKETS
from headrace.job.memory import MEMORY
from headrace_server.core.findings import yaml_line
from headrace_server.planning.timeline import Clock
from headrace_server.runs.data_differences import covers, difference_of
from headrace_server.runs.identity import REMEDIES, Identity, SourceIdentity
from headrace_server.runs.requests import NO_STAGES
from headrace_server.runs.run import Run
from headrace_server.storage.cache import Cache

# A server sends only the first 3,500 bytes of a message, and half an entry would be worse than none.
MOST_ENTRY_BYTES, MOST_NAMES_BYTES, MOST_UNDONE_BYTES = 2000, 1000, 900
BATCH = "batch."


def suggestion(cache: Cache, run: Run, now: Identity, saved: Identity, step: int) -> str:
    """What to add to a refusal. It is empty if no change would help."""
    schedule = run.train.schedule
    if not 0 < step < (schedule.length or step + 1):
        return ""
    edits = _Edits(cache, run, schedule.through(step).clock_at(step - 1))
    edits.compare(saved, now)
    entry = {"step": step} | edits.keys | ({"sources": edits.sources} if edits.sources else {})
    text = "{" + yaml_line(entry) + "}"
    if len(entry) == 1 or MEMORY in text or len(text.encode()) > MOST_ENTRY_BYTES:
        return ""
    undo = "; ".join(dict.fromkeys(edits.undo)).encode()
    undone = undo[:MOST_UNDONE_BYTES].decode(errors="ignore") + " ..." * (len(undo) > MOST_UNDONE_BYTES)
    where = "among the job's, in the order of the steps" if run.written.changes else "to the job"
    first = f"First {undone}. Then add" if undo else "Add"
    but = ", except for the rows that it takes away" * edits.removes
    advice = f"A change can do this from step {step:,} on, with no row repeated or lost{but}. {first} this {where}:"
    return f".\n{advice}\n\nchanges:\n  - {text}"


class _Edits:
    """Gathers the keys of the entry, and what must be undone for the past to be as it was."""

    def __init__(self, cache: Cache, run: Run, clock: Clock) -> None:
        self._cache, self._run, self._job, self._clock = cache, run, run.written, clock
        self.keys: dict[str, Any] = {}
        self.sources: dict[str, dict[str, Any]] = {}
        self.undo: list[str] = []
        self.removes = False

    def compare(self, saved: Identity, now: Identity) -> None:
        job = self._job
        is_weighted = saved.settings.get("mix.mode") == "weighted"
        old, new = (
            {name: own for name, own in each.sources.items() if own.was_served(self._clock)} for each in (saved, now)
        )
        # Giving a lone source a neighbour means naming it, as it was `train` by default.
        gone = {own.data: name for name, own in old.items() if name not in now.sources}
        names = {name: name if name in saved.sources else gone.pop(own.data, None) for name, own in now.sources.items()}
        for key in {**saved.settings, **now.settings}:
            if saved.settings.get(key) != now.settings.get(key) and (key != "normalize" or job.normalize):
                self._restore(key, saved.settings.get(key), "which cannot change")
        self._compare_batches(
            {name: (saved.sources[own], now.sources[name]) for name, own in names.items() if own}, saved, now
        )
        before, after = (list(each.staged.get("accumulate", NO_STAGES).stages.values()) for each in (saved, now))
        if len(before) == len(after) == 1 and before != after:  # and so no ramp sets it
            self.keys["accumulate"] = job.accumulate
            self._restore("accumulate", int(before[0]))
        if saved.ranks != now.ranks:
            self.keys["ranks"] = now.ranks
            self._restore("ranks", saved.ranks)
        for name, earlier in names.items():
            if earlier:
                self._compare_source(name, earlier, saved.sources[earlier], now.sources[name])
            elif name in new:
                self._add_source(name, is_weighted)
        for name in gone.values():
            self.undo.append(f"put back source {name!r}")
            if is_weighted:
                self._set(name, "weight", 0)

    def _set(self, source: str, key: str, value: Any) -> None:
        self.sources.setdefault(source, {})[key] = value

    def _restore(self, key: str, value: Any, note: str = "") -> None:
        shown = value if isinstance(value, str) else json.dumps(value)
        self.undo.append(
            (f"remove `{key}`" if value is None else f"set `{key}` back to {shown}") + f", {note}" * bool(note)
        )

    def _compare_batches(
        self, pairs: dict[str, tuple[SourceIdentity, SourceIdentity]], saved: Identity, now: Identity
    ) -> None:
        """A state has each source's settings, and does not say which of them came from the job's `batch`."""
        job, ramped = self._job, {*saved.staged, *now.staged}
        for key in (own for own in Batching.model_fields if BATCH + own not in ramped):
            found = {name: [own.settings.get(BATCH + key) for own in pair] for name, pair in pairs.items()}
            stating = [name for name in pairs if (own := job.sources[name].batch) and key in own.model_fields_set]
            others = [own for name, own in found.items() if name not in stating]
            is_shared = all(own == others[0] for own in others)
            for name, (before, after) in found.items():
                if before == after:
                    continue
                is_own = name in stating or not is_shared
                self._restore(f"sources.{name}." * is_own + BATCH + key, before)
                if not (key in REPLACED_BY_BUCKETS and job.batch_of(job.sources[name]).buckets):
                    keys = self.sources.setdefault(name, {}) if is_own else self.keys
                    keys.setdefault("batch", {})[key] = Batching.model_fields[key].default if after is None else after

    def _compare_source(self, name: str, earlier: str, old: SourceIdentity, new: SourceIdentity) -> None:
        where, source = f"sources.{earlier}.", self._job.sources[name]
        if name != earlier:
            self.undo.append(f"call source {name!r} {earlier!r} again")
        for key in {**old.settings, **new.settings}:
            before, after = old.settings.get(key), new.settings.get(key)
            if before == after or key.startswith(BATCH) or key in REMEDIES:
                continue
            # A `chunk` takes the place of the limit on rows, and cannot be taken away.
            is_replaced = source.chunk and key in ("max_length", "too_long")
            is_changeable = key in ("max_length", "too_long") or (key == "chunk" and after)
            self._restore(where + key, before, "" if is_changeable or is_replaced else "which cannot change")
            if is_changeable and not is_replaced:
                self._set(earlier, key, getattr(source, key))
        if old.weight and new.weight and old.weight.past(self._clock) != new.weight.past(self._clock):
            self._restore(where + "weight", _weight(old.weight.stages))
            self._set(earlier, "weight", _weight(new.weight.stages))
        if old.data != new.data and source.path:
            self._compare_files(name, earlier, old.data, source)

    def _compare_files(self, name: str, earlier: str, digest: str, source: Source) -> None:
        record, path, key = self._run.record, list(source.path), f"`sources.{earlier}.path`"
        found = difference_of(self._cache, record.user, digest, record.sources[name])
        self.removes |= found is None or bool(found.removed or found.removed_rows)
        if found is None:
            self.undo.append(
                f"make sure that the state is this job's, and that files of {earlier!r} were only added or taken away; "
                f"put {key} and any missing file back; in the entry's `path`, also name each new file that the old "
                "`path` matches"
            )
        elif found.rewritten or not found.kept:
            if found.are_edited or not found.kept:
                self.undo.append(f"restore {_listed(found.rewritten or found.removed)}")
            else:
                self.undo.append(f"restore any `where`, `holdout`, `columns` or `tokenizer` of {earlier!r}")
            if found.removed_rows:
                self._set(earlier, "exclude", found.removed_rows)
            if not (found.removed_rows and (found.added or found.removed)):
                return
        if found:
            further = [own for own in path if not any(covers(own, file) for file in found.kept)]
            if further or any(not any(covers(own, file) for own in path) for file in found.removed):
                self.undo.append(f"put {key} back as it was")
            if found.removed:
                self.undo.append(f"keep {_listed(found.removed)} readable, or else keep the cache")
            # Named beside the entry that matches them, they stay out of the earlier steps even if the cache is lost.
            unnamed = [file for file in found.added if not any(covers(own, file) for own in further)]
            path += unnamed if len(json.dumps(unnamed)) <= MOST_NAMES_BYTES else []
        self._set(earlier, "path", path)

    def _add_source(self, name: str, is_weighted: bool) -> None:
        keys = self._job.sources[name].model_dump(mode="json", by_alias=True, exclude_unset=True)
        self.undo.append(f"take source {name!r} out of `sources`")
        if (weight := keys.pop("weight", None)) and is_weighted:
            keys["weight"] = _weight(weight)
        self.sources[name] = keys


def _weight(stages: dict[Any, float]) -> Any:
    return {int(start): own for start, own in stages.items()} if len(stages) > 1 else next(iter(stages.values()), 1)


def _listed(files: Sequence[str]) -> str:
    return files[0] + f" and {len(files) - 1:,} more" * (len(files) > 1)
