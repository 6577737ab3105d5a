"""Data sets on the Hugging Face hub, as `hf://datasets/org/name@revision/path`.

The token and the endpoint are this process's own. Before any file is listed, a revision is replaced by its commit.
"""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from headrace.errors import JobError

HUB = "hf://"
COMMIT = re.compile("[0-9a-f]{40}")
_URL = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/\w+|[^/*?]+))?(/.*)?", re.DOTALL)


class HubPath(NamedTuple):
    repository: str
    revision: str
    rest: str  # empty, or from a slash on

    @classmethod
    def of(cls, url: str) -> "HubPath":
        if not (found := _URL.fullmatch(url)):
            raise JobError(f"{url} names no data set; write it as hf://datasets/org/name@revision/data/train-*.parquet")
        return cls(found[1], unquote(found[2] or "main"), found[3] or "")

    @property
    def reference(self) -> str:
        return f"{self.repository}@{self.revision}"

    def at(self, commit: str) -> str:
        return f"{HUB}datasets/{self.repository}@{commit}{self.rest}"


def without_revision(url: str) -> str:
    """A data root admits every revision of what lies under it."""
    found = _URL.fullmatch(url)
    return f"{HUB}datasets/{found[1]}{found[3] or ''}" if found else url


def endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co"


def latest_commit(path: HubPath) -> str:
    with as_os_errors():
        commit = _library().HfApi(endpoint()).dataset_info(path.repository, revision=path.revision, timeout=60).sha
    if not COMMIT.fullmatch(commit or ""):
        raise OSError("the hub names no commit")
    return str(commit)


def file_system() -> Any:
    return _file_system(endpoint(), os.environ.get("HF_TOKEN"), os.getpid())


@functools.lru_cache(1)
def _file_system(endpoint: str, token: str | None, process: int) -> Any:
    """It keeps the listings that it has seen, which for a commit never change."""
    return _library().HfFileSystem(endpoint=endpoint, token=token or None, skip_instance_cache=True)


class HubFile(io.RawIOBase):
    """Reads just the ranges that are asked for."""

    def __init__(self, url: str) -> None:
        with as_os_errors():
            self._file = file_system().open(url, "rb", cache_type="none")

    def read(self, size: int = -1) -> bytes:
        wanted = max(0, self._file.size - self.tell())
        wanted = wanted if size < 0 else min(size, wanted)
        with as_os_errors():
            content: bytes = self._file.read(wanted) if wanted else b""
        if len(content) != wanted:
            raise OSError(f"the hub sent {len(content):,} bytes for a range of {wanted:,}")
        return content

    def readable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        return int(self._file.seek(position, whence))

    def tell(self) -> int:
        return int(self._file.tell())


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """The library also raises the errors of its HTTP client, which differs between its versions."""
    try:
        yield
    except (FileNotFoundError, JobError):
        raise
    except Exception as error:
        raise OSError(" ".join(str(error).split())[:300] or type(error).__name__) from None


def _library() -> Any:
    try:
        import huggingface_hub
    except ImportError:
        raise JobError("hf:// needs huggingface_hub where the data is read; install Headrace's `text` extra") from None
    return huggingface_hub
