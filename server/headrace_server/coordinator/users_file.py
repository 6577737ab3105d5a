"""Reads the file of `serve --users`, and again whenever it changes. No message quotes what may be a token."""

import difflib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from headrace.errors import HeadraceError, UsageError
from headrace_server.core.users import Accounts, User, Users, digest_of
from headrace_server.ingest.files import Roots
from headrace_server.ingest.stores import is_url

log = logging.getLogger("headrace")

MAX_BYTES = 4 * 2**20
KEYS = "token_sha256", "data_roots", "admin"
NAME = re.compile(r"\w[\w.@+-]{0,63}")
ANSWERS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off", ""), False)
OF_NO_TOKEN = {digest_of(text) for text in ("", "\n", "\r\n")}
EXAMPLE = "ana: {token_sha256: ..., data_roots: [/data/ana]}"


class UsersFile:
    """Keeps `users` as the file says, with the `fixed` accounts beside its own. A faulty file is an error only now."""

    def __init__(self, path: Path, users: Users, fixed: Accounts) -> None:
        self._path, self._users, self._fixed = path, users, fixed
        self._seen = self._taken = self._read()
        self._take(self._taken)

    def refresh(self) -> None:
        """To be called now and then. A file counts once it is found the same twice, as it may be half written."""
        before, self._seen = self._seen, self._read()
        if self._seen != before or self._seen == self._taken:
            return
        self._taken = self._seen
        try:
            self._take(self._taken)
        except UsageError as error:
            self._users.problem = f"{error}. The last good file stays in force"
            log.error("%s", self._users.problem)

    def _read(self) -> bytes | str:
        """Its content, as times tell little on NFS or in a Kubernetes secret. Or why it cannot be read."""
        try:
            with self._path.expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            return f"it cannot be read ({error.strerror}); check its path and its permissions"

    def _take(self, content: bytes | str) -> None:
        try:
            if isinstance(content, str):
                raise UsageError(content)
            accounts = read_accounts(content)
            for digest in accounts.keys() & self._fixed.keys():
                raise UsageError(f"{accounts[digest].name} has the token of --token-file; make another")
        except UsageError as error:
            raise UsageError(f"the users file {self._path}: {error}") from None
        self._users.replace({**accounts, **self._fixed})
        self._users.problem = ""
        log.info("the users file %s is in force, with %d users", self._path, len(set(accounts.values())))
        for user in dict.fromkeys(accounts.values()):
            for root in filter(_is_missing, user.data_roots):  # no error, or it would hold up a revocation
                log.warning("the data root %r of %s does not exist on this machine", root, user.name)


def read_accounts(content: bytes) -> dict[bytes, User]:
    accounts: dict[bytes, User] = {}
    for name, key, entry in _pairs(_parsed(content)):
        if name in KEYS and not isinstance(entry, yaml.MappingNode):
            raise _fault(key, f"`{name}` belongs to a user; indent it under a name, as in `{EXAMPLE}`")
        if not NAME.fullmatch(name):
            raise _fault(key, "a user's name has 1 to 64 letters, digits and any of `. _ - @ +`; change it")
        settings = _settings(key, entry)
        user = User(name, tuple(map(_root, _listed(settings.get("data_roots")))), _is_admin(settings.get("admin")))
        if not user.admin and "data_roots" not in settings:
            raise _fault(key, f"{name} has no `data_roots`, and could read nothing; add some")
        if not (tokens := _listed(settings.get("token_sha256"))):
            raise _fault(key, f"{name} has no `token_sha256`; make one with `headrace token {name}`")
        for token in tokens:
            if (other := accounts.setdefault(_digest(token), user)) != user:
                raise _fault(token, f"{name} has the same token as {other.name}; give each their own")
    return accounts


def checked_root(root: str) -> str:
    root = root.removeprefix("file://")
    if not root.isprintable() or not (root.startswith("/") or is_url(root)):
        raise UsageError(f"the data root {root!r} is not a full path; write it as /data/ana or s3://bucket/ana")
    if "*" in root or re.search(r"[,; ](/|\w+://)", root):
        raise UsageError(f"the data root {root!r} is not one folder; list each, as in [/data/ana, /data/public]")
    if is_url(root):
        Roots([root])
    return root


def _parsed(content: bytes) -> yaml.Node:
    """As nodes, which keep their lines, and their text as it was typed: YAML takes some digests for numbers."""
    if len(content) > MAX_BYTES:
        raise UsageError(f"it is past the limit of {MAX_BYTES // 2**20} MiB; is it the right file?")
    try:
        document: yaml.Node | None = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise UsageError(
            f"{line} is not valid YAML ({error.problem}); indent with plain spaces, as `{EXAMPLE}`"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError("it is not text; save it as UTF-8") from None
    if document is None:
        raise UsageError("it is empty; add a user with `headrace token`, or write {} to admit nobody")
    return document


def _pairs(node: yaml.Node) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _fault(node, f"expected keys with their values, as in `{EXAMPLE}`")
    seen = set()
    for key, value in node.value:
        if (name := _text(key)) in seen:
            raise _fault(key, "this repeats a key above it; keep one entry, with all that you need of both")
        seen.add(name)
        yield name, key, value


def _settings(user: yaml.Node, entry: yaml.Node) -> dict[str, yaml.Node]:
    settings = {}
    for name, key, value in _pairs(entry):
        if name not in KEYS:
            close = difflib.get_close_matches(name.lower(), KEYS, n=1, cutoff=0.5)
            quoted = f" `{name}`" if re.fullmatch(r"[\w-]{1,20}", name) else ""
            remedy = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(KEYS)}"
            raise _fault(key, f"{user.value} has an unknown key{quoted}; {remedy}")
        settings[name] = value
    return settings


def _listed(node: yaml.Node | None) -> list[yaml.Node]:
    """One value may stand for a list of it."""
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node] if node and node.value else []


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _fault(node, f"expected a single value here, as in `{EXAMPLE}`")
    return str(node.value).strip()


def _digest(node: yaml.Node) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text := _text(node)):
        raise _fault(node, "`token_sha256` is the 64 hex digits of a token's SHA-256; `headrace token` prints them")
    if (digest := bytes.fromhex(text)) in OF_NO_TOKEN:
        raise _fault(node, "this is the SHA-256 of an empty token; make one with `headrace token`")
    return digest


def _root(node: yaml.Node) -> str:
    text = _text(node)
    try:
        return checked_root(text)
    except HeadraceError as error:
        raise _fault(node, str(error)) from None


def _is_admin(node: yaml.Node | None) -> bool:
    if node and _text(node).lower() not in ANSWERS:
        raise _fault(node, "`admin` is true or false")
    return node is not None and ANSWERS[_text(node).lower()]


def _is_missing(root: str) -> bool:
    try:
        return not is_url(root) and not Path(root).exists()
    except OSError:
        return True


def _fault(node: yaml.Node, text: str) -> UsageError:
    return UsageError(f"line {node.start_mark.line + 1}: {text}")
