"""A run's changes, as `plan`, `rows` and the status page show them."""

import json
from typing import Any

from typing_extensions import TypedDict

from headrace.job import Change
from headrace_server.planning.schedule import Schedule

SHOWN_ITEMS = 4


class ChangeInfo(TypedDict):
    step: int
    text: str
    steps_before: int | None  # the run's length without the changes from this step on
    steps: int | None  # and without those after this step
    skipped_rows: int


def describe_changes(schedule: Schedule) -> list[ChangeInfo]:
    described = list[ChangeInfo]()
    for phase in schedule.phases:
        if phase.change:
            skipped = schedule.catalog.records(phase.skipped[~phase.skipped["dummy"]])
            described.append(
                {
                    "step": phase.start,
                    "text": text_of(phase.change),
                    "steps_before": schedule.phase_at(max(0, phase.start - 1)).length,
                    "steps": schedule.phase_at(phase.start).length,
                    "skipped_rows": int(skipped["rows"].sum()),
                }
            )
    return described


def text_of(change: Change) -> str:
    """Much as it is written in a job, with long lists cut short."""
    return _shown(change.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"step"}))[1:-1]


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        if value.keys() == {"0"} and isinstance(value["0"], float):  # a weight without stages
            return f"{value['0']:g}"
        return "{" + ", ".join(f"{key}: {_shown(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        more = [f"and {len(value) - SHOWN_ITEMS:,} more"] * (len(value) > SHOWN_ITEMS)
        return "[" + ", ".join([*map(_shown, value[:SHOWN_ITEMS]), *more]) + "]"
    return value if isinstance(value, str) else json.dumps(value)
