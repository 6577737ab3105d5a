"""Draws jobs, changes and world sizes, and checks what every changed run promises."""

import functools
import itertools
import random
from collections import Counter, defaultdict

import pytest

import headrace
from headrace._runtime.states import state_dict
from headrace.errors import DataError, JobError
from headrace.job import Job
from headrace_server.feeding.frames import build_frame
from headrace_server.planning import ORDERS
from headrace_server.planning.dealing import RankSpec
from headrace_server.runs.identity import check_resume, identity_of, state_of
from headrace_server.runs.layouts import describe_split
from tests.changes.support import END, Files, opened, servings
from tests.support.data import bytes_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")]

LONGEST, SHORTEST_LIMIT, ENDLESS_STEPS = 20, 5, 50
HELD_OUT = 0.2
BUCKETS = [{"length": 8, "rows": 3}, {"length": 16, "rows": 2}, {"length": 24, "rows": 1}]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("headrace_server.planning.passes.WINDOW_ROUNDS", 6)
    monkeypatch.setattr("headrace_server.planning.passes.WINDOW_SPANS", 4)
    for order, plan in ORDERS.items():
        monkeypatch.setitem(ORDERS, order, functools.partial(plan, smallest_window=1))


class Drawn:
    def __init__(self, seed, folder):
        self.random, self.files = random.Random(seed), Files(folder)
        pick, maybe = self.random.choice, self.maybe
        self.ranks, self.mode = pick([1, 1, 2, 3]), pick(["shuffled", "sequential", "together", "weighted"])
        self.ending, loss = pick([".parquet", ".parquet", ".npy"]), pick(["rows", "causal"])
        self.labels = loss == "causal" and self.ending == ".parquet" and maybe(0.3)
        self.job = job = {"seed": seed, "loss": loss, "mix": {"mode": self.mode}, "lr": {"schedule": "linear"}}
        job["batch"] = self.batch()
        job |= pick([{}, {}, {"stratify": True}, {"stratify": True}, {"shuffle": False}])
        job |= {"normalize": pick(["step", "source", "mean"])}
        job |= pick(
            [{"steps": 60}, {"tokens": 3000}, {"epochs": "endless", "lr": {}}] + [{"epochs": 3}] * 4 * self.has_epochs
        )
        if self.has_epochs and not job.get("stratify") and maybe(0.2):
            job["curriculum"] = 1
        if self.has_epochs and maybe(0.2):
            job["mix"]["fillup"] = True
        if maybe(0.2):
            job["ramp"] = {"of": "accumulate", "unit": "steps", "stages": {0: 1, 15: 2}}
        elif self.has_epochs and not job["batch"].keys() & {"buckets", "shapes", "max_rows"} and maybe(0.4):
            job["ramp"] = {"of": "max_rows", "stages": {0: 2, 1: 5, 2: 3}}
        job["sources"] = {name: self.source() for name in "abc"[: pick([1, 2, 2, 3])]}
        if maybe(0.2):
            job["sources"]["a"]["holdout"] = {"valid": HELD_OUT}
        self.removed = defaultdict(list)  # paths, by source

    @property
    def has_epochs(self):
        return self.mode != "weighted"

    def maybe(self, chance):
        return self.random.random() < chance

    def file(self):
        lengths = [self.random.randint(2, LONGEST) for _ in range(self.random.choice([20, 30, 45]))]
        name = f"{len(self.files.rows):02}{self.ending}"
        return self.files.write(name, lengths, self.labels)

    def batch(self):
        tokens = {"max_tokens": self.random.choice([24, 32, 64]), "max_rows": None, "shapes": None, "layout": "padded"}
        packed = [{"layout": "packed"}] * (self.job["loss"] == "causal")
        keys = tokens | self.random.choice([{}, {"pad_multiple": 4}, {"max_rows": 2}, {"shapes": 3}, *packed])
        keys = keys if "batch" in self.job else {key: own for key, own in keys.items() if own}
        return {"buckets": BUCKETS} if self.maybe(0.2) else keys

    def source(self):
        pick, source = self.random.choice, {"path": [self.file(), self.file()]}
        source |= {"flat": {"eos": END}} if self.ending == ".npy" else {}
        limited = [{"max_length": pick([7, 12]), "too_long": own} for own in ("skip", "split", "truncate")]
        source |= pick([{}, {}, {"chunk": pick([6, 16])}, {"chunk": 9, "boundaries": "documents"}, *limited])
        if not self.has_epochs:
            return source | {"weight": pick([1, 2, {0: 1, 20: 3}])}
        is_cut_short = self.mode != "together" and self.maybe(0.2)
        return source | ({"rounds": 5} if is_cut_short else {}) | ({"rotate": True} if self.maybe(0.2) else {})

    def source_change(self, name, source, ids):
        pick = self.random.choice
        if (gone := [own for own in self.removed[name] if own not in source.path]) and self.maybe(0.5):
            return self.source_change(name, source, ids) | {"path": [*source.path, gone[0]]}
        kind = pick(["exclude", "exclude", "add", "remove", "length", "length", "batch", "weight"])
        if kind == "add":
            return {"path": [*source.path, self.file()]}
        if kind == "remove" and len(source.path) > 1:
            self.removed[name].append(source.path[0])
            return {"path": source.path[1:] + [self.file() for _ in range(pick([0, 1]))]}
        if kind == "length" and (source.chunk or self.maybe(0.25)):
            return {"chunk": pick([5, 11, 24]), "exclude": ids[: pick([0, 2])]}
        if kind == "length":
            return {"max_length": pick([SHORTEST_LIMIT, 9, LONGEST]), "too_long": pick(["skip", "split", "truncate"])}
        if kind == "batch":
            return {"batch": {"max_tokens": pick([28, 48])}}
        if kind == "weight" and not self.has_epochs:
            return {"weight": pick([0, 0.5, 4])}
        return {"exclude": ids}

    def change(self, job, step, coming):
        """`coming` are servings from this step on."""
        pick, now, change = self.random.choice, job.at(), {"step": step}
        for kind in self.random.sample(
            ["batch", "accumulate", "ranks", "skip", "new", *["source"] * 5], pick([1, 1, 2])
        ):
            if kind == "source":
                name = pick(list(now.sources))
                ids = [own.id for own in coming if own.source == name]
                ids = self.random.sample(ids, len(ids[:5]))
                change["sources"] = {name: self.source_change(name, now.sources[name], ids)}
            elif kind == "new":
                change["sources"] = {f"new{len(now.sources)}": self.source()}
            else:
                change[kind] = self.batch() if kind == "batch" else pick([1, 2, 3, 11] if kind == "skip" else [1, 2, 3])
        return change


