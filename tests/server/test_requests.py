"""Requests past a limit, from another version, or simply wrong get a quick answer and harm nothing."""

import copy
import json
import random

import grpc
import pytest

import headrace
from headrace._runtime import session
from headrace._transport import remote
from headrace._transport.channels import Endpoint, refusal_in
from headrace._wire.protocol import ERROR_KEY, MAX_REQUEST_BYTES
from headrace.errors import StaleRunError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from tests.support.data import random_lengths, write_tokens

SEAT = pb.Seat(world_size=1)
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**64,
    1e308,
    0.5,
    "",
    "x",
    "\x00",
    "../..",
    "é" * 300,
    [],
    [[]],
    {},
    {"0": 0},
]
ODD_NUMBERS = [0, 1, 2, 3, 65_536, 65_537, 2**31, 2**32 - 1]


@pytest.fixture
def job(tmp_path):
    source = {
        "path": write_tokens(tmp_path / "rows.parquet", random_lengths(40)),
        "max_length": 50,
        "too_long": "split",
    }
    return {
        "sources": {"a": source | {"columns": {"input_ids": {"pad": 1, "side": "left"}}}, "b": source | {"rounds": 2}},
        "batch": {"max_tokens": 128, "max_rows": 8, "pool": 2, "pad_multiple": 2, "rows_multiple": 2},
        "ramp": {"of": "accumulate", "start": 1, "end": 3, "period": 4, "every": 1, "unit": "steps"},
        "lr": {"schedule": "cosine", "warmup_steps": 2, "steps": 10},
        "eval": {"valid": source},
        "loss": "causal",
        "epochs": 2,
        "ranks": 2,
        "seed": 1,
        "curriculum": 1,
    }


@pytest.fixture
def channel(server):
    with Endpoint.of(server.address).channel() as opened:
        yield opened


def open_run(channel, job, **fields):
    request = pb.OpenRequest(**{"protocol": 1, "job": json.dumps(job), "seat": SEAT, "trainer": "test"} | fields)
    call = rpc.CoordinatorStub(channel).Open(request, timeout=60)
    try:
        return next(reply.opened for reply in call if reply.HasField("opened"))
    except grpc.RpcError as error:
        raise refusal_in(error, "the server") or error from None
    finally:
        call.cancel()


def read(channel, request):
    try:
        return list(rpc.FeederStub(channel).Read(request, timeout=60))
    except grpc.RpcError as error:
        raise refusal_in(error, "the server") or error from None


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        ({"name": "x" * MAX_REQUEST_BYTES}, {}, "past the size limit"),
        ({"ranks": 65_537}, {}, "65536"),
        ({}, {"seat": pb.Seat(world_size=65_537)}, "limit of 65,536 ranks"),
        ({}, {"seat": pb.Seat(world_size=256, infeed=257)}, "limit of 65,536 ranks"),
        ({"epochs": None, "steps": 50_000_001}, {}, "50000000"),
        ({"epochs": None, "tokens": 10**17}, {}, "past the limit of"),
    ],
)
def test_each_limit_is_refused(channel, job, change, fields, message):
    with pytest.raises((headrace.LimitError, headrace.JobError), match=message):
        open_run(channel, job | change, **fields)


def test_a_step_too_large_for_a_message_is_refused(tmp_path):
    source = write_tokens(tmp_path / "long.parquet", [2**16])
    job = {"sources": source, "mix": "weighted", "steps": 1, "batch": {"max_rows": 1}, "accumulate": 2**13}
    with pytest.raises(headrace.LimitError, match=r"step 0 holds about .* lower `accumulate`"):
        list(headrace.Loader(job))


def test_incompatible_versions_say_so(server, job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(headrace.VersionError, match="upgrade the client"):
        patch.setattr(session, "PROTOCOL", 0)
        len(headrace.Loader(job, server=server.address))
    monkeypatch.setattr(session, "PROTOCOL", 9)
    assert len(headrace.Loader(job, server=server.address))
    monkeypatch.setattr(remote, "OLDEST_PROTOCOL", 9)
    with pytest.raises(headrace.VersionError, match=r"speaks protocol 1.*upgrade the server"):
        len(headrace.Loader(job, server=server.address))


def test_a_fingerprint_is_never_a_path(channel):
    with pytest.raises(headrace.UsageError, match="malformed"):
        read(channel, pb.ReadRequest(fingerprint="../../../token", seat=SEAT))
    with pytest.raises(StaleRunError, match="open the job again"):
        read(channel, pb.ReadRequest(fingerprint="0" * 32, seat=SEAT))


def mutated(document, dice):
    document = copy.deepcopy(document)
    for _ in range(dice.randint(1, 2)):
        parent, key = document, dice.choice(list(document))
        while isinstance(parent[key], dict) and parent[key] and dice.random() < 0.8:
            parent, key = parent[key], dice.choice(list(parent[key]))
        if dice.random() < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(dice.choice(ODD_VALUES))
    return document


def outcome(call, *arguments, **fields):
    """The base class is how the server reports a fault of its own."""
    try:
        return call(*arguments, **fields)
    except headrace.HeadraceError as error:
        assert type(error) is not headrace.HeadraceError, (error, arguments, fields)
        return None


def test_fuzzed_jobs_states_and_reads_are_served_or_refused(channel, job):
    dice, sound = random.Random(0), open_run(channel, job)
    runs = [run for _ in range(250) if (run := outcome(open_run, channel, mutated(job, dice)))]
    states = [
        pb.State(version=dice.choice([0, 1, 1, 1, 2]), step=dice.choice(ODD_NUMBERS), identity=json.dumps(identity))
        for identity in (mutated(json.loads(sound.state.identity), dice) for _ in range(200))
    ]
    resumed = [outcome(open_run, channel, job | {"ranks": None}, state=state) for state in states]
    served = []
    for _ in range(400):
        numbers = [dice.choice(ODD_NUMBERS[:4] if dice.random() < 0.8 else ODD_NUMBERS) for _ in range(6)]
        request = pb.ReadRequest(
            fingerprint=dice.choice(runs).fingerprint,
            eval=dice.choice(["", "", "valid", "other"]),
            seat=pb.Seat(rank=numbers[0], world_size=numbers[1], infeed=numbers[2]),
            first_step=numbers[3],
            stop_step=dice.choice([None, numbers[4]]),
            max_bytes=numbers[5],
        )
        served.append(outcome(read, channel, request))
    for results in resumed, served:
        assert any(results) and not all(results)
    assert 20 < len(runs) < 230 and open_run(channel, job).fingerprint == sound.fingerprint


def test_random_bytes_never_crash_the_server(server, channel, job):
    dice = random.Random(1)
    paths = [
        f"/{each.full_name}/{call.name}" for each in pb.DESCRIPTOR.services_by_name.values() for call in each.methods
    ]
    sound = pb.OpenRequest(protocol=1, job="{}", seat=SEAT, trainer="test", fingerprint="0" * 32).SerializeToString()
    for _ in range(300):
        content = bytes(dice.randrange(256) if dice.random() < 0.05 else byte for byte in sound[: dice.randint(0, 60)])
        with pytest.raises(grpc.RpcError) as refusal:
            list(channel.unary_stream(dice.choice(paths))(content, timeout=60))
        assert refusal.value.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
        assert dict(refusal.value.trailing_metadata()).get(ERROR_KEY) != "HeadraceError"
    assert server.get("/readyz") == "ok\n" and open_run(channel, job).train.steps
