"""Groups files whose lines are aligned, such as train.de and train.en."""

import re
from collections.abc import Sequence
from dataclasses import replace

from headrace.errors import DataError
from headrace_server.ingest.files import File, Roots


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
