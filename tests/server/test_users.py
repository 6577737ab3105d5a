"""Bob tries every call and page on what is Ana's. Each must answer as it does for what is not there at all."""

import contextlib
import json
import re
import urllib.error
import warnings
from types import SimpleNamespace

import grpc
import pytest
import soundfile
from tokenizers import Tokenizer, models

import headrace
from headrace._transport.channels import Endpoint
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from headrace_server.monitoring.http import ROUTES
from tests.audio.support import NEMO, RATE, nemo_rows, voice, write_rows
from tests.monitoring.support import run_command, samples_in, value
from tests.support.data import random_lengths, row_ids, write_tokens
from tests.support.faults import await_feeders
from tests.support.servers import Server, wait_until
from tests.support.users import token_of, write_users

METHODS = [method.full_name for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods]
SEAT, NO_RUN, STATUS_TOKEN = pb.Seat(world_size=1), "f" * 32, "status"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("users")
    for seed, name in enumerate(["ana/secret", "ana/secrets/rows", "bob/rows", "public/rows", "cy/rows"]):
        write_tokens(folder / f"{name}.parquet", random_lengths(50, seed=seed))
    for name in "ana/secret-tokenizer", "bob/tokenizer":
        (folder / name).mkdir()
        Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).save(str(folder / name / "tokenizer.json"))
    (folder / "ana/secret.jinja").write_text("{{ messages }}")
    (folder / "bob/text.jsonl").write_text('{"text": "a b", "messages": [{"role": "user", "content": "a"}]}\n')
    (folder / "ana/secret-link").symlink_to(folder / "public")
    (folder / "ana/secret-loop").symlink_to("secret-loop")
    for name in "secret", "absent":
        links = {f"{name}.parquet": f"{name}.parquet", f"{name}-in/below": f"{name}s"}
        for link, target in (links | {f"{name}-past/below": f"{name}.parquet/x"}).items():
            (folder / "bob/links" / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / "bob/links" / link).symlink_to(folder / "ana" / target)
    (folder / "status-token").write_text(STATUS_TOKEN)
    return folder


def set_users(folder, **changes):
    roots = {name: [folder / name, folder / "public"] for name in ("ana", "bob", "cy")} | {"admin": []} | changes
    return write_users(folder / "users.yaml", **{name: own for name, own in roots.items() if own is not None})


@pytest.fixture(scope="module")
def shared(folder):
    flags = "--users", set_users(folder), "--status-token-file", folder / "status-token"
    with Server(folder / "server", *flags, "--feeders", 1, "--max-jobs", 8) as running:
        yield running


def job_of(source, name="job", **keys):
    return {"name": name, "sources": {"train": source}, "batch": {"max_rows": 5}} | keys


class Client:
    def __init__(self, server, name, stack):
        self.server, self.token, self._stack = server, token_of(name), stack
        endpoint = Endpoint(server.address, self.token, None)
        ports = server.port, *await_feeders(server, 1).values()
        channels = [stack.enter_context(endpoint.channel(f":{port}")) for port in ports]
        self.coordinator, self.feeders = rpc.CoordinatorStub(channels[0]), list(map(rpc.FeederStub, channels))
        self.options = {"metadata": endpoint.metadata, "timeout": 120}

    def open(self, job, trainer="trainer", **fields):
        text = headrace.Job.load(job).to_json()
        request = pb.OpenRequest(protocol=PROTOCOL, job=text, seat=SEAT, trainer=trainer, **fields)
        self.call = self.coordinator.Open(request, **self.options)
        self._stack.callback(self.call.cancel)
        return next(reply.opened for reply in self.call if reply.HasField("opened"))

    def inspect(self, question, job=None):
        text = headrace.Job.load(job).to_json() if job else ""
        options = json.dumps({"step": 0} if question == "rows" else {})
        request = pb.InspectRequest(protocol=PROTOCOL, question=question, job=text, options=options)
        return list(self.coordinator.Inspect(request, **self.options))[-1].answer

    def report(self, trainer, **fields):
        return self.coordinator.Report(pb.ReportRequest(trainer=trainer, **fields), **self.options)

    def read(self, feeder, fingerprint):
        return list(feeder.Read(pb.ReadRequest(fingerprint=fingerprint, seat=SEAT), **self.options))

    def locate(self, feeder, fingerprint):
        return feeder.Locate(pb.LocateRequest(fingerprint=fingerprint), **self.options)

    def get(self, route):
        return self.server.get(route, {"Authorization": f"Bearer {self.token}"})

    def loader(self, job):
        return self._stack.enter_context(headrace.Loader(job, server=self.server.address, token=self.token))


