"""Notes on held-out rows that would be trained on: splits in one folder, and evaluation files in a source."""

import contextlib
import fnmatch
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from headrace_server.ingest.files import File
from headrace_server.ingest.stores import is_url

MOST_SHOWN = 10

_TRAIN = ("train", "training")
_SPLITS = (*_TRAIN, "validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")
# A whole word, also in `x_train`, `val2017` and `TrainData`.
_SPLIT = re.compile(rf"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))(?i:{'|'.join(_SPLITS)})(?:(?![^\W\d_])|(?=[A-Z][a-z]))")
_ONLY_A_SPLIT = re.compile(rf"(split=)?({'|'.join(_SPLITS)})([-_\d]|of)*(\..*)?", re.IGNORECASE)


def notes_on_splits(matches: Mapping[str, Sequence[str]], training: bool) -> list[str]:
    """Takes the files that each entry of `path` gave. Whoever lists splits in separate entries means them."""
    notes = []
    for path, names in matches.items():
        if len(names) < 2:
            continue
        folder = _common_start(names).rpartition("/")[0] + "/"
        by_split = _by_split([name.removeprefix(folder) for name in names])
        splits = [split for split in _SPLITS if split in by_split]
        held_out = [split for split in splits if split not in _TRAIN]
        # One word alone, as in blood_test.txt among other documents, makes no split.
        is_plain = any(_ONLY_A_SPLIT.fullmatch(part) for own in held_out for part in by_split[own][0].split("/"))
        if not held_out or len(by_split) < 2 or not (len(splits) > 1 or (training and is_plain)):
            continue
        kept = splits[0] if training and splits[0] in _TRAIN else "" if training and "" in by_split else held_out[0]
        found = ", ".join(f"{split} ({by_split[split][0]})" for split in splits)
        notes.append(
            f"{path} holds the split{'s' * (len(splits) > 1)} {found}{' and other files' * ('' in by_split)}, and all "
            f"are {'trained on' if training else 'evaluated together'}; for {kept or 'the other files'} alone, write "
            f"{_path_for([folder + name for name in by_split[kept]], names, kept)}. To keep all, list each in `path`"
        )
    return notes


def notes_on_overlap(files: Sequence[File], evaluation: Mapping[str, Sequence[File]]) -> Iterator[str]:
    """About a training source's files that are also in an evaluation set, under any name."""
    for name, held_out in evaluation.items():
        alike = defaultdict(list)
        for file in held_out:
            alike[file.size, file.version].append(file)
        shared = {file.name for file in files if file.size and _is_among(file, alike[file.size, file.version])}
        if not shared:
            continue
        names = [file.name for file in files]
        rest = [each for each in names if each not in shared]
        remedy = f"write {_path_for(rest, names, 'train')}" if rest else "give one of the two another `path`"
        more = f" (as are {len(shared) - 1:,} more files)" if len(shared) > 1 else ""
        yield f"{min(shared)} is trained on, and is also in the evaluation set {name!r}{more}; to hold it out, {remedy}"


def _is_among(file: File, others: Sequence[File]) -> bool:
    """Locations have symbolic links resolved, but not hard ones."""
    if any(file.location == other.location for other in others):
        return True
    with contextlib.suppress(OSError):
        return not is_url(file.location) and any(os.path.samefile(file.location, each.location) for each in others)  # noqa: PTH121
    return False


def _by_split(names: list[str]) -> dict[str, list[str]]:
    """A word that every name has tells nothing, as `dev` in dev-chat-train.csv and dev-chat-test.csv."""
    words = {name: [word.lower() for word in _SPLIT.findall(name)] for name in sorted(names)}
    common = Counter(words[names[0]])
    for each in set(map(tuple, words.values())):
        common &= Counter(each)
    by_split = defaultdict(list)
    for name, own in words.items():
        by_split[next(iter(Counter(own) - common), own[-1] if own else "")].append(name)
    return dict(by_split)


def _path_for(wanted: list[str], names: Sequence[str], split: str) -> str:
    """A `path` that gives just the wanted ones among these files: one glob if that is possible."""
    others = [name.split("/") for name in set(names) - set(wanted)]
    paths = [name.split("/") for name in wanted]
    pattern = [_pattern_for(parts, split) for parts in zip(*paths)]
    # The shortest that is exact, as a folder stands for all that is below it.
    for length in range(1, len(pattern) + 1):
        if not any(all(map(fnmatch.fnmatchcase, other, pattern[:length])) for other in others):
            return f"`path: {'/'.join(pattern[:length])}`"
    more = f" and the {len(wanted) - MOST_SHOWN:,} others" if len(wanted) > MOST_SHOWN else ""
    return f"`path: [{', '.join(wanted[:MOST_SHOWN])}]`{more}"


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071


def _pattern_for(names: Sequence[str], split: str) -> str:
    """For one level of the paths."""
    if len(set(names)) == 1 and not re.search(r"\d-of-\d", names[0]):
        return names[0]
    start = _common_start(names)
    start = re.sub(r"\d+(-of-\d.*)?$", "", start)
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    ending = end[end.index(".") :] if "." in end else ""
    word = re.search(split, names[0][len(start) :], re.IGNORECASE) if split else None
    middle = f"{word[0]}*" if word and all(word[0] in name[len(start) :] for name in names) else ""
    return f"{start}*{middle}{ending}"
