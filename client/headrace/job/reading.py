"""Reads job files, and words the schema's refusals."""

import difflib
import os
import re
import reprlib
import typing
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from headrace.errors import JobError

MAX_JOB_BYTES = 4 * 2**20
# What other frameworks call a key.
OTHER_NAMES = {
    "batch_size": "max_rows",
    "max_sentences": "max_rows",
    "drop_last": "drop_remainder",
    "update_freq": "accumulate",
    "gradient_accumulation_steps": "accumulate",
    "world_size": "ranks",
    "n_batches": "rounds",
}


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as typed, for the schema: YAML would make `no` false, `010` eight and `2024-05-01` a date."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: dict[Any, yaml.Node]) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise JobError(f"line {key.start_mark.line + 1} repeats the key `{key.value}`; keep one of them")
                seen.add(key.value)
        return node


def read_yaml(path: str | os.PathLike[str]) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read the job file ({getattr(error, 'strerror', error)}); check its path") from None
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"a job file holds at most {MAX_JOB_BYTES // 2**20} MiB; is this the data instead of the job?")
    try:
        job = yaml.load(content, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise JobError(f"byte {error.position} is not text ({error.reason}); save the job file as UTF-8") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").replace("^", "").split())
        raise JobError(f"this is not valid YAML: {reason}{_unseen_cause(content)}") from None
    if not isinstance(job, dict):
        raise JobError(f"expected keys such as `sources` and `batch`, found {reprlib.repr(job)}")
    return job


def _unseen_cause(content: bytes) -> str:
    if not (found := re.search(rb"(?m)^ *\t|\xc2\xa0", content)):
        return ""
    line, what = content.count(b"\n", 0, found.start()) + 1, "tab" if b"\t" in found[0] else "no-break space"
    return f". Line {line} has a {what}; write plain spaces"


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    """One line for each mistake. Of a union's complaints about one value, the first is kept."""
    lines: dict[str, str] = {}
    for detail in error.errors():
        where = ".".join(str(part) for part in detail["loc"] if not _is_union_member(part))
        lines.setdefault(where, f"{where or 'the job'}: {_reason(detail, schema)}")
    return "\n".join(list(lines.values())[:10])


def _is_union_member(part: int | str) -> bool:
    return bool(re.fullmatch(r"int|float|LengthSum|\[key\]|constrained-\w+|[\w-]+\[.*\]", str(part)))


def _reason(detail: ErrorDetails, schema: type[BaseModel]) -> str:
    if detail["type"] == "extra_forbidden":
        return f"unknown key; {_suggest(str(detail['loc'][-1]), _keys_beside(detail['loc'], schema), schema)}"
    if detail["type"] == "missing":
        return "this key is required; add it"
    if detail["type"] == "value_error":
        return detail["msg"].removeprefix("Value error, ")
    expected = "Input should be a mapping of keys" if detail["type"] == "model_type" else detail["msg"]
    return f"{expected.replace('Input should be', 'expected')}, found {reprlib.repr(detail['input'])}"


def _suggest(key: str, known: list[str], schema: type[BaseModel]) -> str:
    if key.isdigit():
        return "a comma inside braces starts a new key, so write numbers as 0.03 and 16384"
    meant = OTHER_NAMES.get(key, key.lower())
    if "skip" in known and meant not in known and meant in _keys(schema):
        return f"`{meant}` cannot change during a run; a change may set {', '.join(known[1:])}"
    if meant == "exclude" and meant not in known:
        return "it belongs in `changes`, as in `changes: [{step: 0, sources: {train: {exclude: [17]}}}]`"
    if meant not in known:
        subject = "it" if meant == key else f"`{meant}`"
        if meant in _keys(schema):
            return f"{subject} belongs at the top of the job"
        for name, field in schema.model_fields.items():
            if name != "changes" and meant in _keys(_section_in(field.annotation)):
                return f"{subject} belongs under `{name}`"
    close = difflib.get_close_matches(meant, known, n=1)
    return f"did you mean `{close[0]}`?" if close else f"the keys here are {', '.join(known)}"


def _keys_beside(location: tuple[int | str, ...], schema: type[BaseModel]) -> list[str]:
    section: type[BaseModel] | None = schema
    parts = iter(location[:-1])
    for part in parts:
        if section and (field := section.model_fields.get(str(part))):
            section = _section_in(field.annotation)
            if "dict[" in str(field.annotation):
                next(parts, None)  # a name chosen by the user
    return _keys(section)


def _keys(section: type[BaseModel] | None) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()] if section else []


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if arguments := typing.get_args(annotation):
        return next(filter(None, map(_section_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
