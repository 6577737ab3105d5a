"""A job with no meaning is refused when it is read, with the key and the reason."""

import re

import pytest
import yaml

import headrace.job
from headrace.errors import JobError
from headrace.job import Job

BASE = {"sources": "rows.parquet", "batch": {"max_tokens": 512}}
WEIGHTED = "steps: 9, mix: weighted"
BUCKETS = "buckets: [{length: 8, rows: 2}]"

REFUSALS = {
    # Keys and values
    "epoch: 3": "epoch: unknown key; did you mean `epochs`?",
    "max_tokens: 3": "it belongs under `batch`",
    "batch: {max_token: 3}": "batch.max_token: unknown key; did you mean `max_tokens`?",
    "batch: {max_rows: 2, shuffle: false}": "it belongs at the top of the job",
    "batch: {batch_size: 8}": "did you mean `max_rows`?",
    "sources: {a: {path: x, colums: [y]}}": "sources.a.colums: unknown key; did you mean `columns`?",
    "sources: {a: {path: x, columns: {y: {sid: left}}}}": "did you mean `side`?",
    "sources: {path: x, columns: [y]}": "give the source a name",
    "sources: {a: {columns: [y]}}": "sources.a: the key `path` is required",
    "sources: {}": "sources: ",
    "batch: {max_tokens: 0}": "batch.max_tokens: expected greater than or equal to 1, found 0",
    "batch: {max_tokens: true}": "batch.max_tokens: expected a whole number",
    "batch: {max_tokens: 1.5}": "found 1.5",
    "batch: 32": "batch: expected a mapping of keys, found 32",
    "batch_size: 8": "`max_rows` belongs under `batch`",
    "epochs: 0": "epochs: ",
    "epochs: forever": "endless",
    "ranks: 1000000": "ranks: expected less than or equal to 65536",
    "mix: round_robin": "'shuffled', 'sequential', 'together' or 'weighted', found 'round_robin'",
    "lr: {schedule: cosine, warmup_ratio: .nan}": "lr.warmup_ratio",
    "lr: 0.001": "the rate itself is set on the optimizer",
    # Length
    "epochs: 2, steps: 9": "`epochs` and `steps` both set the run's length",
    "epochs: endless, lr: cosine": "set `lr.steps`",
    # Batches
    "batch: {}": "sources.train has no batch limit",
    "batch: {max_tokens: 4, pad_multiple: 8}": "pad_multiple 8 is above max_tokens 4",
    "sources: {a: {path: x, max_length: 513}}": "sources.a.max_length is 513, but the smallest batch fits rows of 512",
    "sources: {a: {path: x, chunk: 513}}": "sources.a.chunk is 513",
    f"batch: {{{BUCKETS}, max_rows: 4}}": "replaces the other limits; remove `max_rows`",
    "batch: {buckets: [{length: 8, rows: 2}, {length: 8, rows: 1}]}": "must ascend, found [8, 8]",
    "loss: causal, batch: {layout: packed, max_rows: 4}": "up to `max_tokens`; set it",
    "batch: {layout: packed, max_tokens: 64}": "needs token targets",
    "loss: causal, batch: {layout: packed, max_tokens: 64, rows_multiple: 2}": "`rows_multiple` has no meaning",
    # Ramps
    "ramp: {of: max_tokens, start: 64, end: 128}": "set by the ramp and by batch.max_tokens",
    "ramp: {}, sources: {a: {path: x, batch: {max_rows: 2}}}": "by sources.a.batch.max_rows",
    "ramp: {of: accumulate, start: 1, end: 2}, accumulate: 2": "set by the ramp and by its own key",
    f"ramp: {{}}, batch: {{{BUCKETS}}}": "ramp `accumulate` instead",
    "ramp: {unit: steps}": "can change only between epochs",
    "ramp: {stages: {1: 4}}": "begin at 0",
    "ramp: {stages: {0: 4}, end: 8}": "`end` has no meaning with `kind: stages`",
    "ramp: {kind: linear, stages: {0: 4}}": "`stages` has no meaning with `kind: linear`",
    "ramp: {gamma: 2}": "`gamma` has no meaning",
    "ramp: {of: accumulate, start: 1, end: 100000}": "past its limit of 65,536",
    "ramp: {of: accumulate, end: 4}": "give both for `accumulate`",
    "batch: {}, ramp: {of: max_tokens, start: 8, end: 64}, sources: {a: {path: x, max_length: 9}}": "fits rows of 8",
    # Mixing
    "mix: weighted, epochs: 2": "give the run's length as `steps` or `tokens`",
    f"{WEIGHTED}, curriculum: 1": "remove `curriculum`",
    "steps: 9, mix: {mode: weighted, fillup: true}": "remove `mix.fillup`",
    f"{WEIGHTED}, ramp: {{of: accumulate, start: 1, end: 2}}": "`unit: steps` or `unit: tokens`",
    f"{WEIGHTED}, sources: {{a: {{path: x, rounds: 3}}}}": "remove sources.a.rounds",
    f"{WEIGHTED}, sources: {{a: {{path: x, weight: {{0: 1, 5: 0}}}}}}": "every source has weight 0 from 5 on",
    f"{WEIGHTED}, sources: {{a: {{path: x, weight: -1}}}}": "sources.a.weight",
    "mix: {temperature: 2}": "mix.temperature has no meaning with `mode: shuffled`",
    "sources: {a: {path: x, weight: 2}}": "sources.a.weight has no meaning",
    "sources: {a: {path: x, rounds: 0}}": "an epoch would be empty",
    "mix: together, sources: {a: {path: x, rounds: 1}, b: {path: y, rounds: 2}}": "make `rounds` equal",
    # Learning rate
    "lr: {schedule: linear, warmup_steps: 1, warmup_ratio: 0.1}": "not both",
    "lr: {schedule: linear, warmup_steps: 0.1}": "lr.warmup_steps",
    "lr: {schedule: linear, power: 2}": "`power` has no meaning with `linear`",
    "lr: {scale: sqrt}": "this job has no `ramp`",
    # Evaluation
    "eval: {valid: {path: x, rounds: 2}}": "eval.valid.rounds has no meaning",
    "eval: {valid: {path: x, batch: {drop_remainder: true}}}": "would leave rows unevaluated",
    "eval: valid.parquet": "give the set a name",
}


