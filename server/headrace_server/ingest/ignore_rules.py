"""What a folder or a glob passes over, and the notes that keep a surprising list of files from going unseen."""

import re
from collections.abc import Collection, Iterable

_FLAGS = re.IGNORECASE | re.DOTALL
_NEVER_DATA = re.compile(r"(\._|~\$).*|.*_\$folder\$|thumbs\.db|desktop\.ini|dataset_infos?\.json", _FLAGS)
_README = re.compile(r"readme(\.(txt|rst|html|md))?", _FLAGS)
_SELDOM_DATA = re.compile(r".*(~|\.crc|\.md|\.lock)|(licen[sc]e|notice|changelog)(\.(txt|rst|html))?", _FLAGS)
_PROJECT_DOCS = re.compile(r"(readme|licen[sc]e|notice|changelog)\.md", _FLAGS)
_NAMED_ENDING = re.compile(r".*\.\w+", _FLAGS)
# Megatron keeps the order of its samples beside a pair, or in a folder that is named like the pair.
_MEGATRON_CACHE = re.compile(r"/(\w*Dataset_indices|index-cache)/[^/]+\.(npy|txt|dsc)$|_indexmap_[^/]*\.npy$")


def is_megatron_cache(path: str) -> bool:
    return bool(_MEGATRON_CACHE.search(path))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def is_ignored(name: str, is_folder: bool, pattern: str) -> bool:
    """For a name that fits the pattern. Whoever writes `*.md` or `_*` means such files."""
    if is_hidden(name):
        return not is_hidden(pattern)
    if is_folder:
        return False
    if _NEVER_DATA.fullmatch(name) or _README.fullmatch(name):
        return True
    return bool(_SELDOM_DATA.fullmatch(name)) and not _NAMED_ENDING.fullmatch(pattern)


def notes_on_ignored(paths: Iterable[str], endings: Collection[str], compressed: Collection[str]) -> list[str]:
    """About files that were passed over although they end as data does."""
    data_like = []
    for path in sorted(paths):
        name = path.rpartition("/")[2]
        ending = next((part for part in reversed(name.lower().split(".")[1:]) if part not in compressed), "")
        if (ending in endings or ending == "md") and not (_NEVER_DATA.fullmatch(name) or _PROJECT_DOCS.fullmatch(name)):
            data_like.append(path)
    if not data_like:
        return []
    shown = ", ".join(data_like[:5]) + (f" and {len(data_like) - 5:,} more" if len(data_like) > 5 else "")
    return [f"files were passed over for their names: {shown}; to read one, name it in `path`"]


def notes_on_duplicates(locations: Iterable[tuple[str, str]], compressed: Collection[str]) -> list[str]:
    """About one file under two names, or beside its compressed copy. Takes each file's name and location."""
    first: dict[str, str] = {}
    duplicates = []
    for name, location in locations:
        stem, _, ending = location.rpartition(".")
        if (other := first.setdefault(stem if ending.lower() in compressed else location, name)) != name:
            duplicates.append(f"{other} and {name}")
    if not duplicates:
        return []
    more = f" (as do {len(duplicates) - 1:,} more pairs)" if len(duplicates) > 1 else ""
    return [f"{duplicates[0]} seem to hold the same rows{more}, and both are served; leave one out with a glob"]
