"""What a column is for. Its name says so, as in `transformers`: `chosen_labels` belongs to `chosen_input_ids`."""

IDS, LABELS, ATTENTION_MASK, TOKEN_TYPES = "input_ids", "labels", "attention_mask", "token_type_ids"


def is_ids(name: str) -> bool:
    return name.endswith(IDS)


def is_labels(name: str) -> bool:
    return name.endswith(LABELS)


def names_a_label(name: str) -> bool:
    """A single `label` too, which no loss over tokens counts."""
    return name.endswith(("label", LABELS))


def beside(ids: str, role: str) -> str:
    """The name of the column with this role that belongs to a column of ids."""
    return ids.removesuffix(IDS) + role


def attention_mask_of(name: str) -> str | None:
    """The name of a model input's mask. Besides ids, those inputs are audio samples and features."""
    role = next(filter(name.endswith, (IDS, "input_values", "input_features")), None)
    return name.removesuffix(role) + ATTENTION_MASK if role else None
