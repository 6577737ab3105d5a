"""What an operator decides about a server, and the rules that keep it from being open by accident."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from headrace._transport.channels import read_secret, read_token
from headrace.errors import UnavailableError, UsageError
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.users import OPERATOR, Users, digest_of


@dataclass(frozen=True)
class Certificate:
    """Each process reads the files on its own machine, as Ray would carry the key in the clear."""

    chain: Path
    key: Path
    client_authority: Path | None

    def read(self) -> tuple[bytes, bytes, bytes | None]:
        authority = read_secret(self.client_authority, "clients' authority") if self.client_authority else None
        return read_secret(self.chain, "certificate"), read_secret(self.key, "key"), authority


@dataclass(frozen=True)
class Listening:
    """What every gRPC port needs: the published one, and each feeder's."""

    users: Users = field(default_factory=Users)
    certificate: Certificate | None = None
    max_streams: int = 16_384


@dataclass(frozen=True)
class Settings:
    """One field for each flag of `headrace serve`, which explains them."""

    host: str = "127.0.0.1"
    port: int = 7070
    http_port: int = 7071
    cache: str | None = None  # a folder, or s3://bucket/prefix
    local_cache: Path | None = None
    local_cache_size: int | None = None  # bytes
    data_root: tuple[str, ...] = ()
    ray_address: str | None = None
    feeders: int | range | None = None
    feeder_ports: range | None = None
    feeder_memory: int = 256
    row_workers: int | None = None
    row_timeout: float = RowLimits().row_seconds
    token_file: Path | None = None
    users: Path | None = None
    status_token_file: Path | None = None
    public_status: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    max_jobs: int = 256
    max_streams: int = Listening.max_streams
    drain_seconds: float = 5
    pause_seconds: float = 45

    def listening(self) -> Listening:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise UsageError("TLS needs both --tls-cert and --tls-key; give both, or no TLS flag")
        if not is_loopback(self.host):
            if not (self.token_file or self.users):
                raise UsageError(f"other machines can reach --host {self.host}, so it needs --token-file or --users")
            if not self.tls_cert and not self.insecure:
                raise UsageError(
                    f"on --host {self.host} the token and the data would cross the network in the clear; "
                    "give --tls-cert and --tls-key, or accept that with --insecure"
                )
        if self.users and self.public_status:
            raise UsageError(
                "--public-status would show every user's jobs to all; with --users, give --status-token-file"
            )
        return Listening(holder_of(self.token_file), self._certificate(), self.max_streams)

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
        chain, key = (path.expanduser().absolute() for path in (self.tls_cert, self.tls_key))
        certificate = Certificate(chain, key, self.tls_client_ca and self.tls_client_ca.expanduser().absolute())
        certificate.read()
        return certificate


def holder_of(token_file: Path | None) -> Users:
    return Users({digest_of(read_token(token_file)): OPERATOR} if token_file else None)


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
