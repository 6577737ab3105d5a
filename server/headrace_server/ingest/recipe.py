"""The settings that decide what a file's blocks hold. Sources with the same recipe share blocks.

These records are stored and hashed, so their fields keep their names and their order.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from headrace.job.columns import is_system_field
from headrace.job.roles import IDS, LABELS, attention_mask_of, beside, is_ids
from headrace.job.templates import fields_in
from headrace_server.core.digests import key_of
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.media import cuts
from headrace_server.ingest.usual_fields import left_out_of_template, usually_needed

# Raise this when the same file and settings would give other blocks than before.
READER_VERSION = 2
# In place of a dtype: whichever numbers the values spell.
ANY_NUMBER = "number"
# Fields that are read without being named, as TRL reads most of them.
TOOLS, TEMPLATE_VARIABLES = ("tools", "functions"), "chat_template_kwargs"
LOSS_MASKS = "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"


@dataclass(frozen=True)
class Vocabulary:
    """What is known of a tokenizer without loading it."""

    digest: str  # its tokenizer.json lies in the cache under this key
    special_tokens: dict[str, str]  # by the names that templates use, such as `eos_token`
    pad_id: int | None
    eos_id: int | None
    templates: dict[str, str]  # by name; the usual one is "default"
    closes: bool  # it puts a token of its own after each text
    ends_with_eos: bool
    has_segments: bool  # its model tells the texts of a pair apart by `token_type_ids`


@dataclass(frozen=True)
class Transform:
    name: str
    target: str  # module:function
    version: str


@dataclass(frozen=True)
class WhisperRecipe:
    fixed: dict[str, str]  # of `language` and `task`, those that all rows share
    fields: dict[str, str]  # and those that each row has, with the fields that hold them
    keeps_start: bool = False


@dataclass(frozen=True)
class TextRecipe:
    prefix: str = ""
    special_tokens: bool = True
    eos: bool = False
    label_last: bool = False
    truncate: int | None = None
    accept: list[str] = field(default_factory=list)
    may_stay_open: bool = False  # the job itself says `eos: false`
    is_split: bool = False  # into words
    whisper: WhisperRecipe | None = None
    normalize: bool = False


@dataclass(frozen=True)
class ChatRecipe:
    train_on: str
    tools: str | None = None
    eos: bool = False
    accept: list[str] = field(default_factory=list)
    is_prompt: bool = False  # for generation


@dataclass(frozen=True)
class TemplateRecipe:
    turns: dict[str, list[str]]  # the parts of each text, as `Column.templates` has them
    optional: list[str]  # fields for which a null is empty text
    omitted: list[str]  # those of them that take their part along when they are blank

    @property
    def fields(self) -> list[str]:
        return fields_in(part for parts in self.turns.values() for part in parts)


def stored_field(name: str) -> str:
    """What to read for a template's field. Readers reach into objects, but not into lists."""
    return re.sub(r"\.\d+(\..*)?$", "", name)


@dataclass(frozen=True)
class MediaRecipe:
    rate: int  # 0 for a `file`
    duration: str | None = None
    offset: str | None = None
    prefix: str = ""  # of relative paths
    is_cut: bool = False  # the rows may be Lhotse's cuts
    is_divided: bool = False  # a long row is served in parts, so only those must fit in memory


@dataclass(frozen=True)
class ColumnRecipe:
    fields: list[str]
    dtype: str | None = None
    classes: dict[str, int] | None = None
    text: TextRecipe | None = None
    chat: ChatRecipe | None = None
    template: TemplateRecipe | None = None  # makes the text or the chat
    words: str | None = None  # the column for each of whose words this one has a label
    media: MediaRecipe | None = None

    @property
    def is_tokenized(self) -> bool:
        return bool(self.text or self.chat)

    @property
    def optional(self) -> list[str]:
        """The named fields that a row may lack: a system's prompt, the input to an instruction, and tools."""
        if self.media:
            return [name for name in (self.media.duration, self.media.offset) if name]
        tools = [self.chat.tools] if self.chat and self.chat.tools else []
        if self.template:
            needed = {stored_field(name) for name in self.template.fields if name not in self.template.optional}
            return [name for name in self.fields if name not in needed] + tools
        if not self.chat:
            return []
        if self.chat.is_prompt and len(self.fields) == 2:
            return [self.fields[not is_system_field(self.fields[0])], *tools]
        count = 2 if len(self.fields) == 3 else int(len(self.fields) == 2 and is_system_field(self.fields[0]))
        return self.fields[:count] + tools

    @property
    def unchecked(self) -> list[str]:
        """The named fields whose absence breaks no row, so that only a warning can tell of a misspelt one."""
        return self.fields if self.dtype == "object" else self.optional