@pytest.mark.parametrize(("keys", "reason"), REFUSALS.items(), ids=REFUSALS)
def test_a_mistake_is_refused_with_its_reason(keys, reason):
    with pytest.raises(JobError, match=re.escape(reason)):
        Job.load(BASE | yaml.safe_load(f"{{{keys}}}"))


def test_the_constructor_and_json_refuse_in_the_same_words():
    with pytest.raises(JobError, match="did you mean `epochs`"):
        Job(**BASE, epoch=2)
    with pytest.raises(JobError, match="did you mean `epochs`"):
        Job.from_json('{"sources": "x", "batch": {"max_rows": 1}, "epoch": 2}')


@pytest.mark.parametrize("job", [None, 3, ["rows.parquet"], b"sources: x", {1: 2}])
def test_what_is_no_job_at_all_is_refused(job):
    with pytest.raises(JobError):
        Job.load(job)


@pytest.mark.parametrize("section", ["Batching", "Bucket", "Column", "LearningRate", "Mix", "Ramp", "Source"])
def test_a_section_built_on_its_own_refuses_with_a_job_error(section):
    with pytest.raises(JobError, match="nonsense: unknown key"):
        getattr(headrace.job, section)(nonsense=1)


def test_several_mistakes_are_reported_together():
    with pytest.raises(JobError) as refusal:
        Job.load(BASE | {"seed": "x", "accumulate": 0})
    assert [line.split(":")[0] for line in str(refusal.value).splitlines()] == ["seed", "accumulate"]
