"""Expands paths, folders and globs to files.

A folder is checked against the data roots before it is listed, so an answer never tells what exists outside them.
"""

import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from headrace.errors import DataError, LimitError
from headrace_server.ingest.files import SIZES, File, Roots, describe_file, explained
from headrace_server.ingest.ignore_rules import is_hidden, is_ignored, is_megatron_cache
from headrace_server.ingest.stores import DirEntry, is_url, store_of

MAX_STATE_BYTES = 64 * 2**20
PARALLEL_REQUESTS = 32
_NUMBERS = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def find_files(
    roots: Roots, paths: Sequence[str], ignored: set[str] | None = None, matches: dict[str, list[str]] | None = None
) -> list[File]:
    """The files that these paths name, each once, in sorted order.

    Those passed over are added to `ignored`, and the names that each path gave to `matches`.
    """
    ignored = set() if ignored is None else ignored
    found: dict[str, str] = {}
    for path in paths:
        absolute, files = roots.absolute(path), []
        for name, location in _matches_or_numbered(roots, absolute, ignored):
            files.append(name if is_url(name) else os.path.normpath(name))
            found[files[-1]] = location
            if len(found) > (most := SIZES.max_files):
                raise LimitError(f"{path} names more than the limit of {most:,} files; join the small ones")
        if not files:
            is_relative = not (is_url(path) or path.startswith(("/", "~")))
            start = f", which is relative and so starts at {roots.base}" * is_relative
            server = " on the server" if start and roots.is_restricted else ""
            raise DataError(f"no data file was found at {absolute}; check the path{start}{server}")
        if matches is not None:
            matches[path] = files
    names = sorted(found)
    if not any(map(is_url, names)):
        return [describe_file(name, found[name]) for name in names]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(describe_file, names, map(found.__getitem__, names)))


def _matches_or_numbered(roots: Roots, path: str, ignored: set[str]) -> Iterator[tuple[str, str]]:
    """WebDataset names its shards as in `train-{000..127}.tar`. Each of them must exist."""
    is_found = False
    for match in _matches_or_pairs(roots, path, ignored):
        is_found = True
        yield match
    if is_found or not (found := _NUMBERS.search(path)):
        return
    width = len(found[1]) if found[1].startswith("0") else 0
    for number in range(int(found[1]), int(found[2]) + 1):
        own = f"{path[: found.start()]}{number:0{width}}{path[found.end() :]}"
        if not (matches := list(_matches_or_numbered(roots, own, ignored))):
            raise DataError(f"no data file was found at {own}; restore it, or narrow the range {found[0]}")
        yield from matches


def _matches_or_pairs(roots: Roots, path: str, ignored: set[str]) -> Iterator[tuple[str, str]]:
    """Megatron and fairseq name a pair of token files by their prefix."""
    is_prefix = functools.cache(lambda: not glob.has_magic(path) and roots.has(f"{path}.idx"))
    for ending in "", ".idx", ".bin":
        is_found = False
        for name, location in _matches(roots, path + ending, ignored):
            if name != path and is_megatron_cache(name):
                continue
            if name.startswith(f"{path}/") and name.endswith((".bin", ".idx", ".npy")) and is_prefix():
                raise DataError(f"{path} is a folder of token files and the prefix of a pair; add .bin, or /*")
            is_found = True
            yield name, location
        if is_found or (not ending and not glob.has_magic(path) and roots.has(path) and not is_prefix()):
            return


def _matches(roots: Roots, path: str, ignored: set[str]) -> Iterator[tuple[str, str]]:
    """The name and the location of each file that an absolute path names."""
    parts = path.split("/")
    # The folder that paths are relative to is no pattern, whatever its name holds.
    fixed = len(roots.base.parts) if path.startswith(f"{roots.base}/") else 0
    plain = next((at for at in range(fixed, len(parts)) if glob.has_magic(parts[at])), len(parts))
    name, parts = "/".join(parts[:plain]) or "/", parts[plain:]
    pattern = [part for at, part in enumerate(parts) if not (at and part == parts[at - 1] == "**")]
    entry = roots.entry(name)
    waiting: list[tuple[str, DirEntry, list[str], tuple[str, ...]]] = [(name, entry, pattern, ())] if entry else []
    # Several `**` reach one folder in very many ways.
    walked: set[tuple[str, int]] = set()
    while waiting:
        name, entry, pattern, above = waiting.pop()
        roots.admit(name, entry.location)
        if not entry.is_folder:
            if not pattern:
                yield name, entry.location
        elif entry.location not in above and (name, len(pattern)) not in walked:  # above: a link that leads back
            walked.add((name, len(pattern)))
            name, above = name.rstrip("/"), (*above, entry.location)
            children = _children(roots, name, entry.location, pattern, ignored)
            waiting += ((f"{name}/{child}", found, rest, above) for child, found, rest in children)