@dataclass(frozen=True)
class Reading:
    """How a file's bytes become rows."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool | None = None
    decimal: str = "."
    column_names: list[str] | None = None
    aligned: list[str] | None = None
    dot_is_stated: bool = False  # the job itself says that `decimal` is a dot
    header: int | None = None
    small_pieces: int = 0  # their bytes, if rows are so slow to make that a usual piece would take too long

    @property
    def piece_bytes(self) -> int:
        return min(self.small_pieces or SIZES.piece_bytes, SIZES.piece_bytes)


@dataclass(frozen=True)
class Condition:
    """What `where` asks of one field."""

    among: list[str] | None
    excluded: list[str]
    least: str | None
    most: str | None

    @property
    def terms(self) -> list[str]:
        return [*(self.among or ()), *self.excluded, *(own for own in (self.least, self.most) if own is not None)]

    @property
    def takes_missing(self) -> bool:
        return self.among is None and self.least is None and self.most is None


@dataclass(frozen=True)
class TokenRecipe:
    """How token files are read."""

    is_flat: bool = False  # even if they have an index
    dtype: str | None = None
    eos: int | None = None


@dataclass(frozen=True)
class Recipe:
    columns: dict[str, ColumnRecipe] | None = None  # None: every field that can be served
    vocabulary: Vocabulary | None = None
    reading: Reading = field(default_factory=Reading)
    transform: Transform | None = None
    skip_broken: bool = False
    # The dtypes that schema_unification.py gives to columns, for files whose own rows would suggest others.
    settled: dict[str, str] = field(default_factory=dict)
    version: int = READER_VERSION
    obeys_masks: bool = False  # stored masks such as `completion_mask` decide the labels
    where: dict[str, Condition] = field(default_factory=dict)
    tokens: TokenRecipe | None = None

    @functools.cached_property
    def key(self) -> str:
        return key_of(self)

    @property
    def pad_id(self) -> int | None:
        return self.vocabulary.pad_id if self.vocabulary else None

    @property
    def tokenizes(self) -> bool:
        return any(column.is_tokenized for column in (self.columns or {}).values())

    @property
    def media(self) -> dict[str, MediaRecipe]:
        return {name: own.media for name, own in (self.columns or {}).items() if own.media}

    @property
    def named_fields(self) -> list[str]:
        """As the job has them, so also those that reach into a list."""
        return [name for own in (self.columns or {}).values() for name in (own.template or own).fields]

    @property
    def is_costly(self) -> bool:
        """Whether converting rows takes much longer than reading them."""
        return self.tokenizes or self.transform is not None

    @property
    def needed(self) -> list[str] | None:
        """The fields that every row must have, after any transform."""
        if self.columns is None:
            return None
        columns = self.columns.values()
        named = (
            stored_field(name) if self.media else name
            for own in columns
            for name in own.fields
            if name not in own.optional
        )
        return list(dict.fromkeys([*named, *self.where]))

    @property
    def masks(self) -> list[str]:
        """Fields that, if the files have them, tell whether the named columns were padded before they were stored."""
        plain = {
            name: own.fields[0] for name, own in (self.columns or {}).items() if not (own.is_tokenized or own.media)
        }
        return [
            mask for name, stored in plain.items() if (mask := attention_mask_of(stored) or attention_mask_of(name))
        ]

    def loss_masks(self, name: str) -> list[str]:
        """Fields that, if the files have them, say which tokens of a column of stored ids are trained."""
        own = (self.columns or {}).get(name) or ColumnRecipe([name])
        if not self.obeys_masks or own.is_tokenized or not is_ids(name):
            return []
        stored = own.fields[0] if is_ids(own.fields[0]) else name
        return [beside(stored, role) for role in LOSS_MASKS]

    @property
    def unused(self) -> dict[str, str]:
        """Fields that the job does not name although they usually matter, each with what to do about it."""
        found: dict[str, str] = {}
        for name, own in (self.columns or {IDS: ColumnRecipe([IDS])}).items():
            if self.loss_masks(name):
                remedy = "store it as `completion_mask` to obey it, or give the ids `train_on: all`"
                found |= dict.fromkeys(("loss_mask", "labels_mask"), remedy)
                if self.columns and (labels := beside(name, LABELS)) not in self.columns:
                    found[labels] = "add it to `columns`, or give the ids `train_on: all`"
            if own.media and own.media.rate and not (own.media.offset or own.media.is_cut):
                found["offset"] = f"each file is served from its start, unless {name!r} has `offset: offset`"
            if own.media and own.media.rate:
                found["channel_selector"] = "a file's channels are averaged, so write the wanted one to its own file"
            if own.template:
                found |= left_out_of_template(own.template.turns, bool(own.chat or (own.text and own.text.label_last)))
            elif own.chat and own.chat.is_prompt:
                found |= dict.fromkeys(
                    usually_needed(own.fields, True), "write `chat: {system: ..., user: ...}` with it"
                )
            elif own.chat or (own.text and own.text.label_last):
                found |= usually_needed(own.fields, bool(own.chat))
        named = {name for own in (self.columns or {}).values() for name in own.fields}
        return {name: remedy for name, remedy in found.items() if name not in named}

    @property
    def optional(self) -> list[str]:
        """The fields to read if a file has them."""
        names = [*self.masks, *self.unused, *self.where]
        for name, own in (self.columns or {}).items():
            names += own.optional + self.loss_masks(name) + [*TOOLS, TEMPLATE_VARIABLES] * bool(own.chat)
            names += own.text.whisper.fields.values() if own.text and own.text.whisper else []
            names += cuts.FIELDS if own.media and own.media.is_cut else ()
            # A table may have a column called `a.1`, as pandas names the second `a`.
            names += own.template.fields if own.template else []
        return [name for name in dict.fromkeys(names) if name not in (self.needed or ())]

    def never_filled(self, filled: Collection[str]) -> list[str]:
        """The optional fields that the job names, and that are not among those with a value."""
        named = (name for own in (self.columns or {}).values() for name in own.unchecked)
        return [name for name in dict.fromkeys(named) if name not in filled and self.version > 1]

    @property
    def fields(self) -> list[str] | None:
        """The fields to read from a file, or None for all."""
        return None if self.transform else self.needed

    def may_lack(self, name: str) -> bool:
        """A field that rows lack is most likely misspelt, unless the job asks for strings or objects."""
        return all(own.dtype in ("string", "object") for own in (self.columns or {}).values() if name in own.fields)

    def for_blocks(self) -> "Recipe":
        """Without a tokenizer that only pads and decodes, which would keep equal blocks from being shared."""
        return self if self.tokenizes else replace(self, vocabulary=None)
