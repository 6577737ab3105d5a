"""What preparing some rows showed, mostly for the warnings that a user gets before step 0."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The stored records of pieces and contents inherit these fields, so their names are a stored format."""

    left_out: list[str] = field(default_factory=list)  # fields that nobody asked for, and that cannot be served
    filled: list[str] = field(default_factory=list)  # the optional fields in which some row has a value
    remarks: dict[str, int] = field(default_factory=dict)  # warnings, each with the number of rows that it is about
    truncated: int = 0  # rows that the tokenizer cut
    truncated_tokens: int = 0  # what it cut from them
    first_fault: str = ""  # why the first broken row was skipped
    repeated_headers: int = 0  # lines of tables that were passed over as they equal their header
    first_repeat: str = ""  # where, and the remedy
    is_corrected: bool = False  # the first release may have tokenized or masked these rows otherwise


def merge(parts: Sequence[Findings]) -> Findings:
    """The parts come in the order of their rows."""
    return Findings(
        left_out=sorted({name for part in parts for name in part.left_out}),
        filled=sorted({name for part in parts for name in part.filled}),
        remarks=dict(sum((Counter(part.remarks) for part in parts), Counter())),
        truncated=sum(part.truncated for part in parts),
        truncated_tokens=sum(part.truncated_tokens for part in parts),
        first_fault=next((part.first_fault for part in parts if part.first_fault), ""),
        repeated_headers=sum(part.repeated_headers for part in parts),
        first_repeat=next((part.first_repeat for part in parts if part.first_repeat), ""),
        is_corrected=any(part.is_corrected for part in parts),
    )
