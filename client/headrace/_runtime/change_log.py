"""What a loader tells a server about its calls of `change`, so that the server can compare the ranks."""

import json
import os
import uuid

import xxhash

from headrace._runtime.states import Entry
from headrace_proto.v1 import headrace_pb2 as pb

SHOWN_CHARS = 200
# A launcher gives all its processes the same, and other ones to another launch that runs at the same time.
LAUNCH_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"


def first_log(process: int, state: pb.State | None) -> pb.ChangeLog:
    """The first step tells a restarted run from ranks of the earlier one that have yet to end."""
    launch = json.dumps([state.step if state else 0, *map(os.environ.get, LAUNCH_VARIABLES)])
    return pb.ChangeLog(loader=uuid.uuid4().hex, world=xxhash.xxh3_64_hexdigest(launch.encode()), process=process)


def log_with(log: pb.ChangeLog, entry: Entry, handed_out: int) -> pb.ChangeLog:
    text = ", ".join(f"{key}={json.dumps(value)}" for key, value in entry.items() if key != "step")
    longer = pb.ChangeLog()
    longer.CopyFrom(log)
    longer.calls.add(
        step=entry["step"],
        handed_out=handed_out,
        digest=xxhash.xxh3_64_hexdigest(json.dumps(entry).encode()),
        text=text if len(text) <= SHOWN_CHARS else text[:SHOWN_CHARS] + "...",
    )
    return longer