@pytest.fixture
def client(shared):
    with contextlib.ExitStack() as stack:
        yield lambda name: Client(shared, name, stack)


@pytest.fixture(scope="module")
def anas(shared, folder):
    """A job of her own files and one of public files, both live and loaded on every port, and one that was refused."""
    with contextlib.ExitStack() as stack:
        ana = Client(shared, "ana", stack)
        jobs = [job_of(str(folder / path), "secret-job") for path in ("ana/secret.parquet", "public/rows.parquet")]
        runs = [ana.open(job, f"secret-{number}") for number, job in enumerate(jobs)]
        assert all(ana.read(feeder, run.fingerprint) for feeder in ana.feeders for run in runs)
        refusal(ana.open, job_of(str(folder / "ana/secret-typo.parquet"), "secret-failure"))
        yield SimpleNamespace(client=ana, jobs=jobs, runs=runs)


def refusal(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as refused:
        call(*arguments, **fields)
    return f"{refused.value.code().name} {refused.value.details()} {refused.value.trailing_metadata()}"


def sources_naming(name, folder):
    """Every way in which a job names a file. With `secret` they are Ana's, and with `absent` nothing is there."""
    hers, text = f"{folder}/ana/{name}", str(folder / "bob/text.jsonl")
    chat = {"path": text, "tokenizer": str(folder / "bob/tokenizer"), "columns": {"input_ids": {"chat": "messages"}}}
    return [
        f"{hers}.parquet",
        f"{hers}s",
        f"{hers}*",
        f"../ana/{name}.parquet",
        f"file://{hers}.parquet",
        f"{folder}/*/{name}.parquet",
        f"{hers}-link/rows.parquet",
        f"{hers}-link/../bob/rows.parquet",
        f"{hers}-loop/rows.parquet",
        f"links/{name}.parquet",
        f"links/{name}-in/**/*.parquet",
        f"links/{name}-past",
        {"path": text, "tokenizer": f"{hers}-tokenizer", "columns": {"input_ids": {"text": "text"}}},
        chat | {"chat_template": f"{hers}.jinja"},
    ]


def assert_no_file_is_told_of(ask, folder):
    for source, other in zip(sources_naming("secret", folder), sources_naming("absent", folder)):
        told = refusal(ask, job_of(source))
        assert told.startswith("PERMISSION_DENIED") and "outside the data roots of bob" in told, source
        assert told.replace("secret", "absent") == refusal(ask, job_of(other))


def changed_to(source):
    added = {"path": source} if isinstance(source, str) else source
    return job_of("rows.parquet", loss="causal", changes=[{"step": 1, "sources": {"added": added}}])


def try_open(bob, anas, folder):
    assert_no_file_is_told_of(bob.open, folder)
    assert_no_file_is_told_of(
        lambda job: bob.open(job_of("rows.parquet", eval={"test": job["sources"]["train"]})), folder
    )
    for job, run in zip(anas.jobs, anas.runs):
        assert refusal(bob.open, job, fingerprint=run.fingerprint) == refusal(bob.open, job, fingerprint=NO_RUN)
    state = pb.State(version=1, step=1, identity=anas.runs[0].state.identity)
    assert refusal(bob.open, anas.jobs[0], state=state).startswith("PERMISSION_DENIED")
    told = refusal(bob.open, job_of("rows.parquet"), state=state)
    assert "holds other data" in told and "secret" not in told
    assert_no_file_is_told_of(lambda job: bob.open(changed_to(job["sources"]["train"])), folder)
    # The same job, under the name of her trainer, is another run, and hers goes on.
    assert bob.open(anas.jobs[1], "secret-1").fingerprint != anas.runs[1].fingerprint
    bob.report("secret-1", leaving=True)
    assert anas.client.report("secret-1")


def try_report(bob, anas, folder):
    for name in "secret-0", "ana/secret-0", "../ana/secret-0":
        assert refusal(bob.report, name, step=7, leaving=True) == refusal(bob.report, "nobody")
    assert [(job["state"], job["step"]) for job in json.loads(anas.client.inspect("jobs"))["jobs"]] == [
        ("running", 0)
    ] * 2


def try_inspect(bob, anas, folder):
    status = json.loads(bob.inspect("jobs"))
    assert {each["user"] for kind in ("jobs", "opening", "failures") for each in status[kind]} <= {"bob"}
    assert not any(status[kind] for kind in ("feeders", "feeder_endings", "stages", "refusals", "cache"))
    for question in "plan", "rows":
        assert_no_file_is_told_of(lambda job, question=question: bob.inspect(question, job), folder)
        assert anas.runs[1].fingerprint not in bob.inspect(question, anas.jobs[1])


def try_fingerprints(call):
    def attempt(bob, anas, folder):
        for feeder in bob.feeders:
            for run in anas.runs:
                told = refusal(call, bob, feeder, run.fingerprint).replace(run.fingerprint, NO_RUN)
                assert told.startswith("NOT_FOUND") and told == refusal(call, bob, feeder, NO_RUN)

    return attempt


ATTEMPTS = {
    "headrace.v1.Coordinator.Open": try_open,
    "headrace.v1.Coordinator.Report": try_report,
    "headrace.v1.Coordinator.Inspect": try_inspect,
    "headrace.v1.Feeder.Read": try_fingerprints(Client.read),
    "headrace.v1.Feeder.Locate": try_fingerprints(Client.locate),
}


def hers_in(text, anas):
    return re.findall(
        "|".join([r"\bana\b", "secret-job", "secret-failure", *(run.fingerprint for run in anas.runs)]), text
    )


@pytest.mark.parametrize("route", ROUTES)
def test_every_page_as_the_wrong_user(client, anas, shared, route):
    """Cy has tried nothing, so no name of Ana's can be in the record of her own failures."""
    assert not hers_in(page := client("cy").get(route), anas)
    assert str(shared.cache) not in page and "feeder-0" not in page and "headrace_sent_bytes" not in page
    for viewer in client("ana"), client("admin"):
        assert "secret-job" in viewer.get(route)
    assert "secret-job" in shared.get(route, {"Authorization": f"Bearer {STATUS_TOKEN}"})
    for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer "}:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            shared.get(route, headers)


@pytest.mark.parametrize("method", METHODS)
def test_every_call_as_the_wrong_user(client, anas, folder, method):
    ATTEMPTS[method](client("bob"), anas, folder)


@pytest.mark.parametrize("method", METHODS)
def test_every_call_on_every_port_needs_a_users_token(shared, method):
    for token in None, "wrong", STATUS_TOKEN:
        endpoint = Endpoint(shared.address, token, None)
        for port in shared.port, *await_feeders(shared, 1).values():
            with endpoint.channel(f":{port}") as channel:
                call = channel.unary_stream("/{}/{}".format(*method.rsplit(".", 1)))
                assert refusal(list, call(b"", metadata=endpoint.metadata, timeout=60)).startswith("UNAUTHENTICATED")


def test_an_admin_sees_every_job_and_reads_only_under_their_own_roots(client, anas, shared, monkeypatch):
    admin = client("admin")
    assert refusal(admin.open, anas.jobs[0]).startswith("PERMISSION_DENIED")
    assert refusal(admin.read, admin.feeders[1], anas.runs[0].fingerprint).startswith("NOT_FOUND")
    shown = {}
    for name in "admin", "cy":
        monkeypatch.setenv("HEADRACE_TOKEN", token_of(name))
        shown[name] = run_command("jobs", "--server", shared.address)
    assert "ana/secret-job" in shown["admin"] and "feeder-0" in shown["admin"]
    assert list(filter(None, shown["cy"].splitlines())) == ["No findings.", "No job is running."]


def test_two_users_run_one_job_and_each_has_their_own_figures(client, folder):
    job, users = job_of(str(folder / "public/rows.parquet"), "alike"), [client("bob"), client("cy")]
    loaders = [user.loader(job) for user in users]
    whole, begun = list(map(row_ids, loaders[0])), row_ids(next(iter(loaders[1])))
    assert whole[0] == begun and sorted(row for step in whole for row in step) == list(range(50))
    admin = client("admin")
    for name, rows in ("bob", 50), ("cy", 5):
        labels = {"run": "alike", "user": name}
        wait_until(lambda: value(admin.get("/metrics"), "rows_served_total", **labels) == rows)  # noqa: B023
        wait_until(lambda: value(admin.get("/metrics"), "user_sent_bytes_total", user=name))  # noqa: B023
    own = [sample for sample in samples_in(users[1].get("/metrics")) if sample.labels.get("user") != "cy"]
    assert {sample.name for sample in own} == {"headrace_build_info", "headrace_opening_jobs"}


def test_paths_inside_a_shared_manifest_obey_the_roots_of_whoever_reads(client, folder):
    """Only one path in each folder is checked before step 0, so a link among public clips is met as it is served."""
    soundfile.write(folder / "ana/secret.flac", voice(0, 0.5), RATE)
    rows = nemo_rows(folder / "public", 4)
    (folder / "public/clips/linked.flac").symlink_to(folder / "ana/secret.flac")

    def job_naming(path):
        row = {"audio_filepath": str(path), "duration": 0.5, "labels": [1]}
        manifest = write_rows(folder / f"public/{path.parent.name}-{path.stem}.jsonl", [row, *rows])
        columns = {"input_values": NEMO | {"rate": RATE}, "labels": {}}
        return job_of({"path": manifest, "columns": columns, "on_error": "skip"}, "speech", loss="rows")

    ana, bob, admin = client("ana"), client("bob"), client("admin")
    for path in "ana/secret.flac", "ana/absent.flac", "public/clips/linked.flac":
        job = job_naming(folder / path)
        with warnings.catch_warnings(record=True):
            assert [step.rows for step in ana.loader(job)] == [5]
        with pytest.raises(headrace.AccessError, match="outside the data roots of bob"):
            list(bob.loader(job))
    wait_until(lambda: value(admin.get("/metrics"), "broken_rows_total", user="ana"))
    assert value(admin.get("/metrics"), "broken_rows_total", user="bob") == 0


def test_one_user_cannot_take_every_job(client, anas):
    bob, opened = client("bob"), 0
    with pytest.raises(grpc.RpcError, match="limit of 8 jobs open, with those kept for other users"):
        for opened in range(8):
            bob.open(job_of("rows.parquet", f"job-{opened}"), f"trainer-{opened}")
    assert 1 <= opened <= 4
    assert client("cy").open(job_of("rows.parquet"))


def test_the_file_is_read_again_and_a_faulty_one_changes_nothing(client, shared, folder):
    cy, admin, job = client("cy"), client("admin"), job_of(str(folder / "cy/rows.parquet"))

    def refusals(fingerprint):
        with contextlib.suppress(pytest.fail.Exception):
            return {refusal(call, each, fingerprint).split()[0] for each in cy.feeders for call in (cy.read, cy.locate)}

    run = cy.open(job)
    assert all(cy.read(feeder, run.fingerprint) for feeder in cy.feeders)
    (folder / "users.yaml").write_text("cy: {token_sha256: 12, data_roots: [/]}\n")
    wait_until(lambda: value(admin.get("/metrics"), "users_file_broken"))
    assert "line 1" in json.loads(admin.get("/status.json"))["users_problem"] and "last good file" in shared.log
    assert not json.loads(cy.get("/status.json"))["users_problem"] and cy.report("trainer")

    set_users(folder, cy=[folder / "public"])
    assert refusal(list, cy.call).startswith("UNAVAILABLE")
    wait_until(lambda: refusals(run.fingerprint) == {"PERMISSION_DENIED"})
    assert refusal(cy.open, job, fingerprint=run.fingerprint).startswith("PERMISSION_DENIED")
    assert not value(admin.get("/metrics"), "users_file_broken")

    run = cy.open(job_of("rows.parquet"))
    set_users(folder, cy=None, dee=[folder / "cy"])
    assert "UNAUTHENTICATED the token is no longer valid" in refusal(list, cy.call)
    wait_until(lambda: refusals(run.fingerprint) == {"UNAUTHENTICATED"})
    dee = client("dee")
    assert len(list(loader := dee.loader(job))) == 10 and loader.stats.reconnects == 0
    assert not any(token_of(name) in shared.log for name in ("ana", "cy", "dee"))
    set_users(folder)
    wait_until(lambda: refusals(NO_RUN) == {"NOT_FOUND"})
