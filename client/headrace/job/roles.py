"""What a column is for. Its name says so, as in `transformers`: `chosen_labels` belongs to `chosen_input_ids`."""

IDS, LABELS, ATTENTION_MASK = "input_ids", "labels", "attention_mask"


def is_ids(name: str) -> bool:
    return name.endswith(IDS)


def is_labels(name: str) -> bool:
    return name.endswith(LABELS)


def beside(ids: str, role: str) -> str:
    """The name of the column with this role that belongs to a column of ids."""
    return ids.removesuffix(IDS) + role
