"""Puts the command line's questions to a server."""

import json
from collections.abc import Callable
from typing import Any

import grpc

from headrace._transport.channels import Endpoint, refusal_in
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc


def ask(endpoint: Endpoint, request: pb.InspectRequest, show: Callable[[pb.Progress | None], None]) -> Any:
    try:
        with endpoint.channel() as channel:
            for reply in rpc.CoordinatorStub(channel).Inspect(request, metadata=endpoint.metadata):
                if reply.HasField("answer"):
                    return json.loads(reply.answer)
                show(reply.progress)
        cause = "it ended the call"
    except grpc.RpcError as error:
        if refusal := refusal_in(error, endpoint.address):
            raise refusal from None
        cause = f"{error.code().name}: {error.details()}"
    finally:
        show(None)
    raise UnavailableError(
        f"no answer from the server at {endpoint.address} ({cause}); check that `headrace serve` runs there, "
        "and that both sides agree on TLS"
    )
