"""A saved state, and the changes that it carries from `loader.change`.

They lie inside `identity`, as `torch.distributed.checkpoint` loads only the keys that a fresh loader's state has.
A server never sees them there: it gets the job with the changes written in.
"""

import base64
import json
import reprlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from headrace._runtime.world import whole_number
from headrace.errors import JobError, StateError, UsageError
from headrace.job import Change, Job
from headrace.job.memory import MEMORY
from headrace_proto.v1 import headrace_pb2 as pb

STATE_FILE = "headrace.json"  # in a checkpoint's folder
# Longer changes are compressed, as each change of a `path` names all earlier files again.
LONGEST_PLAIN = 2**14

Entry = dict[str, Any]  # of `changes`, as JSON
# At each step where `loader.change` was called, all entries of that step, the job's own among them. So a resume
# can tell those that the job already had from any that were written in later.
Carried = Sequence[Entry]


class Saved(NamedTuple):
    state: pb.State | None = None
    carried: Carried = ()


def state_dict(state: pb.State, step: int, carried: Carried) -> dict[str, Any]:
    identity = state.identity
    if carried:
        text = json.dumps(carried).encode()
        stored = carried if len(text) <= LONGEST_PLAIN else base64.b64encode(zlib.compress(text)).decode()
        identity = json.dumps({"carried": stored, "run": json.loads(identity)}, separators=(",", ":"))
    return {"version": state.version, "step": step, "identity": identity}


def parse_state(saved: Mapping[str, Any]) -> Saved:
    try:
        version, step = whole_number("version", saved["version"], 1), whole_number("step", saved["step"])
        if isinstance(identity := saved["identity"], str):
            carried = []
            if identity.startswith('{"carried":'):
                both = json.loads(identity)
                if isinstance(stored := both["carried"], str):
                    stored = json.loads(zlib.decompress(base64.b64decode(stored)))
                identity, carried = json.dumps(both["run"]), [entry_of(Change(**own)) for own in stored]
            return Saved(pb.State(version=version, step=step, identity=identity), carried)
    except (KeyError, IndexError, TypeError, ValueError, UsageError, JobError, zlib.error):
        pass
    raise StateError(
        f"a state holds the whole numbers `version` and `step` and the string `identity`, found {reprlib.repr(saved)}; "
        "pass what `loader.state_dict()` returned"
    )


def entry_of(change: Change) -> Entry:
    return change.model_dump(mode="json", by_alias=True, exclude_unset=True)


def carried_with(job: Job, carried: Carried, change: Change) -> Carried:
    """`job` has the changes carried so far."""
    at_step = [entry_of(own) for own in (*job.changes, change) if own.step == change.step]
    if f'"{MEMORY}' in json.dumps(at_step):
        raise JobError(
            "a state carries the change, and cannot hold rows, a tokenizer or a function that are in memory; "
            "name files or an entry point, or write the change into the job's `changes`"
        )
    return sorted([own for own in carried if own["step"] != change.step] + at_step, key=lambda own: own["step"])


def job_with(job: Job, carried: Carried) -> Job:
    """What the job already has of these is made only once."""
    if not carried:
        return job
    changes = [Change(**own) for own in carried]
    for change in job.changes:
        if not (made := [own for own in carried if own["step"] == change.step]):
            changes.append(change)
        elif rest := _not_made(change, made):
            changes.append(rest)
    return job.model_copy(update={"changes": []}).with_changes(sorted(changes, key=lambda own: own.step))


def resumed_job(job: Job, saved: Saved) -> Job:
    try:
        return job_with(job, saved.carried)
    except JobError as error:
        raise StateError(
            f"the state carries changes from `loader.change` that do not fit this job ({error}); "
            "resume with the job that the run had"
        ) from None


def _not_made(change: Change, made: list[Entry]) -> Change | None:
    entry, skips = entry_of(change), [own.get("skip") or 0 for own in made]
    # A setting that is made again does no harm, but skips add up.
    if entry.get("skip") in (*skips, sum(skips)):
        del entry["skip"]
        change = Change.model_construct(**{key: getattr(change, key) for key in entry})
    return None if set(_settings(entry)) <= {own for each in made for own in _settings(each)} else change


def _settings(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        for key, own in value.items():
            yield from _settings(own, (*keys, key))
    else:
        yield *keys, json.dumps(value)
