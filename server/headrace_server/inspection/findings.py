"""All findings about a plan. docs/inspecting.md explains each."""

from collections.abc import Iterator, Sequence

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.core.findings import Finding, finding
from headrace_server.core.formatting import counted, short
from headrace_server.inspection.likeness import Figures
from headrace_server.inspection.schedules import unfinished_schedules, zero_rate
from headrace_server.inspection.waste import waste
from headrace_server.runs.run import Run

# A source that is served this often, and this many times as often as another, may be learnt by heart.
MANY_PASSES, UNEVEN_PASSES = 10, 4


def plan_findings(run: Run, plan: Figures, samples: Sequence[Ints]) -> list[Finding]:
    """`plan` has the figures. The loader's warnings are findings too, and are added by the caller."""
    schedule = run.train.schedule
    about_sources = [*_unserved(run, plan), *_repeated(run, plan)]
    return [*zero_rate(schedule), *about_sources, *waste(run, plan, samples), *unfinished_schedules(schedule)]


def _unserved(run: Run, plan: Figures) -> Iterator[Finding]:
    """Over the whole run, however few of its steps are described."""
    schedule, job = run.train.schedule, run.job
    if not (idle := [(number, own) for number, own in enumerate(plan["sources"]) if not own["served_rows"]]):
        return
    served = np.zeros(len(plan["sources"]), bool)
    if schedule.length:
        for references, _ in schedule.through(schedule.length).in_parts(0, schedule.length, 2**18):
            served[schedule.catalog.sources(references)] = True
    for number, own in idle:
        name, source = own["name"], job.sources[own["name"]]
        has_no_weight = source.weight is not None and not any(source.weight.values())
        if served[number] or not (schedule.length or has_no_weight or source.rounds == 0):
            continue
        text = (
            f"Source {name!r} is never served, so its {counted(own['rows'], 'row')} and {short(own['tokens'])} tokens"
        )
        text += " are prepared for nothing."
        setting: Figures | None = None
        if source.rounds == 0:
            remedy, setting = "It has `rounds: 0`. Remove the source, or:", {"sources": {name: {"rounds": None}}}
        elif job.mix.mode == "weighted":
            usual = max(max((other.weight or {0: 1.0}).values()) for other in job.sources.values())
            why = "is 0" if has_no_weight else "is too small, or begins too late, for a run of this length"
            remedy = f"Its weight {why}. Remove the source, or give it a share:"
            setting = {"sources": {name: {"weight": usual}}}
        elif job.mix.mode == "sequential":
            remedy, setting = "The run ends before its turn. Lengthen the run, or mix the sources:", {"mix": "shuffled"}
        else:
            remedy = "The run ends before its turn. Lengthen the run, or give it a share with `mix: weighted`."
        yield finding("unserved_source", text, remedy, setting=setting)


def _repeated(run: Run, plan: Figures) -> Iterator[Finding]:
    fewest = min((own["passes"] for own in plan["sources"] if own["passes"]), default=0)
    for own in plan["sources"]:
        if own["passes"] >= max(MANY_PASSES, UNEVEN_PASSES * fewest):
            text = f"Source {own['name']!r} is served {own['passes']:,.0f} times over, and another {fewest:.2g} times."
            how = "Lower its `weight`" if run.job.mix.mode == "weighted" else "Remove `mix.fillup`, or lower `rounds`"
            yield finding("repeated_source", f"{text} A model may learn it by heart.", f"{how}, or add data to it.")
