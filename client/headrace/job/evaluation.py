"""Evaluation sets that take their settings from a source, through `like` or through its `holdout`."""

from collections.abc import Mapping
from typing import Any

from headrace.job.sources import FILE_KEYS, Source

# These have no meaning for a set that is served once, whole and alone.
TRAINING_KEYS = {"weight", "rounds", "rotate", "loss_weight"}


def with_inherited(sets: Mapping[str, Any], sources: Mapping[str, Source]) -> dict[str, Any]:
    """The keys of each set. One that is held out has its source's files and `holdout`, and so says which rows it is."""
    made = {name: _like(name, own, sources) for name, own in sets.items()}
    for name, source in sources.items():
        for held_out in source.holdout or ():
            keys = _keys_of(source, leaving=TRAINING_KEYS)
            earlier = made.get(held_out)  # the sets of a job that was made before may be passed to another
            if earlier is not None and not (isinstance(earlier, Source) and earlier == Source(**keys)):
                raise ValueError(f"`holdout` of source {name!r} makes the set {held_out!r}, which exists; rename one")
            made[held_out] = keys
    for name, own in sets.items():
        has_holdout = own.holdout if isinstance(own, Source) else isinstance(own, Mapping) and own.get("holdout")
        if has_holdout and not any(name in (source.holdout or ()) for source in sources.values()):
            raise ValueError(f"the set {name!r} is evaluated whole, so `holdout` belongs to a source; move it")
    return made


def _like(name: str, given: Any, sources: Mapping[str, Source]) -> Any:
    keys = _keys_of(given, leaving=set()) if isinstance(given, Source) else given
    if not isinstance(keys, dict) or not isinstance(like := keys.get("like"), str):
        return given
    if like not in sources:
        raise ValueError(f"the set {name!r} is `like: {like[:200]}`, and the sources are {list(sources)}; name one")
    leaving = TRAINING_KEYS | {"path", "data", "holdout"} | set(FILE_KEYS if keys.get("data") is not None else ())
    return _keys_of(sources[like], leaving) | {key: value for key, value in keys.items() if key != "like"}


def _keys_of(source: Source, leaving: set[str]) -> dict[str, Any]:
    keys = {key: value for key, value in source if key in source.model_fields_set - leaving}
    if leaving and source.batch and source.batch.drop_remainder:
        keys["batch"] = source.batch.model_copy(update={"drop_remainder": False})
    return keys
