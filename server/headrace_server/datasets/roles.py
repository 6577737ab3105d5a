"""What each served column is for, from its name and from what the job says of it."""

from typing import NamedTuple

from headrace.job import Column, Source
from headrace.job.roles import ATTENTION_MASK, IDS, LABELS, beside, is_ids, is_labels


class Role(NamedTuple):
    has_tokens: bool
    is_sequence: bool  # tokens that the model takes as an input
    is_tag: bool  # a class or a task's label, and so no text
    is_label: bool  # padded with the value that a loss ignores
    takes_pad_id: bool
    mask: str  # the name that its attention mask is served under, if it has one


def role_of(name: str, source: Source) -> Role:
    column = (source.columns or {}).get(name) or Column()
    is_tag = name in source.tasks.values() or bool(column.classes)
    is_label = is_labels(name) or name.endswith("label") or is_tag
    return Role(
        has_tokens=is_ids(name) or column.is_tokenized,
        is_sequence=is_ids(name) or (column.is_tokenized and not is_labels(name)),
        is_tag=is_tag,
        is_label=is_label,
        takes_pad_id=is_ids(name) or (column.is_tokenized and not is_label),
        mask=column.mask or (beside(name, ATTENTION_MASK) if is_ids(name) else ""),
    )


def ids_of(labels: str) -> str:
    return labels.removesuffix(LABELS) + IDS
