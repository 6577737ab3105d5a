"""Tells whether a source names token files, and which of its settings apply to them."""

import re
from collections.abc import Collection
from dataclasses import replace

from headrace.errors import DataError, JobError
from headrace.job import Source
from headrace.job.roles import IDS, is_labels
from headrace_server.ingest.files import File, Roots
from headrace_server.ingest.formats import COMPRESSED, FORMATS
from headrace_server.ingest.recipe import TokenRecipe
from headrace_server.ingest.tokens.headers import dtype_in_index

ENDINGS = "bin", "idx", "npy"
ARCHIVES = (*COMPRESSED, "npz", "zip", "tar", "pt", "pth", "pkl", "pickle", "safetensors", "h5")
# What `fairseq-preprocess` and nanoGPT leave beside their tokens.
_COMPANIONS = re.compile(r".*/(dict(\.[^/]+)?\.txt|preprocess\.log|meta\.pkl)", re.DOTALL)
_TRANSLATION = re.compile(r"\.(\w+)-(\w+)\.(\1|\2)\.bin$")
READING_KEYS = "where", "transform", "aligned", "encoding", "delimiter", "quotes", "column_names", "header"


def token_recipe(source: Source, files: list[File]) -> TokenRecipe | None:
    """None for a source of other files."""
    if not source.flat and (source.format or not any(_ending(file) in ENDINGS for file in files)):
        return None
    for key in source.stated("format", *READING_KEYS):
        raise JobError(f"token files hold only ids and are read in place, so `{key}` has no meaning; remove it")
    for number, (name, column) in enumerate((source.columns or {}).items()):
        is_plain = (column.from_ or name) == IDS and not (column.is_tokenized or column.classes or is_labels(name))
        if number or not is_plain:
            raise JobError(f"token files have the one column `{IDS}`; remove or correct {name!r} in `columns`")
        if column.dtype and "int" not in column.dtype:
            raise JobError(f"token ids are integers; remove `dtype: {column.dtype}`")
    return TokenRecipe(True, source.flat.dtype, source.flat.eos) if source.flat else TokenRecipe()


def token_files(
    files: list[File], recipe: TokenRecipe, roots: Roots, named: Collection[str]
) -> tuple[list[File], list[str]]:
    """Those with the tokens, each with its index beside it, and notes. `named` are the paths that name one file."""
    known, found, others = {file.name: file for file in files}, dict[str, File](), []
    has_usual = any(_ending(file) in ENDINGS for file in files)
    if not has_usual:
        _check_one_kind([file for file in files if file.name not in named])
    for file in files:
        ending = _ending(file)
        if has_usual and ending not in ENDINGS and file.name not in named:
            if not _COMPANIONS.fullmatch(file.name):
                others.append(file)
        elif ending in (*FORMATS, *ARCHIVES) or not (recipe.is_flat or ending in ENDINGS):
            raise _no_token_file(file, files)
        elif ending == "idx":
            name = _sibling(file, "bin")
            if not (tokens := known.get(name) or roots.look_up(name)):
                raise DataError(f"{file.name} has no {name} beside it; copy both files of the pair")
            found[name] = tokens if recipe.is_flat else replace(tokens, beside=(file,))
        elif file.name not in found:
            name = _sibling(file, "idx")
            index = known.get(name) or roots.look_up(name) if ending == "bin" and not recipe.is_flat else None
            found[file.name] = replace(file, beside=(index,) if index else ())
    for file in others:
        # These may be meant as data: rows of text beside the tokens, or tokens that are still compressed.
        inner = file.name.lower().split(".")[-2:][0]
        if (not recipe.is_flat and _ending(file) in FORMATS) or inner in ("bin", "npy"):
            raise _no_token_file(file, files)
    if recipe.dtype and (first := next((own for own in found.values() if _ending(own) == "bin"), None)):
        _check_dtype(roots.look_up(_sibling(first, "idx")), recipe.dtype)
    more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
    notes = [f"files that are no token files were passed over: {file.name}{more}" for file in others[:1]]
    if len(sides := sorted({own[3] for name in found.keys() - named if (own := _TRANSLATION.search(name))})) > 1:
        notes.append(f"the sides {sides} of a translation are read as unrelated rows; name one, as in *.{sides[0]}.bin")
    return [found[name] for name in sorted(found)], notes


def _check_dtype(index: File | None, stated: str) -> None:
    if index and (own := dtype_in_index(index)) not in (None, stated):
        raise DataError(f"{index.name} says that the tokens are {own}, not {stated}; remove `flat`, or make it null")


def _check_one_kind(files: list[File]) -> None:
    """Any file reads as flat tokens, so only its ending tells one that lies beside them."""
    kinds = {"" if _ending(file).isdigit() else _ending(file): file.name for file in files}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise DataError(f"{first} and {second} cannot both be token files; name those with a glob, as in *.ds")


def _no_token_file(file: File, files: list[File]) -> DataError:
    if _ending(file) in ARCHIVES:
        return DataError(
            f"{file.name} is compressed or an archive, and token files are read in place; "
            "unpack it, or save the ids with `numpy.save`"
        )
    unlike = next((f", unlike {own.name}" for own in files if _ending(own) in ENDINGS), "")
    return DataError(
        f"{file.name} is no token file{unlike}, and a source reads one kind; name one kind with a glob, as in *.bin, "
        "and give `flat` only to token files"
    )


def _ending(file: File) -> str:
    _, dot, ending = file.name.rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def _sibling(file: File, ending: str) -> str:
    stem, _, own = file.name.rpartition(".")
    return f"{stem}.{ending.upper() if own.isupper() else ending}"
