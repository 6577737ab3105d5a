"""Turns errors into status codes. docs/protocol.md has the catalogue."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import grpc

from headrace import errors
from headrace._wire.protocol import ERROR_KEY, MESSAGE_KEY
from headrace_server.core.counters import Counts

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


class Busy(Exception):
    """The client should ask again, here or elsewhere."""


class TokenError(Exception):
    """The call has no valid token, or no longer."""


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
    except TokenError as error:
        counts.refused("Token")
        await refuse(context, errors.AccessError(str(error)), grpc.StatusCode.UNAUTHENTICATED)
    except errors.HeadraceError as error:
        counts.refused(type(error).__name__)
        await refuse(context, error)
    except (grpc.aio.BaseError, TimeoutError):
        raise  # the call is over, and nobody is left to tell
    except Exception as error:
        log.exception("a call failed unexpectedly")
        counts.refused("Internal")
        await refuse(context, errors.HeadraceError(f"the server failed ({error!r}); please report this, with its log"))
