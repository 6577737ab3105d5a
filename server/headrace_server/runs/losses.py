"""Tells how much of a source is skipped or cut. A few long rows may hold much of it, so rows alone say little."""

from collections.abc import Iterator

from headrace_server.datasets.prepared import Amount, PreparedSource

# A source that loses more than this share of its tokens or of its targets draws a warning.
WARNING_SHARE = 0.05
CAUSES = {
    "too_long": "`too_long: skip` leaves out {}",
    "truncated": "`too_long: truncate` cuts {}",
    "no_target": "it skips {} for want of a target",
}
RAISE_LIMIT = "raise `max_length` and the batch's limit"


def shares_of(amount: Amount, source: PreparedSource) -> tuple[float, float]:
    """Of the source's tokens, and of its targets."""
    whole = source.whole
    return amount.tokens / max(1, whole.tokens), amount.targets / max(1, whole.targets)


def warnings_of_losses(source: PreparedSource) -> Iterator[str]:
    counts, rules = source.counts, source.rules
    lost = {reason: amount for reason, amount in source.lost.items() if reason in CAUSES}
    total = sum(lost.values(), Amount())
    if max(shares := shares_of(total, source)) > WARNING_SHARE:
        parts = [
            f"{share:.1%} of its {unit} ({amount:,} of {whole:,})"
            for unit, share, amount, whole in [
                ("tokens", shares[0], total.tokens, source.whole.tokens),
                ("targets" if rules.targets_from else "rows", shares[1], total.targets, source.whole.targets),
            ]
            if amount
        ]
        causes = [CAUSES[reason].format(_rows(counts[reason])) for reason in lost]
        can_split = not rules.summed and len(set(rules.groups.values())) == 1 and rules.targets_from
        remedy = RAISE_LIMIT + ", or serve long rows in pieces with `too_long: split`" * bool(can_split)
        yield (
            f"{' and '.join(parts)} are never served, as {', and '.join(causes)}; "
            f"{remedy if lost.keys() - {'no_target'} else 'check the labels'}"
        )
    if count := counts.get("one_sided"):
        yield (
            f"a pair needs a target in each of {rules.sides}, and those that lack one are skipped ({count:,}); "
            + (f"if truncation cut their answers off, {RAISE_LIMIT}" if "truncated" in counts else "check the labels")
        )
    if count := counts.get("no_stop"):
        yield (
            f"truncation ends {_rows(count)} within a trained answer and cuts its stop token off, so the model does "
            f"not learn to stop there; {RAISE_LIMIT}, or set `too_long: skip`"
        )


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
