"""What is wrong with a plan, a job or the server, and what to change.

The pages, the terminal, the JSON and the alerts all show these values, and none of them judges by itself.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import yaml
from typing_extensions import TypedDict

# Work has stopped or failed; it goes on, but worse than it should; it is only worth knowing.
Severity = Literal["critical", "warning", "info"]

# What follows these words may quote a row, so the report of a plan leaves it out.
QUOTE = " The first: "

OF_JOBS: dict[str, Severity] = {
    "crashed": "critical",
    "lost": "critical",
    "left": "critical",
    "silent": "critical",
    "missing": "critical",
    "blocked": "critical",
    "stalled": "critical",
    "starved": "warning",
    "behind": "warning",
    "zero_rate": "warning",
    "mixture": "warning",
    "broken_rows": "warning",
    "opening_stuck": "warning",
    "refused": "warning",
    "much_padding": "info",
}
OF_SERVERS: dict[str, Severity] = {
    "no_feeders": "critical",
    "feeders_restarting": "warning",
    "cache_disk": "warning",
    "local_cache": "warning",
    "users_file": "warning",
}
OF_PLANS: dict[str, Severity] = {
    "padding": "warning",
    "imbalance": "warning",
    "zero_rate": "warning",
    "rate_length": "warning",
    "ignored_warmup": "warning",
    "unfinished_ramp": "warning",
    "unserved_source": "warning",
    "unfair_steps": "warning",
    "lost_data": "warning",
    "no_stop": "warning",
    "large_batch": "warning",
    "data": "warning",
    "resume": "warning",
    "repeated_source": "info",
    "no_target": "info",
}
SEVERITIES = OF_JOBS | OF_SERVERS | OF_PLANS


class Finding(TypedDict):
    kind: str
    severity: Severity
    rank: int | None  # None if it is not about one rank
    text: str  # what is wrong, and what that costs
    remedy: str  # what to do
    setting: str  # the keys of the job that do it, as a line of YAML, if there are such. Null removes a key.


Found = TypeVar("Found", bound=Finding)


def yaml_line(keys: Mapping[str, Any]) -> str:
    """Keys of a job on one line, without the outer braces."""
    return yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=2**30, allow_unicode=True).strip()[1:-1]


def finding(
    kind: str, text: str, remedy: str, *, rank: int | None = None, setting: Mapping[str, Any] | None = None
) -> Finding:
    line = yaml_line(setting) if setting else ""
    return {"kind": kind, "severity": SEVERITIES[kind], "rank": rank, "text": text, "remedy": remedy, "setting": line}


class RunWarning(NamedTuple):
    """What a loader warns of, in one message that gives the cause and then the remedy."""

    kind: str
    message: str
    setting: Mapping[str, Any] | None = None

    def as_finding(self) -> Finding:
        told, quote, row = self.message.partition(QUOTE)
        cause, remedy = (
            found.groups() if (found := re.fullmatch(r"(.*)(?:; |\. (?=If ))(.*)", told, re.S)) else (told, "")
        )
        return finding(self.kind, _sentence(cause) + quote + row, _sentence(remedy), setting=self.setting)


def _sentence(text: str) -> str:
    return text and (text if text.startswith("lr:") else text[0].upper() + text[1:]).removesuffix(".") + "."


def gravest_first(findings: Iterable[Found]) -> list[Found]:
    return sorted(findings, key=lambda own: get_args(Severity).index(own["severity"]))


def needs_a_look(own: Finding) -> bool:
    return own["severity"] != "info"
