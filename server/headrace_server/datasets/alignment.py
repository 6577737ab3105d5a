"""Decides which list columns line up: they have equal lengths in every row, and are cut and padded together.

The job decides. Where it is silent the lengths decide, and the user is told if that changes what is served.
So one more row never changes the others in silence.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DataError, JobError
from headrace.job import Source
from headrace.job.roles import IDS, LABELS, beside, is_ids
from headrace_server.core.digests import Digest
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.comparison import Comparison, Difference, Pair, compare_lengths
from headrace_server.datasets.rules import RowRules, SourceUsage, pads_left, role_of, row_rules
from headrace_server.ingest.recipe import ColumnRecipe
from headrace_server.ingest.records import Contents, Listing, place_of
from headrace_server.storage.cache import Cache

# Columns with one of these endings have a value for each token of the `input_ids` with the same beginning.
PER_TOKEN = "token_type_ids", "position_ids", "completion_mask", "assistant_masks", "loss_mask", "special_tokens_mask"
ANY_LENGTH = 2**40

Groups = dict[str, int]  # from each list column to the position of the first one that it lines up with


class Link(NamedTuple):
    """Two columns that the job lines up."""

    column: str
    leader: str
    reason: str
    remedy: str  # besides repairing the row
    is_forced: bool = False  # `aligned_with: false` contradicts it

    @property
    def pair(self) -> Pair:
        return self.column, self.leader


class Alignment(NamedTuple):
    groups: Groups
    contents: Contents  # with `on_error: skip`, rows that contradict the job are broken in these
    notes: list[str]  # for the user


class ColumnAligner:
    def __init__(
        self, cache: Cache, name: str, source: Source, usage: SourceUsage, listing: Listing, runner: TaskRunner
    ) -> None:
        self._cache, self._name, self._runner = cache, name, runner
        self._source, self._usage, self._listing = source, usage, listing
        self._stated = {name: own.aligned_with for name, own in (source.columns or {}).items()}

    def align(self, contents: Contents) -> Alignment:
        lists = [name for name, own in contents.types.items() if own.kind == "list"]
        groups, links = {name: number for number, name in enumerate(lists)}, []
        for link in self._links(lists):
            if self._stated.get(link.column) is False:
                if link.is_forced:
                    raise JobError(f"column {link.column!r} has `aligned_with: false`, but {link.reason}; remove it")
            elif self._stated.get(link.column) == link.leader or not self._tokenized_apart(groups, link.pair):
                groups = _joined(groups, link.pair)
                links.append(link)
        return self._guess(self._enforce(contents, links), groups)

    def _links(self, lists: list[str]) -> Iterator[Link]:
        """What the job states comes first, as it may join columns that are tokenized apart."""
        for name, leader in self._stated.items():
            if leader is not None and (name not in lists or leader not in (False, *lists) or leader == name):
                raise JobError(
                    f"`aligned_with` of column {name!r} needs two list columns, and the lists are {lists}; correct it"
                )
            if leader:
                yield Link(name, leader, f"it has `aligned_with: {leader}`", "set `aligned_with: false`")
        for name, column in (self._source.columns or {}).items():
            if column.per and (words := self._source.words_of(name)):
                yield Link(name, words, "it has `per: word`", "", is_forced=True)
        for one, other in itertools.combinations(_by_rank(lists), 2):
            if (origin := self._origin(one)) and origin == self._origin(other):
                yield Link(other, one, f"it is made as {one!r} is", "", is_forced=True)
        for ids in filter(is_ids, lists):
            if (
                self._usage.loss == "causal"
                and beside(ids, LABELS) in lists
                and not role_of(ids, self._source).is_prompt
            ):
                reason = "`loss: causal` needs a label for each token"
                yield Link(beside(ids, LABELS), ids, reason, "for pairs, use `loss: tokens`", is_forced=True)
            for name in (beside(ids, role) for role in PER_TOKEN if beside(ids, role) in lists):
                reason = "its name says that it has a value for each token"
                yield Link(name, ids, reason, "give it `aligned_with: false`")
        if self._source.chunk or self._usage.batch.layout == "packed":
            reason = f"`{'chunk' if self._source.chunk else 'layout: packed'}` needs list columns of equal length"
            for leader, name in itertools.product(_by_rank(lists)[:1], _by_rank(lists)[1:]):
                yield Link(name, leader, reason, "name only the ones to serve in `columns`", is_forced=True)

    def _origin(self, name: str) -> ColumnRecipe | None:
        """How a column is read or tokenized, without what leaves its lengths alone."""
        recipes = self._listing.recipe.columns or {}
        makers = (name.removesuffix(role) + IDS for role in (LABELS, *PER_TOKEN))
        found = next((recipes[each] for each in (name, *makers) if each in recipes), None)
        return found and replace(found, dtype=None, classes=None)

    def _tokenized_apart(self, groups: Groups, pair: Pair) -> bool:
        tokenized = [(groups[name], own) for name in groups if (own := self._origin(name)) and own.is_tokenized]
        ones, others = ([own for group, own in tokenized if group == groups[name]] for name in pair)
        return bool(ones and others) and not any(own in others for own in ones)

    def _enforce(self, contents: Contents, links: list[Link]) -> Contents:
        if not (links := [link for link in links if not _agree(contents, link.pair)]):
            return contents
        skip = self._source.on_error == "skip"
        found = self._compare(contents, [link.pair for link in links], mark=skip)
        odd = [(link, own) for link, own in zip(links, found.differences) if own]
        link, first = min(odd, key=lambda each: each[1].first_row)
        fault = f"{self._describe(contents, link.pair, first)}, but {link.reason}; repair the row, or {link.remedy}"
        if not skip:
            raise DataError(f"{fault}. `on_error: skip` would skip and count such rows")
        if all(block.broken == block.rows for block in found.blocks):
            raise DataError(f"every row is broken. The first is {fault}")
        return replace(contents, blocks=found.blocks, first_fault=contents.first_fault or fault)

    def _guess(self, contents: Contents, stated: Groups) -> Alignment:
        """Lines up the columns of which the job says nothing, if their lengths agree in every row."""
        apart = {stated[name] for name in stated if self._stated.get(name) is False}
        leaders = {stated[name]: name for name in reversed(_by_rank(list(stated))) if stated[name] not in apart}
        pairs = [(name, leader) for leader, name in itertools.combinations(_by_rank(list(leaders.values())), 2)]
        groups, guesses = stated, []
        rules = row_rules(self._source, self._usage, contents.types, stated)
        for pair in pairs:
            if not self._tokenized_apart(groups, pair):
                groups = _joined(groups, pair) if _agree(contents, pair) else groups
                guesses += [pair] * self._matters(rules, pair, dict.fromkeys(stated, ANY_LENGTH))
        if not guesses:
            return Alignment(groups, contents, [])
        found, notes = self._compare(contents, guesses), dict[str, str]()
        rows = sum(block.rows - block.broken for block in contents.blocks)
        for (name, leader), odd in zip(guesses, found.differences):
            if not self._matters(rules, (name, leader), found.longest):
                continue
            remedy = f"give {name!r} `aligned_with: {leader}` if they belong together, or else `aligned_with: false`"
            if odd is None:
                guess = f"{name!r} is cut and padded with {leader!r} only because their lengths agree in every row"
                notes.setdefault(name, f"{guess}; in `columns`, {remedy}")
            elif 2 * odd.rows <= rows:
                raise DataError(
                    f"{self._describe(contents, (name, leader), odd)}. Their lengths agree in {rows - odd.rows:,} of "
                    f"{rows:,} rows, so it is unclear whether to cut and pad them together; in `columns`, {remedy}"
                )
        return Alignment(groups, contents, list(notes.values()))

    def _matters(self, rules: RowRules, pair: Pair, longest: Mapping[str, int]) -> bool:
        """Whether lining these two up changes how a row of these lengths is served."""
        joined = _joined(rules.groups, pair)
        both = max(longest[name] for name in pair)
        row = {name: np.array([both if joined[name] == joined[pair[0]] else longest.get(name, 1)]) for name in joined}

        def served(own: RowRules) -> list[Any]:
            cuts = [int(taken[0]) for _, taken in own.kept(row, np.zeros(1, np.int64)).values()]
            sides = [pads_left(name, self._source, own.groups) for name in row]
            widths = [(own.limit_of(name), own.lines_up(name)) for name in row if self._usage.batch.has_fixed_shapes]
            return [cuts, sides, widths, own.too_long == "split" and len({own.groups[name] for name in own.measured})]

        return served(rules) != served(replace(rules, groups=joined))

    def _compare(self, contents: Contents, pairs: list[Pair], mark: bool = False) -> Comparison:
        return compare_lengths(self._cache, self._name, contents.blocks, contents.types, pairs, self._runner, mark)

    def _describe(self, contents: Contents, pair: Pair, odd: Difference) -> str:
        file, row = place_of(self._listing, contents, odd.first_row)
        lengths = odd.first_lengths
        return f"{file.name}, row {row}: column {pair[0]!r} has length {lengths[0]} and {pair[1]!r} has {lengths[1]}"


def _by_rank(names: list[str]) -> list[str]:
    """Token ids first, so that messages name them as the column to follow."""
    return sorted(names, key=lambda name: (not is_ids(name), name != IDS, name))


def _joined(groups: Groups, pair: Pair) -> Groups:
    first, second = sorted(groups[name] for name in pair)
    return {name: first if own == second else own for name, own in groups.items()}


def _agree(contents: Contents, pair: Pair) -> bool:
    one, other = (Digest.joined(block.columns[name].lengths_digest for block in contents.blocks) for name in pair)
    return one == other
