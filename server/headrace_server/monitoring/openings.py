"""The jobs that are being opened, and those that were refused lately."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from headrace.errors import HeadraceError, UnavailableError
from headrace_server.coordinator.registry import Lease
from headrace_server.core.findings import finding
from headrace_server.core.formatting import duration
from headrace_server.core.users import User
from headrace_server.monitoring.status import FailedOpening, OpeningStatus, PlacedFinding, placed

OUTCOMES = "opened", "failed", "abandoned"
FAILURE_SECONDS, FAILURE_CHARACTERS = 900, 1000
# Of each user. A job that is refused again and again, also for changing reasons, pushes out no other.
MAX_FAILURES, MAX_FAILURES_OF_A_JOB = 64, 3
STUCK_SECONDS = 900


class Openings:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._clock = clock
        self._open: dict[Lease, list[tuple[object, float]]] = {}  # each with its progress, and since when
        self._failures: dict[str, list[tuple[FailedOpening, float]]] = {}  # by user, the newest first

    def begin(self, opening: Lease) -> None:
        self._open[opening] = [(None, self._clock())]

    def end(self, opening: Lease) -> str:
        del self._open[opening]
        error = opening.future.exception()
        outcome = "abandoned" if opening.runner.cancelled and isinstance(error, UnavailableError) else "failed"
        self.outcomes[outcome := outcome if error else "opened"] += 1
        if error and outcome == "failed":
            self.refuse(opening, error)
        return outcome

    def refuse(self, opening: Lease, error: BaseException) -> None:
        text = str(error)[:FAILURE_CHARACTERS] if isinstance(error, HeadraceError) else "the server failed; see its log"
        user, name, earlier = opening.user.name, opening.name, self._recent(opening.user.name)
        own = [each for each in earlier if each[0]["name"] == name]
        count = 1 + sum(failure["count"] for failure, _ in own if failure["error"] == text)
        kept = [each for each in own if each[0]["error"] != text][: MAX_FAILURES_OF_A_JOB - 1]
        others = [each for each in earlier if each[0]["name"] != name or each in kept]
        failure: FailedOpening = {"name": name, "user": user, "time": time.time(), "error": text, "count": count}
        self._failures[user] = [(failure, self._clock()), *others][:MAX_FAILURES]

    def sample(self) -> None:
        for opening, last in list(self._open.items()):
            if (progress := opening.runner.progress) != last[0][0]:
                last[0] = progress, self._clock()

    def statuses(self, viewer: User) -> list[OpeningStatus]:
        seen = [(each, *each.runner.progress) for each in list(self._open) if viewer.sees(each.user.name)]
        return [
            {
                "name": each.name,
                "user": each.user.name,
                "seconds": time.time() - each.began,
                "stage": stage,
                "done": done,
                "total": total,
            }
            for each, stage, done, total in seen
        ]

    def failures(self, viewer: User) -> list[FailedOpening]:
        seen = [own for user in list(self._failures) if viewer.sees(user) for own, _ in self._recent(user)]
        return sorted(seen, key=lambda failure: -failure["time"])

    def findings(self, viewer: User) -> Iterator[PlacedFinding]:
        for each, ((_, since),) in list(self._open.items()):
            if viewer.sees(each.user.name) and (seconds := self._clock() - since) >= STUCK_SECONDS:
                text = f"Its opening has made no progress for {duration(seconds)}: {each.runner.progress[0]}."
                remedy = "Check that its files can be reached, and with `ray status` that a CPU is free."
                yield placed(finding("opening_stuck", text, remedy), each.user.name, each.name)
        for own in self.failures(viewer):
            found = finding("refused", f"It was refused: {own['error']}", "")  # the error has its remedy
            yield placed(found, own["user"], own["name"], own["time"], own["count"])

    def _recent(self, user: str) -> list[tuple[FailedOpening, float]]:
        return [each for each in self._failures.get(user, ()) if self._clock() - each[1] < FAILURE_SECONDS]
