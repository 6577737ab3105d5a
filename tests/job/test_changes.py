import numpy as np
import pytest

from headrace.errors import JobError
from headrace.job import Job, Source

BASE = {"sources": {"web": "web"}, "batch": {"max_tokens": 512, "pad_multiple": 8}}
WEIGHTED = {"mix": "weighted", "steps": 100}


def test_each_change_builds_on_the_settings_before_it():
    first = {"step": 5, "batch": {"max_tokens": 256}, "sources": {"web": {"weight": 2, "batch": {"max_rows": 4}}}}
    second = {"step": 9, "accumulate": 2, "sources": {"web": {"chunk": 64}, "math": {"path": "math", "weight": 0.2}}}
    job = Job.load(BASE | WEIGHTED).with_changes([first]).with_changes([second])
    assert job.at(4) == Job.load(BASE | WEIGHTED)
    assert (job.at(5).batch.max_tokens, job.at(5).batch.pad_multiple, job.at(8).accumulate) == (256, 8, 1)
    last, web = job.at(), job.at(9).sources["web"]
    assert (last.accumulate, list(last.sources), web.chunk, web.weight) == (2, ["web", "math"], 64, {0: 2})
    assert (last.batch_of(web).max_rows, last.batch_of(web).max_tokens) == (4, 256)


def test_changes_survive_being_written_out():
    sources = {"web": {"exclude": np.array([3, 1]), "batch": {"max_rows": 4}}, "new": Source(path="new")}
    job = Job.load(BASE | {"changes": [{"step": 5, "sources": sources}]})
    assert job.changes[0].sources["web"].exclude == [3, 1]
    assert Job.from_json(job.to_json()).phases() == job.phases()
    assert Job.load(job.model_dump(by_alias=True)).changes == job.changes
    assert "changes" not in Job.load(BASE).to_json()


def test_buckets_and_limits_replace_each_other():
    buckets = [{"length": 8, "rows": 2}]
    changes = [{"step": 1, "batch": {"buckets": buckets}}, {"step": 1, "batch": {"max_rows": 3}}]
    _, fixed, free = (own.batch for own in Job.load(BASE | {"changes": changes}).phases())
    assert (fixed.max_tokens, len(fixed.buckets), free.buckets, free.max_rows) == (None, 1, None, 3)


def web(**keys):
    return {"sources": {"web": keys}}


@pytest.mark.parametrize(
    ("job", "change", "reason"),
    [
        ({}, {}, "sets nothing"),
        ({}, web(exclude=[]), "sets nothing of source 'web'"),
        ({}, {"step": 2, "skip": 1}, "follows the change at step 3"),
        ({"steps": 7}, {"skip": 1}, "past the end"),
        ({}, {"seed": 3}, "`seed` cannot change"),
        ({}, {"max_tokens": 3}, "belongs under `batch`"),
        ({}, {"sources": {"exclude": [3]}}, "name the source"),
        ({}, {"sources": {"wbe": {"exclude": [3]}}}, r"the sources are \['web'\]"),
        ({}, web(exclude=[-1]), "greater than or equal to 0"),
        ({}, web(weight=1), "no meaning with `mode: shuffled`"),
        ({}, web(columns=["a"]), "columns cannot change"),
        ({}, web(chunk=1024), "the smallest batch fits rows of 512"),
        ({}, web(path=[]), "path is empty"),
        ({}, {"sources": {"new": {"path": "new", "holdout": {"valid": 0.1}}}}, "would add an evaluation set"),
        (web(path="web", chunk=64), web(chunk=None), "cannot be taken away"),
        (web(path="web", chunk=64), web(max_length=128), "change `chunk` instead"),
        (web(path="web", batch={"max_tokens": 64}), {"batch": {"max_tokens": 32}}, "has no effect"),
        (WEIGHTED, web(weight=0), "every source has weight 0"),
        (
            {"mix": {"mode": "weighted", "temperature": 2}, "steps": 9, "sources": {"web": "web", "code": "code"}},
            web(weight=2),
            r"give one to \['code'\]",
        ),
        ({"ramp": {"of": "accumulate", "stages": {0: 1, 1: 2}}}, {"accumulate": 1}, "set by the ramp"),
        ({"ramp": {"of": "max_rows"}}, {"batch": {"max_rows": 3}}, "set by the ramp"),
    ],
)
def test_a_change_with_no_meaning_is_refused(job, change, reason):
    job = Job.load(BASE | job | {"changes": [{"step": 3, "skip": 1}]})
    with pytest.raises(JobError, match=reason):
        job.with_changes([{"step": 7} | change])
