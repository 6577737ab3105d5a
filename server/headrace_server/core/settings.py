"""What an operator decides about a server, and the rules that keep it from being open by accident."""

import hashlib
import hmac
import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from headrace._transport.channels import read_secret, read_token
from headrace.errors import UnavailableError, UsageError


@dataclass(frozen=True)
class Token:
    """Only a digest is kept, so the token itself never reaches Ray, a log or a core dump of a feeder."""

    digest: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Token":
        return cls(hashlib.sha256(read_token(path).encode()).digest())

    def matches(self, given: str) -> bool:
        return hmac.compare_digest(hashlib.sha256(given.encode(errors="replace")).digest(), self.digest)


@dataclass(frozen=True, repr=False)
class Certificate:
    chain: bytes
    key: bytes
    client_authority: bytes | None


@dataclass(frozen=True)
class Listening:
    """What every gRPC port needs: the published one, and each feeder's."""

    token: Token | None = None
    certificate: Certificate | None = None
    max_streams: int = 16_384


@dataclass(frozen=True)
class Settings:
    """One field for each flag of `headrace serve`, which explains them."""

    host: str = "127.0.0.1"
    port: int = 7070
    http_port: int = 7071
    cache: Path | None = None
    data_root: tuple[str, ...] = ()
    ray_address: str | None = None
    feeders: int | None = None
    feeder_ports: range | None = None
    feeder_memory: int = 256
    token_file: Path | None = None
    status_token_file: Path | None = None
    public_status: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    max_jobs: int = 256
    max_streams: int = Listening.max_streams
    drain_seconds: float = 5

    def listening(self) -> Listening:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise UsageError("TLS needs both --tls-cert and --tls-key; give both, or no TLS flag")
        if not is_loopback(self.host):
            if not self.token_file:
                raise UsageError(f"other machines can reach --host {self.host}, so it needs --token-file")
            if not self.tls_cert and not self.insecure:
                raise UsageError(
                    f"on --host {self.host} the token and the data would cross the network in the clear; "
                    "give --tls-cert and --tls-key, or accept that with --insecure"
                )
        token = Token.read(self.token_file) if self.token_file else None
        return Listening(token, self._certificate(), self.max_streams)

    def https(self) -> ssl.SSLContext | None:
        if not self.tls_cert:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            if self.tls_client_ca:
                context.load_verify_locations(self.tls_client_ca)
        except OSError as error:
            raise UsageError(
                f"cannot use the TLS files ({error}); they must be PEM, and the key unencrypted and matching"
            ) from None
        return context

    def _certificate(self) -> Certificate | None:
        if not (self.tls_cert and self.tls_key):
            return None
        authority = read_secret(self.tls_client_ca, "clients' authority") if self.tls_client_ca else None
        return Certificate(read_secret(self.tls_cert, "certificate"), read_secret(self.tls_key, "key"), authority)


def is_loopback(host: str) -> bool:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        raise UsageError(f"{host!r} is not a known host; give one of this machine's addresses") from None
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def bound(held: socket.socket, host: str, port: int, flag: str) -> socket.socket:
    try:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier server's connections may linger
        held.bind((host, port))
    except OSError as error:
        held.close()
        address = join_address(host, port)
        raise UnavailableError(f"cannot listen on {address} ({error.strerror}); choose another with {flag}") from None
    return held


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