def _children(
    roots: Roots, name: str, folder: str, pattern: list[str], ignored: set[str]
) -> Iterator[tuple[str, DirEntry, list[str]]]:
    """What matches in one folder, each with the rest of the pattern."""
    part, *rest = pattern or ["*"]
    if not glob.has_magic(part):
        if entry := roots.entry(f"{name}/{part}", f"{folder}/{part}"):
            yield part, entry, rest
        return
    with explained(name):
        entries = roots.screened(folder, store_of(folder).entries(folder))
    if part in entries:  # a name may itself hold brackets
        yield part, entries[part], rest
    elif part == "**":
        yield from _children(roots, name, folder, rest, ignored)
        below = [child for child, entry in entries.items() if entry.is_folder and not is_hidden(child)]
        yield from ((child, entries[child], pattern) for child in below if rest)
    else:
        for child in entries if is_hidden(part) else _data_in(roots, name, entries, takes_all=not pattern):
            if not _fits(child, part):
                continue
            if not is_ignored(child, entries[child].is_folder, part):
                yield child, entries[child], rest
            elif not rest and not entries[child].is_folder:
                ignored.add(f"{name}/{child}")


def _data_in(roots: Roots, name: str, entries: dict[str, DirEntry], takes_all: bool) -> list[str]:
    if "_delta_log" in entries and takes_all:
        raise DataError(f"{name} is a Delta table, whose folder also holds old versions of rows; list its files")
    if "dataset_dict.json" in entries:
        splits = sorted(child for child, entry in entries.items() if entry.is_folder and not is_hidden(child))
        if takes_all and len(splits) > 1:
            raise DataError(f"{name} holds the splits {', '.join(splits)}; name one, as in {name}/{splits[-1]}")
        return splits
    if "dataset_info.json" in entries and "state.json" in entries:
        # From `datasets.save_to_disk`. Its `map` leaves other Arrow files beside those of the data set.
        return _saved_files(roots, name, entries)
    return list(entries)


def _saved_files(roots: Roots, name: str, entries: dict[str, DirEntry]) -> list[str]:
    roots.admit(state := f"{name}/state.json", location := entries["state.json"].location)
    try:
        listed = json.loads(describe_file(state, location).read(MAX_STATE_BYTES))["_data_files"]
        saved = [str(each["filename"]) for each in listed]
    except (ValueError, LookupError, TypeError):
        raise DataError(f"{state} does not list the data set's files; save the data set again") from None
    for missing in sorted(set(saved) - entries.keys()):
        raise DataError(f"{state} lists {missing}, which is missing; copy the whole folder")
    return saved


def _fits(name: str, pattern: str) -> bool:
    """Letter case counts, except in the ending: `*.csv` matches A.CSV."""
    stem, dot, ending = name.rpartition(".")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(stem + dot + ending.lower(), pattern)


def grouped(files: Sequence[File], tags: Sequence[str], roots: Roots) -> list[File]:
    """The first tag's files, each with the others beside it. Any one file of a group names all of it."""
    any_tag = "|".join(map(re.escape, sorted(tags, key=len, reverse=True)))
    # The last tag that stands alone in the file's own name: train.de-en.de.gz is the `de` side.
    tagged = re.compile(rf"(.*[/._-])(?:{any_tag})((?:[._-][^/]*)?)", re.DOTALL)
    known, groups = {file.name: file for file in files}, {}
    for file in files:
        if not (found := tagged.fullmatch(file.name)):
            raise DataError(f"{file.name} has none of {', '.join(tags)} in its name; leave it out with a glob")
        groups[found.groups()] = file
    joined = []
    for (head, tail), file in groups.items():
        group = []
        for name in (head + tag + tail for tag in tags):
            if not (member := known.get(name) or roots.look_up(name)):
                raise DataError(f"{file.name} has no {name} to be aligned with; add it, or change `aligned`")
            group.append(member)
        joined.append(replace(group[0], beside=tuple(group[1:])))
    return sorted(joined, key=lambda file: file.name)
