"""Reads Lhotse's cuts, in which a row's audio is some channels of a part of a recording."""

import contextlib
from collections.abc import Mapping
from typing import Any

from headrace_server.ingest.media.audio import TOLERANCE_SECONDS
from headrace_server.ingest.media.references import BrokenFileError

RECORDING = "recording"
FIELDS = RECORDING, "start", "duration", "channel", "supervisions"
OF_SPEAKER = "speaker", "language", "gender"  # these hold for any part of a supervision


def reads_cuts(field: str) -> bool:
    """Whether the job's `audio` names a cut's recording, or reaches into it."""
    return field == RECORDING or field.startswith(f"{RECORDING}.sources")


def is_recording(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("sources"), list)


def source_of(cut: Mapping[str, Any]) -> tuple[Any, list[int] | None]:
    """The file that holds the cut's channels, and which of its own those are."""
    recording = cut[RECORDING]
    try:
        # The samples are served at the job's rate anyway.
        if changes := [own["name"] for own in recording.get("transforms") or () if own["name"] != "Resample"]:
            raise BrokenFileError(
                f"its recording has the transform {changes[0]}, which only Lhotse can apply; use the cuts from before "
                "it and `process: augment`, or write the audio out with `save_audios`"
            )
        wanted = recording["sources"][0]["channels"] if cut["channel"] is None else cut["channel"]
        wanted = wanted if isinstance(wanted, list) else [wanted]
        source = next((own for own in recording["sources"] if set(wanted) <= set(own["channels"])), None)
        if source is None:
            raise BrokenFileError(f"no one file holds its channels {wanted}; choose among them with `to_mono`")
        if source["type"] not in ("file", "url"):
            raise BrokenFileError(f"its source is of the type {source['type']!r}; write it out with `save_audios`")
        return source["source"], None if wanted == source["channels"] else list(map(source["channels"].index, wanted))
    except (LookupError, TypeError, AttributeError):
        raise BrokenFileError("it is no recording as Lhotse writes them; name the field with the path") from None


def check_supervisions(cut: Mapping[str, Any], reads_first: bool, reads_text: bool) -> None:
    """The text that a job reads must be that of the cut's audio, no more and no less."""
    found = cut["supervisions"] if isinstance(cut["supervisions"], list) else []
    if reads_first and len(found) > 1:
        raise BrokenFileError(
            f"its cut has {len(found)} supervisions, and the job reads one; make a cut of each with "
            "`trim_to_supervisions(keep_overlapping=False)`, or join them with `merge_supervisions`"
        )
    for own in found if reads_text else ():
        with contextlib.suppress(LookupError, TypeError):
            outside = max(-own["start"], own["start"] + own["duration"] - cut["duration"])
            if own.get("text") and outside > TOLERANCE_SECONDS:
                raise BrokenFileError(
                    f"a supervision reaches {outside:.2f} s past its cut, so it has words that are not heard; cut "
                    "with `keep_excessive_supervisions=False`, or use `trim_to_supervisions`"
                )
