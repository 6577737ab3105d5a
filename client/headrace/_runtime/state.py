"""A loader's saved state: two integers and a string, under fixed keys."""

import reprlib
from collections.abc import Mapping
from typing import Any

from headrace._runtime.world import whole_number
from headrace.errors import StateError, UsageError
from headrace_proto.v1 import headrace_pb2 as pb


def state_from(saved: Mapping[str, Any]) -> pb.State:
    try:
        version, step = whole_number("version", saved["version"], 1), whole_number("step", saved["step"])
        if isinstance(saved["identity"], str):
            return pb.State(version=version, step=step, identity=saved["identity"])
    except (KeyError, IndexError, TypeError, ValueError, UsageError):
        pass
    raise StateError(
        f"a state holds the whole numbers `version` and `step` and the string `identity`, found {reprlib.repr(saved)}; "
        "pass what `loader.state_dict()` returned"
    )


def state_at(state: pb.State, step: int) -> dict[str, Any]:
    return {"version": state.version, "step": step, "identity": state.identity}
