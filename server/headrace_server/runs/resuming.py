"""Checks a saved state against a run, and tells the user what to do about a difference."""

from headrace.errors import StateError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.runs.identity import Identity, check_resume, read_state
from headrace_server.runs.rate_jump import rate_warnings
from headrace_server.runs.run import Run
from headrace_server.runs.suggestion import suggestion
from headrace_server.storage.cache import Cache


def check_state(cache: Cache, run: Run, now: Identity, state: pb.State) -> list[str]:
    """Refuses the state, or gives warnings."""
    saved = read_state(state)
    try:
        warnings = check_resume(run, now, saved, state.step)
    except StateError as error:
        raise StateError(f"{error}{suggestion(cache, run, now, saved, state.step)}") from None
    return warnings + rate_warnings(run.train.schedule, saved.rate, state.step)
