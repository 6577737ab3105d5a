"""Writes dashboards/headrace.json with Grafana's Foundation SDK. Run `python deploy/grafana/dashboard.py`."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

FILE = Path(__file__).parent / "dashboards" / "headrace.json"
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
USER = 'user=~"$user"'  # without --users no series has the label, which `.*` matches too
RUN = f'{USER}, run=~"$run"'
SHARE = "percentunit"


def rate(counter: str, by: str = "user, run") -> str:
    return f"sum by ({by}) (rate(headrace_{counter}_total{{{RUN}}}[$__rate_interval]))"


def level(gauge: str, by: str = "user, run") -> str:
    return f"max by ({by}) (headrace_{gauge}{{{RUN}}})"


def events(counter: str, by: str, only: str = "") -> str:
    return f"sum by ({by}) (increase(headrace_{counter}_total{{{only}}}[$__rate_interval]))"


def flow(counter: str) -> str:
    return f"sum(rate(headrace_{counter}_total[$__rate_interval]))"


def with_user(legend: str) -> str:
    return legend.replace("{{run}}", "{{user}} {{run}}")


def latency(quantile: float) -> str:
    buckets = 'rate(headrace_stage_duration_seconds_bucket{stage!="open"}[$__rate_interval])'
    return f"histogram_quantile({quantile}, sum by (stage, le) ({buckets}))"


# A job that is not in a loop has no share, and is left out.
WAITING = f"{rate('wait_seconds')} / ({rate('active_seconds')} > 0)"
PADDING = f"1 - {rate('tokens_served')} / ({rate('slots_served')} > 0)"
LAG = level("rank_lag_seconds", "user, run, rank")
LAST_RANK = (
    f'label_replace(topk by (user, run) (1, {LAG} > 0), "who", "rank $1", "rank", "(.*)")'
    f' or on (user, run) label_replace({level("rank_lag_seconds")}, "who", "none", "", "")'
)
MIXTURE_ERROR = (
    f"max by (user, run) (abs(headrace_mixture_served_ratio{{{RUN}}} - headrace_mixture_asked_ratio))"
    ' and on (user, run) headrace_run_info{mix!="sequential"} and on (user, run) headrace_trainers > 0'
)


def answer(title: str, about: str, unit: str, query: str, legend: str, warn: float, bad: float) -> stat.Panel:
    steps = [models.Threshold(value, colour) for value, colour in ((None, "green"), (warn, "orange"), (bad, "red"))]
    return (
        stat.Panel()
        .title(title)
        .description(about)
        .datasource(SOURCE)
        .span(6)
        .height(5)
        .unit(unit)
        .decimals(1)
        .no_value("nothing to show")
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME)
        .orientation(kinds.VizOrientation.AUTO)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().expr(query).legend_format(with_user(legend)).ref_id("A").instant())
    )


def graph(title: str, about: str, unit: str, *queries: tuple[str, str]) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(about)
        .datasource(SOURCE)
        .span(8)
        .height(8)
        .unit(unit)
        .min(0)
        .fill_opacity(8)
        .show_points(kinds.VisibilityMode.NEVER)
        .legend(legend.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING))
    )
    for letter, (query, name) in zip("ABCD", queries):
        panel.with_target(prometheus.Dataquery().expr(query).legend_format(with_user(name)).ref_id(letter).range())
    return panel


def at_a_glance() -> list:
    return [
        answer(
            "Are trainers starved?",
            "The share of their time that trainers are blocked on data, as they report it.",
            SHARE, WAITING, "{{run}}", 0.02, 0.05,
        ),
        answer(
            "How much compute is padding?",
            "The share of the slots served that hold no real token.",
            SHARE, PADDING, "{{run}}", 0.15, 0.3,
        ),
        answer(
            "Is a rank behind?",
            "The rank furthest behind, and the time since another passed its step.",
            "s", LAST_RANK, "{{run}}: {{who}}", 3, 120,
        ),
        answer(
            "Is the mixture right?",
            "The largest gap between a source's served and asked share. Sequential runs are left out.",
            SHARE, MIXTURE_ERROR, "{{run}} is off by", 0.02, 0.05,
        ),
    ]  # fmt: skip


def findings() -> list:
    by = "user, run, kind, rank"
    return [
        graph(
            "Findings",
            "What the status page says is wrong, and when. Each kind has its remedy there.",
            "none",
            (f"{level('finding', by)} or on () vector(0)", "{{run}} {{kind}} {{rank}}"),
        ).span(16),
        graph(
            "Others wait for",
            "The share of the time that other ranks wait for this one in their collectives.",
            SHARE,
            (level("rank_late_ratio", "user, run, rank"), "{{run}} rank {{rank}}"),
        ),
    ]


def trainers() -> list:
    by_rank = "{{run}} rank {{rank}}"
    return [
        graph(
            "Where trainers' time goes",
            "Waiting is the server's or the network's doing. Making tensors is the trainer's own CPU.",
            SHARE,
            (WAITING, "{{run}} waiting"),
            (f"{rate('pad_seconds')} / ({rate('active_seconds')} > 0)", "{{run}} making tensors"),
        ),
        graph(
            "Waiting by rank",
            "Under DDP, a rank that waits holds up all the others. A large world shows only its worst ranks.",
            SHARE,
            (level("rank_wait_ratio", "user, run, rank"), by_rank),
        ),
        graph(
            "Steps behind",
            "Ranks in lockstep are at most one step apart.",
            "short",
            (level("rank_lag_steps", "user, run, rank"), by_rank),
        ),
        graph("Tokens a second", "Real tokens that trainers received.", "short", (rate("tokens_served"), "{{run}}")),
        graph(
            "Rows and batches a second",
            "A dummy stands in for a batch where a round has too few rows for all ranks.",
            "short",
            *((rate(f"{what}_served"), "{{run}} " + what) for what in ("rows", "batches", "dummies")),
        ),
        graph(
            "Ranks",
            "A lost rank left without closing its loader, while others went on.",
            "short",
            (level("ranks"), "{{run}} expected"),
            (level("connected_ranks"), "{{run}} connected"),
            (level("lost_ranks"), "{{run}} lost"),
        ),
    ]


def schedule() -> list:
    by_source = "user, run, source"
    return [
        graph("Step", "Steps handed out.", "short", (level("step"), "{{run}}")),
        graph(
            "Batch size",
            "A step over all ranks, as the mean of the last 100.",
            "short",
            (level("step_tokens"), "{{run}} tokens"),
            (level("step_rows"), "{{run}} rows"),
        ),
        graph("Learning-rate factor", "Of the step under way.", "none", (level("lr_factor"), "{{run}}")),
        graph("Epoch", "Counted from 0. A weighted run has only one.", "none", (level("epoch"), "{{run}}")),
        graph(
            "Mixture",
            "What is served is counted since the asked shares last changed.",
            SHARE,
            (level("mixture_asked_ratio", by_source), "{{run}} {{source}} asked"),
            (level("mixture_served_ratio", by_source), "{{run}} {{source}} served"),
        ),
        graph(
            "Use of compute",
            "Useful compute counts both padding and the wait for a round's costliest batch.",
            SHARE,
            (level("useful_compute_ratio"), "{{run}} useful"),
            (level("balance_ratio"), "{{run}} balance"),
            (PADDING, "{{run}} padding"),
        ),
    ]


def feeding() -> list:
    return [
        graph(
            "Latency by stage",
            "queue: too few feeders. frame: their CPU, or the cache's disk. send: the network.",
            "s",
            (latency(0.5), "{{stage}} median"),
            (latency(0.99), "{{stage}} 99%"),
        ),
        graph(
            "Bytes a second",
            "What is sent runs ahead of what is taken by what trainers prefetch.",
            "Bps",
            (flow("sent_bytes"), "sent by feeders"),
            (rate("served_bytes"), "taken by {{run}}"),
        ),
        graph("Open reads", "In all feeders.", "short", ("sum(headrace_open_reads)", "open reads")),
        graph(
            "Reconnects and restarts",
            "Neither loses or repeats a batch.",
            "short",
            (
                f"sum by (user, run) (increase(headrace_reconnects_total{{{RUN}}}[$__rate_interval]))",
                "{{run}} reconnects",
            ),
            (events("feeder_restarts", "reason", 'reason=~"died|silent"'), "feeder {{reason}}"),
        ),
        graph("Refusals", "The caller is told the cause.", "short", (events("refusals", "reason"), "{{reason}}")),
        graph(
            "Memory",
            "Plans are bounded by --feeder-memory in each feeder.",
            "bytes",
            ("sum(headrace_plan_memory_bytes)", "plans, in all feeders"),
            ("sum(process_resident_memory_bytes and on (instance) headrace_build_info)", "the server's process"),
        ),
    ]


def scaling() -> list:
    return [
        graph(
            "Feeders",
            "Fewer listen than are wanted while new ones start. With none, the server feeds trainers itself.",
            "short",
            ("sum(headrace_feeders)", "listening"),
            ("sum(headrace_wanted_feeders)", "wanted"),
        ),
        graph(
            "Waiting of the worst run",
            "With --feeders 2:16, this is what adds feeders.",
            SHARE,
            (f"max({WAITING})", "waiting"),
        ),
        graph(
            "Feeders let go",
            "idle: fewer were wanted. moved: another took its place, on a node with fewer.",
            "short",
            (events("feeder_restarts", "reason", 'reason=~"idle|moved"'), "{{reason}}"),
        ),
    ]


def local_cache() -> list:
    return [
        graph(
            "Where bytes come from",
            "If much is evicted and fetched again, raise --local-cache-size. All is 0 with a cache in a folder.",
            "Bps",
            (flow("local_cache_hit_bytes"), "found on the machine"),
            (flow("s3_read_bytes"), "read from S3"),
            (flow("local_cache_evicted_bytes"), "evicted"),
        ),
        graph(
            "The fullest local cache",
            "It is meant to stay near its limit.",
            "bytes",
            ("max(headrace_local_cache_bytes)", "held"),
            ("max(headrace_local_cache_limit_bytes)", "limit"),
        ),
        graph(
            "Requests and faults",
            "Retries mean that S3 throttles or fails. Failed writes mean a full or broken local disk.",
            "ops",
            (flow("s3_requests"), "requests to S3"),
            (flow("s3_retries"), "retries"),
            (flow("local_cache_failed_writes"), "failed local writes"),
        ),
    ]


def users() -> list:
    def load(counter: str) -> tuple[str, str]:
        return f"sum by (user) (rate(headrace_user_{counter}_total{{{USER}}}[$__rate_interval]))", "{{user}}"

    held = [
        (f"sum by (user) (headrace_user_{own}{{{USER}}})", "{{user}} " + own) for own in ("jobs", "open_reads", "tasks")
    ]
    return [
        graph("Bytes a second by user", "What feeders send.", "Bps", load("sent_bytes")),
        graph(
            "Feeders' threads by user", "How many work or wait for a user, on average.", "short", load("feeder_seconds")
        ),
        graph("Jobs, reads and tasks by user", "Tasks prepare and plan jobs.", "short", *held),
    ]


def preparation() -> list:
    return [
        graph(
            "Jobs being opened",
            "Opening prepares and plans a job. The status page shows each one's stage.",
            "short",
            ("sum(headrace_opening_jobs)", "under way"),
            (events("openings", "outcome"), "{{outcome}}"),
        ),
        graph(
            "Cache",
            "`headrace cache prune` frees space.",
            "bytes",
            ("max(headrace_cache_bytes)", "held"),
            ("min(headrace_cache_free_bytes)", "free on its disk"),
        ),
        graph(
            "Rows skipped in a pass",
            "`headrace plan` gives them by source. Broken audio and files are found only as they are served.",
            "short",
            (f"sum by (user, run, reason) (headrace_skipped_rows{{{RUN}}})", "{{run}} {{reason}}"),
            (events("broken_rows", "user", USER), "{{user}} found broken when served"),
        ),
    ]


def choice(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .id(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(text="All", value="$__all"))
    )


def build() -> dict:
    source = dashboard.DatasourceVariable("datasource").id("datasource").label("Data source").type("prometheus")
    board = (
        dashboard.Dashboard("Headrace")
        .uid("headrace")
        .tags(["headrace"])
        .refresh("15s")
        .time("now-30m", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(source)
        .with_variable(choice("user", "headrace_user_jobs"))
        .with_variable(choice("run", f"headrace_run_info{{{USER}}}"))
    )
    for section in at_a_glance, findings, trainers, schedule, feeding, scaling, local_cache, users, preparation:
        board.with_row(dashboard.Row(section.__name__.replace("_", " ").capitalize()))
        for panel in section():
            board.with_panel(panel)
    built = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(built["panels"], 1):
        panel["id"] = number
    return built


if __name__ == "__main__":
    FILE.write_text(json.dumps(build(), indent=2) + "\n")