def length_of(run):
    return run.train.schedule.length or ENDLESS_STEPS


def sent(run, rank_spec, stop):
    """Every byte that a rank is sent of the steps before `stop`, with the layouts that it pads them by."""
    layouts, found = [own for split in run.train.by_layout() for own in describe_split(split).sources], []
    for own in layouts:
        own.ClearField("skipped")
    for _, start, end in run.train.schedule.in_phases(0, stop) if stop else ():
        wire = build_frame(run.train, start, end, rank_spec)
        found.append((wire.frame, wire.rows, [layouts[own] for own in set(wire.frame.batches.sources)]))
    return found


def check_loader(drawn, job, rank_spec, length, earlier_states):
    """`earlier_states` were saved before the job had its later changes."""
    job, is_endless = job.model_copy(update={"ranks": drawn.ranks}), job.epochs == "endless"

    def loader_of(state=None):
        return headrace.Loader(job, rank=rank_spec.rank, world_size=rank_spec.world_size, state=state)

    def coming(loader):  # a loop over an endless run would read thousands of such small steps ahead
        return [loader.step(loader.position)] if is_endless else list(loader)

    with loader_of() as loader:
        states = [loader.state_dict(drawn.random.randrange(length)), *earlier_states]
        steps = {own["step"]: loader.step(own["step"]) for own in states} if is_endless else dict(enumerate(loader))
        assert is_endless or len(loader) == len(steps) == length
    for batch in (batch for step in steps.values() for batch in step if "labels" in batch and not batch.is_dummy):
        assert batch.targets == int((batch["labels"][:, 1:] != -100).sum())
    unbroken = {index: bytes_of(step) for index, step in steps.items()}
    for state in states:
        with loader_of(state) as loader:
            stop = state["step"] + 1 if is_endless else length
            assert list(map(bytes_of, coming(loader))) == [unbroken[index] for index in range(state["step"], stop)]


def held_out_tokens(drawn):
    """Those that the share would take of any of the files."""
    source = {key: own for key, own in drawn.job["sources"]["a"].items() if key in ("flat", "holdout")}
    if "holdout" not in source:
        return set()
    run = opened(
        {"sources": {"all": source | {"path": list(drawn.files.rows)}}, "batch": {"max_rows": 999}, "loss": "rows"}
    )
    return {t for own in servings(run, 0, run.eval["valid"].schedule.length, eval_name="valid") for t in own.tokens}


