"""What users stored with a release must open in every later one.

Each folder of stored/ was written by one release: a job, its data, a state, the steps that follow it, and a cache.
Never change one. A release with a new format adds its own.
"""

import json
import shutil
import subprocess
from pathlib import Path

import grpc
import pyarrow as pa
import pytest

import headrace
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from tests.support.data import bytes_of
from tests.support.servers import HEADRACE, Server

RANKS = 3
CHECKSUM_DIGITS = 32


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "release"))
    return folder


def stored(name):
    return json.loads(Path(name).read_text())


def stored_run():
    (path,) = Path("cache").glob("*/runs/*/*")
    return json.loads(path.read_bytes()[CHECKSUM_DIGITS:])


def blocks_in_cache():
    return {path.name: path.read_bytes() for path in Path("cache").glob("*/blocks/*/*")}


def holds(record, earlier):
    """Whether a record says all that an earlier one did. It may have more fields."""
    if isinstance(earlier, dict):
        return all(name in record and holds(record[name], value) for name, value in earlier.items())
    if isinstance(earlier, list):
        return len(record) == len(earlier) and all(map(holds, record, earlier))
    return record == earlier


def command(*words):
    return json.loads(subprocess.run([*HEADRACE, *words, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def steps_after(state, rank, world_size):
    with headrace.Loader("job.yaml", rank=rank, world_size=world_size, state=state) as loader:
        return list(loader)


def order_of(steps):
    return [[[batch.source, batch.row_ids.tolist()] for batch in step] for step in steps]


def read(channel, run, rank, first_step):
    """The order of a rank's remaining steps, and each source's tokens, as the protocol gives them."""
    names, steps = list(run["sources"]), []
    tokens = {name: [] for name in names}
    seat = pb.Seat(rank=rank, world_size=RANKS)
    request = pb.ReadRequest(fingerprint=run["fingerprint"], seat=seat, first_step=first_step, max_bytes=2**24)
    while request.first_step < json.loads(run["job"])["steps"]:
        for frame in rpc.FeederStub(channel).Read(request, timeout=60):
            sources = [names[number] for number in sorted(set(frame.batches.sources))]
            tables = dict(zip(sources, (pa.ipc.open_stream(rows).read_all() for rows in frame.rows)))
            taken, batches = dict.fromkeys(sources, 0), []
            for number, size, is_dummy in zip(frame.batches.sources, frame.batches.rows, frame.batches.dummies):
                name = names[number]
                rows = tables[name].slice(taken[name], size)
                taken[name] += size
                batches.append([name, [] if is_dummy else rows[0].to_pylist()])
                tokens[name] += [token for row in rows["input_ids"].to_pylist() for token in row]
            steps += [[batches.pop(0) for _ in range(count)] for count in frame.steps.batches]
        request.first_step = first_step + len(steps)
    return steps, tokens


def test_a_state_resumes_the_same_batches(release):
    state, order = stored("state.json"), stored("order.json")
    assert [order_of(steps_after(state, rank, RANKS)) for rank in range(RANKS)] == order
    together = [
        sorted((source, row) for step in steps for source, rows in step for row in rows) for steps in zip(*order)
    ]
    alone = order_of(steps_after(state, 0, 1))
    assert [sorted((source, row) for source, rows in step for row in rows) for step in alone] == together


def test_a_job_opened_on_the_cache_finds_its_run_and_keeps_its_blocks(release, monkeypatch):
    state, run, blocks = stored("state.json"), stored_run(), blocks_in_cache()
    expected = list(map(bytes_of, steps_after(state, 0, RANKS)))
    monkeypatch.setenv("HEADRACE_CACHE", str(release / "cache"))
    assert list(map(bytes_of, steps_after(state, 0, RANKS))) == expected
    assert blocks_in_cache() == blocks
    assert stored_run()["fingerprint"] == run["fingerprint"]


@pytest.mark.slow
@pytest.mark.slow
def test_a_cache_serves_its_run_and_needs_no_file_again(release):
    state, order, run, blocks = stored("state.json"), stored("order.json"), stored_run(), blocks_in_cache()
    batches = [batch for step in steps_after(state, 0, RANKS) for batch in step]
    for path in [*release.glob("*.parquet"), *release.glob("*.jsonl")]:
        path.unlink()
    # The files that the run names are gone, but their folder must be a data root. As a URL, it need not exist.
    (folder,) = {Path(source["listing"]["shards"][0][0]["location"]).parent for source in run["sources"].values()}
    with (
        Server(release, "--data-root", release, "--data-root", folder.as_uri(), "--feeders", 0) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        served = [read(channel, run, rank, state["step"]) for rank in range(RANKS)]
        assert [steps for steps, _ in served] == order
        for name, tokens in served[0][1].items():
            expected = [batch["input_ids"][batch.mask()].tolist() for batch in batches if batch.source == name]
            assert tokens == [token for own in expected for token in own] != []

        # A trainer that reconnects after the index was lost has it made again, from rows found by their stored keys.
        for block in (block for source in run["sources"].values() for block in source["entries"]):
            next(Path("cache").glob(f"*/blocks/*/{block['name']}")).unlink()
        seat = pb.Seat(rank=0, world_size=RANKS)
        request = pb.OpenRequest(protocol=1, job=run["job"], seat=seat, fingerprint=run["fingerprint"], trainer="a")
        replies = rpc.CoordinatorStub(channel).Open(request, timeout=120)
        assert next(reply.opened for reply in replies if reply.HasField("opened")).fingerprint == run["fingerprint"]
        assert read(channel, run, 0, state["step"]) == served[0]
    assert blocks_in_cache() == blocks
    for name, source in stored_run()["sources"].items():
        assert holds(source, run["sources"][name])
        assert source["served"]["tokens"] == source["shards"][0]["tokens"]  # which the first release's records lack


@pytest.mark.slow
@pytest.mark.slow
def test_a_cache_is_listed_and_pruned(release):
    blocks = blocks_in_cache()
    contents = [source["contents"] for source in stored_run()["sources"].values()]
    listed = command("cache", "--cache", "cache")["data_sets"]
    assert sorted((each["first_file"], each["rows"]) for each in listed) == sorted(
        (each["first_file"], sum(each["file_rows"])) for each in contents
    )
    assert command("cache", "prune", "--cache", "cache", "--max-size", "1GB")["removed"] == []
    assert blocks.keys() & blocks_in_cache().keys() >= {block["name"] for each in contents for block in each["blocks"]}
    removed = command("cache", "prune", "--cache", "cache")["removed"]
    assert {each["key"] for each in removed} == {each["key"] for each in listed}
    assert {path.parts[2] for path in Path("cache").glob("*/*/*/*")} <= {"locks"}
