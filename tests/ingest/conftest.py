import shutil

import pytest

from headrace_server.ingest import pieces
from headrace_server.ingest.files import SIZES
from headrace_server.storage.cache import Cache
from tests.support.s3 import file_system, running_s3


@pytest.fixture
def set_sizes(monkeypatch):
    """Gives a function that sets fields of `Sizes` until the test ends."""

    def set_sizes(**sizes):
        for name, size in sizes.items():
            monkeypatch.setattr(SIZES, name, size)

    return set_sizes


@pytest.fixture
def small_pieces(set_sizes):
    """Makes a file of some kilobytes as hard as a huge one: many pieces, each of many batches."""
    set_sizes(piece_bytes=4000, batch_bytes=700)


@pytest.fixture
def prepared_pieces(monkeypatch):
    """Lists the file of each piece that is prepared, and not just found in the cache."""
    names, convert = [], pieces.convert_piece

    def noted(task):
        prepared = convert(task)
        names.append(task.file.name.rpartition("/")[2])
        return prepared

    monkeypatch.setattr(pieces, "convert_piece", noted)
    return names


@pytest.fixture
def known_tokenizers(cache_folder, tmp_path_factory):
    """Shares the cache's tokenizers between tests, which saves each of them a visit to the hub."""
    Cache().folder.mkdir(exist_ok=True)
    for kind in "tokenizers", "vocabularies":
        (shared := tmp_path_factory.getbasetemp() / kind).mkdir(exist_ok=True)
        (Cache().folder / kind).symlink_to(shared)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """SeaweedFS on loopback. Gives the variables that reach it."""
    if not shutil.which("weed"):
        pytest.skip("needs an S3 server: put SeaweedFS's `weed` on PATH")
    folder = tmp_path_factory.mktemp("s3")
    with running_s3(folder) as variables:
        yield variables


@pytest.fixture
def put(s3_server, monkeypatch):
    """Points this process at the S3 server, and gives a function that stores an object."""
    for name in "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN", "AWS_PROFILE":
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    store = file_system(s3_server)

    def put(path, content):
        store.create_dir(path.partition("/")[0])
        with store.open_output_stream(path, compression=None) as stream:
            stream.write(content if isinstance(content, bytes) else content.read_bytes())
        return f"s3://{path}"

    return put
