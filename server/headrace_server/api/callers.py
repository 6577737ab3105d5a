"""Who makes a call. Every port checks the token before it reads the request."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import grpc

from headrace.errors import AccessError
from headrace_server.api.errors import Busy, TokenError, refuse
from headrace_server.core.counters import Counts
from headrace_server.core.users import User, Users

OPEN_TO_ALL = "/grpc.health.v1.Health/"


class Caller:
    def __init__(self, users: Users, token: str) -> None:
        if (user := users.find(token)) is None:
            problem = "the token is wrong" if token else "the server needs a token"
            raise TokenError(f"{problem}; pass a current one as `token`, or set HEADRACE_TOKEN")
        self.user: User = user
        self.users, self._token, self._accounts = users, token, users.accounts

    @property
    def is_current(self) -> bool:
        if (accounts := self.users.accounts) is not self._accounts and self.users.find(self._token) == self.user:
            self._accounts = accounts
        return accounts is self._accounts

    def check(self) -> None:
        """For calls that last, as the users file may change meanwhile."""
        if self.is_current:
            return
        if self.users.find(self._token):
            raise Busy("this user's settings have changed")  # the next call is checked against the new ones
        raise TokenError("the token is no longer valid; ask the server's operator for another")


# gRPC gives each call a context of its own. The default is for a port that asks for no token.
CALLER = ContextVar("caller", default=Caller(Users(), ""))  # noqa: B039 (it never changes)


class TokenCheck(grpc.aio.ServerInterceptor):
    """Health checks, which tell nothing, need no token."""

    def __init__(self, users: Users, counts: Counts) -> None:
        self._users, self._counts = users, counts

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        scheme, _, given = str(dict(details.invocation_metadata or ()).get("authorization", "")).partition(" ")
        try:
            if not details.method.startswith(OPEN_TO_ALL):
                CALLER.set(Caller(self._users, given if scheme.lower() == "bearer" else ""))
        except TokenError as error:
            refusal = AccessError(str(error))
        else:
            return await continuation(details)

        async def deny(_: Any, context: Any) -> Any:
            self._counts.refused("Token")
            await refuse(context, refusal, grpc.StatusCode.UNAUTHENTICATED)

        return grpc.stream_stream_rpc_method_handler(deny)
