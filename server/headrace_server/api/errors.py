"""Turns errors into status codes, and checks the token. docs/protocol.md has the catalogue."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import grpc

from headrace import errors
from headrace._wire.protocol import ERROR_KEY, MESSAGE_KEY
from headrace_server.core.counters import Counts
from headrace_server.core.settings import Token

Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger("headrace")

# UNAVAILABLE is not among these: it is kept for what a client should try again.
CODES: dict[type[errors.HeadraceError], grpc.StatusCode] = {
    errors.JobError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.DataError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.VersionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.AccessError: grpc.StatusCode.PERMISSION_DENIED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.StaleRunError: grpc.StatusCode.NOT_FOUND,
    errors.CacheError: grpc.StatusCode.ABORTED,
    errors.UnavailableError: grpc.StatusCode.ABORTED,
}
# Metadata past 8 KiB is refused by a client with gRPC's defaults, and details are sent percent-encoded.
DETAILS_BYTES, MESSAGE_BYTES = 700, 3500
OPEN_TO_ALL = "/grpc.health.v1.Health/"


class Busy(Exception):
    """The client should ask again, here or elsewhere."""


async def refuse(context: Context, error: errors.HeadraceError, code: grpc.StatusCode | None = None) -> NoReturn:
    message = str(error).encode(errors="replace")
    await context.abort(
        code or CODES.get(type(error), grpc.StatusCode.INTERNAL),
        message[:DETAILS_BYTES].decode(errors="ignore"),
        ((ERROR_KEY, type(error).__name__), (MESSAGE_KEY, message[:MESSAGE_BYTES])),
    )


@contextlib.asynccontextmanager
async def answering(context: Context, counts: Counts) -> AsyncIterator[None]:
    try:
        yield
    except Busy as busy:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(busy))
    except errors.HeadraceError as error:
        counts.refused(type(error).__name__)
        await refuse(context, error)
    except (grpc.aio.BaseError, TimeoutError):
        raise  # the call is over, and nobody is left to tell
    except Exception as error:
        log.exception("a call failed unexpectedly")
        counts.refused("Internal")
        await refuse(context, errors.HeadraceError(f"the server failed ({error!r}); please report this, with its log"))


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its request is read. Health checks, which tell nothing, need no token."""

    def __init__(self, token: Token, counts: Counts) -> None:
        self._token, self._counts = token, counts

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        header = dict(details.invocation_metadata or ()).get("authorization", "")
        scheme, _, given = str(header).partition(" ")
        if (self._token.matches(given) and scheme.lower() == "bearer") or details.method.startswith(OPEN_TO_ALL):
            return await continuation(details)

        async def deny(_: Any, context: Any) -> Any:
            self._counts.refused("Token")
            problem = "the token is wrong" if header else "the server needs a token"
            error = errors.AccessError(f"{problem}; pass the server's as `token`, or set HEADRACE_TOKEN")
            await refuse(context, error, grpc.StatusCode.UNAUTHENTICATED)

        return grpc.stream_stream_rpc_method_handler(deny)
