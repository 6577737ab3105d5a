"""A cache under a prefix in S3."""

import re
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import CacheError, UsageError
from headrace_server.core.counters import Counts
from headrace_server.storage.backend import CACHE_VERSION, FileStatus, Lock
from headrace_server.storage.s3.client import Client, tally
from headrace_server.storage.s3.leases import Leases, Terms
from headrace_server.storage.s3.local import LocalCache
from headrace_server.storage.s3.pages import PAGE, SEALED, are_sound, first_id, page_count, salt_of, sealed

CHECK_SECONDS = 10
_URL = re.compile(r"s3a?://([\w.-]+)((?:/[^?#*\\\x00-\x1f]*)?)", re.IGNORECASE)


class Bucket:
    is_read_only = False

    def __init__(self, url: str, local: LocalCache | None = None, terms: Terms | None = None) -> None:
        found = _URL.fullmatch(url)
        folders = [part for part in found[2].split("/") if part] if found else []
        if not found or {".", ".."} & set(folders):  # the URL is not repeated, as it may hold a secret
            raise UsageError("a cache is a folder, or a URL like s3://bucket/prefix with no user, port or query")
        self.root, self.local = "/".join([f"s3://{found[1]}", *folders]), local
        self.client = Client(self.root, found[1], "/".join([*folders, CACHE_VERSION]))
        self.leases = Leases(self.client, terms or Terms())

    def exists(self) -> bool:
        return True

    def check(self, seconds: float = CHECK_SECONDS) -> None:
        """Some stores take a condition and ignore it, and every lock would then be given to all who ask."""
        client, path = replace(self.client, patience=seconds), f"probes/{uuid.uuid4().hex}"
        client.listing("probes")  # some stores make a missing bucket when it is written to
        first = client.put(path, b"1")
        # The write that must succeed is judged by its effect, as its answer may be lost.
        is_honoured = not client.put(path, b"2", replacing="")
        client.put(path, b"3", replacing=first)
        is_honoured &= not client.put(path, b"4", replacing=first)
        left = client.get(path)
        client.delete([path])
        if not (is_honoured and left and left[0] == b"3"):
            raise CacheError(
                f"the store of {self.root} does not honour conditional writes (If-None-Match and If-Match), "
                "on which the cache's locks rest; use a store or a version that does, or a folder"
            )
        if self.local:
            self.local.ring.check()

    def read(self, kind: str, key: str) -> bytes | None:
        return found[0] if (found := self.client.get(f"{kind}/{key}")) else None

    def write(self, kind: str, key: str, *parts: Any) -> None:
        self.client.put(f"{kind}/{key}", b"".join(parts))

    def has(self, kind: str, key: str) -> bool:
        return self.client.head(f"{kind}/{key}") is not None

    def touch(self, kind: str, key: str) -> None:
        if found := self.client.get(f"{kind}/{key}"):
            self.client.put(f"{kind}/{key}", found[0], replacing=found[1].tag)

    def remove(self, kind: str, keys: Collection[str], under: Lock | None = None) -> None:
        self.client.delete([f"{kind}/{key}" for key in keys], under.confirm if under else lambda: None)

    def files(self, kind: str) -> dict[str, FileStatus]:
        found = self.client.listing(kind)
        ahead = time.time() - self.client.now() if found else 0
        return {path.partition("/")[2]: FileStatus(own.size, own.changed + ahead) for path, own in found.items()}

    def size(self) -> int:
        return sum(own.size for own in self.client.listing("").values())

    def write_block(self, name: str, *parts: Any) -> None:
        pages = sealed(name, parts)
        self.client.put(f"blocks/{name}", pages.reshape(-1).data)
        if self.local:  # it is indexed next, perhaps on this machine
            self.local.ring.write(first_id(name) + np.arange(len(pages)), pages)

    def read_block(self, name: str, size: int) -> bytes | None:
        if (content := self.read("blocks", name)) is None:
            return None
        if len(content) != page_count(size) * SEALED:
            return b""
        pages = np.frombuffer(content, np.uint8).reshape(-1, SEALED)
        return (
            pages[:, :PAGE].tobytes()[:size] if are_sound(pages, salt_of(name) ^ np.arange(len(pages))).all() else b""
        )

    def has_blocks(self, sizes: Mapping[str, int]) -> bool:
        stats = self.client.each(self.client.head, [f"blocks/{name}" for name in sizes])
        return all(stat and stat.size == page_count(size) * SEALED for stat, size in zip(stats, sizes.values()))

    def lock(self, key: str, shared: bool, wait: bool) -> Lock:
        return self.leases.lock(key, shared, wait)

    def last_pulse(self, key: str) -> object:
        return self.client.head(f"locks/{key}")

    def pin(self, job_key: str, fingerprint: str) -> Lock:
        return self.leases.pin(job_key, fingerprint)

    def pinned(self, job_key: str | None) -> list[str]:
        return self.leases.pinned(job_key)

    def surely_pinned(self) -> list[str]:
        return self.leases.surely_pinned()

    def remove_leftovers(self, dry_run: bool) -> int:
        if not dry_run:
            self.leases.remove_expired()
        return 0

    def report(self, counts: Counts) -> None:
        for name, amount in tally.take().items():
            counts.add(name, amount)
        if self.local:
            counts.set("local_cache_bytes", self.local.ring.bytes)
            counts.set("local_cache_limit_bytes", self.local.size)
