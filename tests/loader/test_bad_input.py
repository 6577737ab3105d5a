"""Each mistake gets a HeadraceError that names the cause and the remedy."""

import socket

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from tests.support.data import write_tokens


def open_job(path, address, **keys):
    with headrace.Loader({"sources": {"web": str(path)}, "batch": {"max_tokens": 64}} | keys, server=address) as loader:
        return len(loader)


def test_a_mistyped_key():
    with pytest.raises(headrace.JobError, match=r"batch.max_token: unknown key; did you mean `max_tokens`"):
        headrace.Loader({"sources": "rows.parquet", "batch": {"max_token": 64}})


def test_a_missing_file(tmp_path, address):
    with pytest.raises(headrace.DataError, match=r"source 'web': .*absent.parquet.*; check the path"):
        open_job(tmp_path / "absent.parquet", address)


def test_an_empty_source(tmp_path, address):
    with pytest.raises(headrace.DataError, match=r"source 'web': it is empty.*none.parquet"):
        open_job(write_tokens(tmp_path / "none.parquet", []), address)


def test_a_source_with_every_row_skipped(tmp_path, address):
    with pytest.raises(headrace.DataError, match=r"source 'web': it is empty once rows are skipped: 2 have no target"):
        open_job(write_tokens(tmp_path / "rows.parquet", [1, 1]), address, loss="causal")


def test_a_row_too_long(tmp_path, address):
    write_tokens(tmp_path / "a.parquet", [5, 5, 5])
    write_tokens(tmp_path / "b.parquet", [5, 65])
    with pytest.raises(headrace.DataError, match=r"b.parquet, row 1: it has length 65, above .* 64; .*`too_long`"):
        open_job(tmp_path, address)


def test_a_null_in_a_list(tmp_path, address):
    pq.write_table(pa.table({"input_ids": [[1, 2], [], [3, None]]}), tmp_path / "rows.parquet")
    with pytest.raises(headrace.DataError, match=r"rows.parquet, row 2: column 'input_ids' has a null"):
        open_job(tmp_path, address)


def test_a_file_that_is_cut_short(tmp_path, address):
    write_tokens(path := tmp_path / "rows.parquet", [5] * 100)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(headrace.DataError, match=r"rows.parquet"):
        open_job(path, address)


def test_list_labels_with_no_loss_stated(tmp_path, address):
    with pytest.raises(headrace.JobError, match="say what the loss counts"):
        open_job(write_tokens(tmp_path / "rows.parquet", [2], labels=[[1, 2]]), address)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank 2 is outside a world of 2"),
        ({"rank": -1, "world_size": 2}, "rank -1 is outside"),
        ({"rank": 1}, "rank 1 is outside a world of 1"),
        ({"world_size": 2}, "pass `rank` too"),
        ({"rank": 0, "world_size": 0}, "world_size is 0"),
        ({"rank": "0", "world_size": 2}, "rank is '0'"),
        ({"rank": 0, "world_size": 3, "split_size": 2}, "does not divide"),
        ({"rank": 0, "world_size": 10**6}, "limit of 65,536 ranks"),
        ({"infeed": 2}, "would break `max_tokens`"),
        ({"timeout": 0}, "timeout is 0"),
        ({"device": "abacus"}, "device is 'abacus'"),
        ({"server": "http://host:7071/"}, "write it as host:port"),
        ({"server": "localhost", "token": "two words"}, "no space"),
        ({"state": {"step": 1}}, "a state holds"),
    ],
)
def test_an_argument_that_cannot_work(tmp_path, options, message):
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [3]), "batch": {"max_tokens": 8}}
    with pytest.raises(headrace.HeadraceError, match=message):
        list(headrace.Loader(job, **options))


def test_a_step_or_a_set_that_does_not_exist(tmp_path, address):
    job = {"sources": write_tokens(tmp_path / "rows.parquet", [3, 4]), "batch": {"max_rows": 1}}
    with headrace.Loader(job, server=address) as loader:
        for call, value in (loader.step, 2), (loader.seek, 3), (loader.state_dict, 3):
            with pytest.raises(headrace.UsageError, match="past the end of the run, which has 2 steps"):
                call(value)
        with pytest.raises(headrace.UsageError, match="no evaluation set 'valid'"):
            loader.eval("valid")


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_refuses_or_never_answers(listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        loader = headrace.Loader({"sources": "rows.parquet", "batch": {"max_rows": 1}}, server=address, timeout=0.5)
        with pytest.raises(headrace.UnavailableError, match=rf"{address} in 0.5 s, since \d\d:.*`headrace serve`"):
            len(loader)
