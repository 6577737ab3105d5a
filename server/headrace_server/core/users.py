"""Who may use a server, and under which data roots. Only digests are kept, so no token reaches Ray or a log."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class User:
    name: str
    data_roots: tuple[str, ...] = ()
    admin: bool = False  # sees every job, and still reads only under their own roots

    def sees(self, owner: str) -> bool:
        return self.admin or owner == self.name

    def own_key(self, key: str) -> str:
        """Keeps apart what two users would name alike. Unlike `key_of`, nobody can aim it at another's key."""
        return hashlib.sha256(json.dumps([self.name, key]).encode()).hexdigest()[:32] if self.name else key


# Whoever has the token of --token-file, or anyone if there is no token. Their roots are those of --data-root.
OPERATOR = User("", admin=True)

Accounts = Mapping[bytes, User]  # by the digest of a token


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Users:
    """Without accounts, no token is asked for. They are replaced whole, so any thread may read them."""

    def __init__(self, accounts: Accounts | None = None) -> None:
        self.problem = ""  # why the users file, as it is now, is not in force
        self.replace(accounts)

    def replace(self, accounts: Accounts | None) -> None:
        self.accounts = accounts
        self.names = frozenset(user.name for user in (accounts or {b"": OPERATOR}).values())

    def find(self, token: str) -> User | None:
        if (accounts := self.accounts) is None:
            return OPERATOR
        # `sha256sum` of a token's file takes in its line end.
        digests = (digest_of(token + end) for end in ("", "\n", "\r\n") if token)
        return next((accounts[digest] for digest in digests if digest in accounts), None)
