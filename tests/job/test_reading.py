"""Job files as people type and save them."""

import pickle
from pathlib import Path

import pytest

from headrace.errors import JobError
from headrace.job import Job

CLEAN = """\
name: café
epochs: 3
shuffle: false
loss: causal
sources:
  wiki:
    path: data/wiki.parquet
batch:
  max_tokens: 16000
lr: {schedule: cosine, warmup_ratio: 0.03}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Job.load(tmp_path / "job.yaml")

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# my run\n---\n\n" + CLEAN.replace("\n", "  \n\n") + "...\n",
        CLEAN.replace("16000", "16_000"),
        CLEAN.replace("16000", "16e3"),
        CLEAN.replace("16000", "016000"),
        CLEAN.replace("16000", "'16000'"),
        CLEAN.replace("0.03", "3e-2"),
        CLEAN.replace("false", "No"),
        CLEAN.replace("causal", "Causal").replace("cosine", "COSINE"),
        CLEAN.replace("\n    path: data/wiki.parquet", " data/wiki.parquet"),
        CLEAN + "eval:\n  # valid: data/valid.parquet\nmix:\nramp:\n",
        CLEAN.replace("  max_tokens: 16000", "  <<: {max_tokens: 1}\n  max_tokens: 16000"),
    ],
    ids=lambda _: "",
)
def test_another_spelling_is_the_same_job(load, content):
    assert load(content).model_dump() == load(CLEAN).model_dump()


@pytest.mark.parametrize("name", ["no", "2024-05-01", "007", "1.10"])
def test_a_name_stays_as_typed(load, name):
    job = load(CLEAN.replace("café", name).replace("wiki:", f"{name}:"))
    assert (job.name, list(job.sources)) == (name, [name])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (CLEAN + "epochs: 4\n", "line 11 repeats the key `epochs`"),
        (CLEAN + "ramp: {stages: {0: 1, 1000: 2, 1e3: 4}}\n", "two stages begin at 1000"),
        (CLEAN.replace("16000", "16.000"), "decimal point or separate thousands"),
        (CLEAN.replace("16000", "16,000"), "batch.max_tokens: .* found '16,000'"),
        (CLEAN.replace("16000", "16k"), "batch.max_tokens: .* found '16k'"),
        (CLEAN.replace("0.03", "0,03"), "lr.03: .*comma"),
        (CLEAN.replace("0.03", "3%"), "lr.warmup_ratio: .* found '3%'"),
        (CLEAN.replace("  max_tokens", "\tmax_tokens"), "not valid YAML.*Line 9 has a tab"),
        (CLEAN.replace("epochs: 3", "epochs:\xa03"), "not valid YAML.*has a no-break space"),
        (CLEAN.replace("  max_tokens", "max_tokens"), "it belongs under `batch`"),
        (CLEAN.encode("cp1252"), "save the job file as UTF-8"),
        (CLEAN + "---\n" + CLEAN, "single document"),
        (CLEAN.replace("café", "!!python/name:os.system ''"), "not valid YAML"),
        (CLEAN.replace("epochs: 3", "epochs: !!int three"), "not valid YAML"),
        ("", "expected keys such as `sources`"),
        ("[" * 5000, "not valid YAML"),
        ("#" * (5 * 2**20), "at most 4 MiB"),
    ],
    ids=lambda _: "",
)
@pytest.mark.slow
def test_an_unclear_file_is_refused_with_its_path_and_the_cause(load, content, reason):
    with pytest.raises(JobError, match=f"job.yaml: .*{reason}"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(JobError, match=r"nowhere\.yaml: cannot read the job file"):
        Job.load(tmp_path / "nowhere.yaml")


def test_a_job_survives_json_and_pickle_with_what_each_source_states():
    sources = {"a": {"path": Path("x"), "weight": {0: 1, 9: 2}, "batch": {"pad_multiple": 1}}, "b": ["y", "z"]}
    ramp = {"of": "accumulate", "unit": "steps", "stages": {0: 1, 5: 2}}
    job = Job(sources=sources, batch={"max_rows": 4, "pad_multiple": 8}, mix="weighted", steps=20, ramp=ramp)
    for copy in Job.from_json(job.to_json()), pickle.loads(pickle.dumps(job)):
        assert copy == job
        assert [copy.batch_of(source).pad_multiple for source in copy.sources.values()] == [1, 8]


def test_a_job_written_out_whole_reads_back_the_same():
    sources = {"a": {"path": "x", "batch": {"max_rows": 2}}}
    job = Job(sources=sources, batch={"max_tokens": 64, "pad_multiple": 8}, eval={"valid": "y"})
    copy = Job.load(job.model_dump())
    assert copy.batch_of(copy.sources["a"]) == job.batch_of(job.sources["a"])


def test_a_source_may_swap_buckets_for_limits_or_limits_for_buckets():
    buckets = {"buckets": [{"length": 8, "rows": 2}]}
    for shared, own in (buckets, {"max_rows": 3}), ({"max_rows": 3}, buckets):
        job = Job(sources={"a": {"path": "x", "batch": own}}, batch=shared)
        assert job.batch_of(job.sources["a"]).model_dump(exclude_defaults=True) == own


def test_evaluation_takes_the_end_of_the_ramp_and_drops_nothing():
    sets = {"plain": "y", "own": {"path": "z", "batch": {"max_rows": 5}}}
    job = Job(sources="x", ramp={"start": 2, "end": 16}, batch={"drop_remainder": True}, eval=sets)
    batches = [job.eval_batch_of(source) for source in job.eval.values()]
    assert [(batch.max_rows, batch.drop_remainder) for batch in batches] == [(16, False), (5, False)]