def check_passes(drawn, job, served, excluded):
    """`served` has the number of the phase in which each was served or skipped, and `excluded` each phase's tokens."""
    phases, file_of = job.phases(), {t: path for path, rows in drawn.files.rows.items() for row in rows for t in row}
    held_out = held_out_tokens(drawn)

    @functools.cache
    def servable(phase, name, most=LONGEST):
        """Of the first `most` tokens of each row."""
        source = phases[phase].sources[name]
        limit = source.max_length if source.too_long == "skip" else LONGEST
        rows = [row[:most] for path in source.path for row in drawn.files.rows[path] if len(row) <= limit]
        return set(itertools.chain(*rows)) - excluded[phase] - (held_out if source.holdout else set()) - {END}

    passes = defaultdict(list)
    for phase, own in served:
        source = phases[phase].sources[own.source]
        assert len(own.tokens) <= (source.chunk or source.max_length or LONGEST)
        if own.tokens:
            passes[own.source, source.rotate and file_of[own.tokens[0]], own.earlier_passes].append((phase, own))
        # The pieces of a row that was begun are served whatever its length.
        assert set(own.tokens) <= servable(phase, own.source) or (
            source.too_long == "skip"
            and excluded[phase].isdisjoint(own.tokens)
            and file_of[own.tokens[0]] in source.path
            and any(each.sources.get(own.source, source).too_long == "split" for each in phases[:phase])
        )
    for (name, shard, number), found in passes.items():
        counts = Counter(token for _, own in found for token in own.tokens)
        assert max(counts.values()) == 1, (name, number)
        before, after = passes.get((name, shard, number - 1)), passes.get((name, shard, number + 1))
        history = {phase: own.sources[name] for phase, own in enumerate(phases) if name in own.sources}
        source = phases[-1].sources[name]
        # A source that has filled an epoch up with a part of a pass begins the next epoch anew.
        is_filler = (job.mix.fillup or source.rounds) and before and before[-1][1].epoch == found[-1][1].epoch
        is_cut_short = source.rounds or shard or (drawn.mode == "together" and not job.mix.fillup)
        if (is_filler and not (after and after[0][1].epoch == found[-1][1].epoch)) or not (
            after or (job.epochs == 3 and not is_cut_short)
        ):
            continue
        most = SHORTEST_LIMIT if any(own.too_long == "truncate" for own in history.values()) else LONGEST
        ended_in = range(found[-1][0], after[0][0] + 1 if after else len(phases))
        missing = set.intersection(*(servable(phase, name, most) for phase in ended_in)) - counts.keys()
        # A file that returns waits for the next pass.
        absent = (
            set(drawn.removed[name]) - set(own.path) for at, own in history.items() if not before or at >= before[-1][0]
        )
        waiting = set().union(*absent)
        missing = {token for token in missing if shard in (False, file_of[token]) and file_of[token] not in waiting}
        # A chunk or a piece of one token has no target, and is skipped as in any run.
        if job.loss == "causal" and any(own.chunk or own.too_long == "split" for own in history.values()):
            missing = {token for token in missing if {token + 1, token + 2} <= missing}
        assert not missing, (name, number)


@pytest.mark.parametrize("seed", range(12))
def test_a_changed_run_keeps_its_past_and_serves_each_token_once_in_a_pass(seed, tmp_path):
    drawn = Drawn(seed, tmp_path)
    job, step, served, excluded, states = Job.load(drawn.job), 0, [], [set()], []
    world_size = drawn.random.choice([drawn.ranks, 1, 2, 4])
    rank_spec = RankSpec(drawn.random.randrange(world_size), world_size)
    run = opened(job, drawn.ranks)
    for _ in range(6):
        if step >= length_of(run):
            break
        at = drawn.random.choice([step, *[drawn.random.randint(step, (step + length_of(run)) // 2)] * 5])
        at = min(at, length_of(run) - 1)
        coming = servings(run, at, min(at + 3, length_of(run)))
        change = drawn.change(job, at, coming)
        try:
            changed = job.with_changes([change])
            changed_run = opened(changed, drawn.ranks)
        except (JobError, DataError) as error:  # a combination with no meaning, or a file that has no short row
            assert isinstance(error, JobError) or "is empty once rows are skipped" in str(error)
            continue
        assert sent(changed_run, rank_spec, at) == sent(run, rank_spec, at)
        factors = [own.train.schedule.lr_factors(at, at + 1)[0] for own in (run, changed_run)]
        assert factors[0] == pytest.approx(factors[1])
        saved, now = identity_of(run), identity_of(changed_run)
        assert not any(check_resume(changed_run, now, saved, own) for own in range(step, at + 1))
        states.append(state_dict(state_of(saved), at, ()))

        longer = run
        if change.get("skip") and (job.steps or job.tokens):  # its steps may lie past the end
            longer = opened(job.model_copy(update={"steps": 99} if job.steps else {"tokens": 20_000}), drawn.ranks)
        served += [(len(job.changes), own) for own in servings(longer, step, at + change.get("skip", 0), world_size)]
        ids = {(name, row) for name, own in change.get("sources", {}).items() for row in own.get("exclude", ())}
        gone = {token for own in coming if (own.source, own.id) in ids for token in own.tokens}
        if any(not job.at().sources[name].chunk for name, _ in ids):  # with all of a split row's pieces
            rows = itertools.chain(*drawn.files.rows.values())
            gone |= {token for row in rows if not gone.isdisjoint(row) for token in row} - {END}
        excluded.append(excluded[-1] | gone)
        job, run, step = changed, changed_run, at

    length = length_of(run)
    assert len(job.changes) > 1
    served += [(len(job.changes), own) for own in servings(run, step, length, world_size)]
    check_passes(drawn, job, served, excluded)
    if job.epochs != "endless" and length > step:
        assert run.train.schedule.lr_factors(length, length + 1)[0] == pytest.approx(0)
    check_loader(drawn, job, rank_spec, length, [drawn.random.choice(states)])
