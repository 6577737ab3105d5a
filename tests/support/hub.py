"""A small Hugging Face hub on loopback, with the routes of its documented API that reading a data set needs."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Every data set is private, and opens with `token`."""

    token = "hf_only_for_tests"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Routes)
        self.commits, self.branches, self.requests, self.sent = {}, {}, [], 0
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_TOKEN": self.token}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit(self, repository, files, branch="main"):
        contents = {name: own if isinstance(own, bytes) else own.read_bytes() for name, own in files.items()}
        commit = hashlib.sha1(repr((repository, contents)).encode()).hexdigest()
        self.commits[repository, commit], self.branches[repository, branch] = contents, commit
        return commit


class Routes(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        repository, route, revision, name = (unquote(part or "") for part in found.groups())
        known = any(own == repository for own, _ in hub.commits)
        if not known or self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401 if known else 404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get((repository, revision or "main"), revision)
        if (files := hub.commits.get((repository, commit))) is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if route == "resolve":
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
            hub.sent += len(part := files[name][first : last + 1])
            return self.answer(206, part, {"Content-Range": f"bytes {first}-{last}/{len(files[name])}"})
        if route != "tree":
            return self.answer(200, json.dumps({"id": repository, "sha": commit}).encode())
        if not (entries := list(children(files, name))):
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        return self.answer(200, json.dumps(entries).encode())

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def children(files, folder):
    start = f"{folder}/" if folder else ""
    for path in {start + name.removeprefix(start).partition("/")[0] for name in files if name.startswith(start)}:
        content = files.get(path, b"")
        kind = "file" if path in files else "directory"
        yield {"type": kind, "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
