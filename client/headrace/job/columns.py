"""How a source's columns are made."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from headrace.job.templates import Template, Turns, fields_in
from headrace.job.values import AnyCase, Name, Names, Section, TokenCount, Whole, as_list

Dtype = Literal["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64", "string", "object"]

# What can be wrong with a chat, and be served all the same.
Fault = Literal[
    "lost_messages", "lost_reasoning", "lost_tool_calls", "lost_tools", "empty_turns", "open_turns", "turn_weights"
]

MAX_CLASSES = 100_000
ClassNumber = Annotated[Whole, Field(ge=-(2**31), lt=2**31)]
# The keys that say which fields a column is made of.
ORIGINS = "from_", "text", "template", "words", "chat", "audio", "file"
SPEECH_RATE = 16_000
# Told apart by their form, so that a refusal speaks of the one that was meant. `explain` leaves such tags out.
Chat = Annotated[
    Annotated[Names, Field(max_length=3), Tag("chat[fields]")] | Annotated[Turns, Tag("chat[turns]")],
    Discriminator(lambda given: "chat[turns]" if isinstance(given, dict | Turns) else "chat[fields]"),
]


def is_system_field(name: str) -> bool:
    return bool(re.search(r"(^|[\W_])sys(tem)?[\W_]?(prompt|message|msg|text|content|instructions?)?$", name, re.I))


def _as_names(given: Any) -> Any:
    """Classes may be typed as 1 or true."""
    return str(given).lower() if isinstance(given, int) else given


class FromField(Section):
    from_: Name = Field(alias="from", description="The field that has the value for each row.")


# The same for all rows, or read from each.
RowValue = Annotated[
    Annotated[Name, Tag("value[fixed]")] | Annotated[FromField, Tag("value[field]")],
    Discriminator(lambda given: "value[field]" if isinstance(given, dict | FromField) else "value[fixed]"),
]


class Column(Section):
    from_: Name | None = Field(
        None, alias="from", description="The field to read, if it has another name. `a.b` reaches into a struct."
    )
    text: Annotated[Names, Field(max_length=2)] | None = Field(
        None, description="Tokenize this field. A list of two fields is a pair."
    )
    template: Template | None = Field(
        None, description="Tokenize this text, with each `{field}` filled in. A list of parts is joined."
    )
    optional: Names | None = Field(
        None,
        description="Fields of a template that a row may lack. A part that has only those, all blank, is left out.",
    )
    words: Name | None = Field(None, description="Tokenize this field, whose text is already split into words.")
    audio: Name | None = Field(
        None, description="Decode this field: a path, a file's bytes, `{bytes, path}`, or a Lhotse `recording`."
    )
    rate: Annotated[Whole, Field(ge=1_000, le=384_000)] = Field(
        SPEECH_RATE, description="The samples per second that `audio` is served at."
    )
    duration: Name | None = Field(
        None, description="The field with the seconds of `audio`. Default: each file's header is read."
    )
    offset: Name | None = Field(None, description="The field with the second at which a row's `audio` starts.")
    file: Name | None = Field(
        None, description="Hand `process` the bytes of this field: a path, a file's bytes, or `{bytes, path}`."
    )
    prefix: Annotated[str, Field(max_length=10_000)] = Field(
        "", description="Text to put before each `text`, or before each relative path of `audio` or `file`."
    )
    special_tokens: bool = Field(True, description="Whether the tokenizer adds its own tokens around `text`.")
    eos: bool = Field(
        False,
        description="End each row with the end-of-sequence token, unless it ends so already. "
        "In a `chat`, also each turn that the template leaves open.",
    )
    language: RowValue | None = Field(
        None, description="Whisper's language, as `de`, or `{from: FIELD}` for one in each row. Also MMS's vocabulary."
    )
    task: RowValue | None = Field(None, description="Whisper's task: `transcribe` (the default) or `translate`.")
    normalize: bool = Field(
        False, description="For a CTC tokenizer: use its letter case, and remove the punctuation that it lacks."
    )
    chat: Chat | None = Field(
        None,
        description="Apply the chat template to this field's messages, to those of several fields in turn, "
        "or to turns that are made from templates.",
    )
    generation_prompt: bool = Field(False, description="End a `chat` with the assistant's heading, and make no labels.")
    tools: Name | None = Field(None, description="The field that holds the tools of each `chat`. Default: `tools`.")
    accept: Annotated[list[Annotated[Fault, AnyCase]], BeforeValidator(as_list)] = Field(
        default_factory=list, description="Faults of a chat that are served knowingly, and do not make a broken row."
    )
    train_on: Annotated[Literal["assistant", "last", "all"], AnyCase] | None = Field(
        None,
        description="What `labels` keeps of a `chat`: the `assistant`'s turns (the default), the `last` of them, or "
        "`all` tokens. Of a pair of `text` or a `template`, `last` keeps the last part. "
        "For stored ids, `all` ignores a stored mask.",
    )
    classes: Annotated[dict[Name, ClassNumber], Field(min_length=1, max_length=MAX_CLASSES)] | None = Field(
        None, description="Turns names into numbers: a list, counted from 0, or a mapping."
    )
    per: Annotated[Literal["word"], AnyCase] | None = Field(
        None, description="The field has a label for each of `words`. It goes on the word's first token."
    )
    dtype: Annotated[Dtype, AnyCase] | None = Field(
        None, description="The type to read the values as. `object` passes any value on, as `batch.objects`."
    )
    pad: int | float | None = Field(
        None, description="The pad value. Default: -100 for labels, the tokenizer's pad id for `input_ids`, else 0."
    )
    side: Annotated[Literal["right", "left"], AnyCase] | None = Field(
        None, description="Where padding goes. Default: right, or the side of the `input_ids` it lines up with."
    )
    aligned_with: Name | Literal[False] | None = Field(
        None, description="The list column that this one is cut and padded with, value for value, or `false` for none."
    )
    max_length: TokenCount | None = Field(None, description="This column's own limit, handled as `too_long` says.")
    mask: Name | None = Field(
        None, description="Serve this column's mask under this name. `input_ids` gets `attention_mask` by default."
    )

    @field_validator("classes", mode="before")
    @classmethod
    def _classes_as_mapping(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {_as_names(name): number for name, number in given.items()}
        if isinstance(given, list | tuple) and all(isinstance(name, str | int) for name in given):
            if len(numbers := {_as_names(name): number for number, name in enumerate(given)}) < len(given):
                raise ValueError("a class is listed twice; list each once")
            return numbers
        if given is not None:
            raise ValueError("expected the classes' names, as in [negative, positive] or {negative: 0, positive: 1}")
        return given

    @model_validator(mode="after")
    def _check(self) -> "Column":
        for check in _origin_errors, _template_errors, _prompt_errors, _label_errors, _type_errors, _media_errors:
            for reason in check(self):
                raise ValueError(reason)
        return self

    @property
    def is_tokenized(self) -> bool:
        return bool(self.text or self.template or self.chat or self.words)

    @property
    def is_one_text(self) -> bool:
        return len(self.text or ()) == 1 or bool(self.template and not self.train_on)

    @property
    def is_media(self) -> bool:
        """Whether it stays in the user's files until it is served."""
        return bool(self.audio or self.file)

    @property
    def makes_labels(self) -> bool:
        return bool(self.train_on and (self.text or self.template)) or bool(self.chat and not self.generation_prompt)

    @property
    def templates(self) -> dict[str, list[str]]:
        """The parts of each text that the column makes from templates: the turns of a chat, or else one or two."""
        if isinstance(self.chat, Turns):
            return {role: parts for role, parts in self.chat if parts}
        if self.template and self.train_on == "last":
            return {"prompt": self.template[:-1], "completion": self.template[-1:]}
        return {"text": self.template} if self.template else {}

    @property
    def template_fields(self) -> list[str]:
        return fields_in(part for parts in self.templates.values() for part in parts)


def _origin_errors(column: Column) -> Iterator[str]:
    if len(origins := [key.rstrip("_") for key in column.stated(*ORIGINS)]) > 1:
        yield f"`{origins[0]}` and `{origins[1]}` both name the field to read; keep one"
    if column.prefix and not (column.text or column.is_media):
        yield "`prefix` has a meaning only with `text`, `audio` or `file`; remove it"
    if not column.special_tokens and not (column.text or column.template or column.words):
        yield "`special_tokens` has a meaning only with `text`, `template` or `words`; remove it"
    if column.eos and not column.is_tokenized:
        yield "`eos` has a meaning only with `text`, `template`, `words` or `chat`; remove it"
    for key in () if column.is_one_text else column.stated("language", "task", "normalize"):
        yield f"`{key}` has a meaning only with one `text` or `template`; remove it"
    if (column.language or column.task) and not column.special_tokens:
        yield "`language` and `task` are special tokens; remove `special_tokens: false`"
    if column.tools and not column.chat:
        yield "`tools` has a meaning only with `chat`; remove it"


def _template_errors(column: Column) -> Iterator[str]:
    fields = column.template_fields
    if column.templates and not fields:
        yield "it names no field, so every row would be the same; write one in single braces, as in {question}"
    if column.optional and not fields:
        yield "`optional` has a meaning only with templates; remove it"
    for name in column.optional or ():
        if name not in fields:
            yield f"`optional` lists {name!r}, and the template's fields are {fields}; correct it"
    if fields and set(fields) <= set(column.optional or ()):
        yield "every field is `optional`, so a row could be empty; take one of them off the list"


def _prompt_errors(column: Column) -> Iterator[str]:
    if not column.generation_prompt:
        if isinstance(column.chat, Turns) and not column.chat.assistant:
            yield "this `chat` has no `assistant` to train on; add one, or set `generation_prompt: true`"
        return
    if not column.chat:
        yield "`generation_prompt` has a meaning only with `chat`; remove it"
    for key in column.stated("train_on", "eos"):
        yield f"a prompt is left open for the model's answer, and has no labels; remove `{key}`"
    if column.chat.assistant if isinstance(column.chat, Turns) else len(column.chat or ()) > 2:
        yield "a prompt holds no answer; take that out of `chat`, and serve it as a column of its own"


def _label_errors(column: Column) -> Iterator[str]:
    if column.train_on and not column.chat:
        parts = len(column.text or column.template or ())
        fitting = ("all", "last") if parts > 1 else () if column.text or column.words else ("all",)
        if column.train_on not in fitting:
            yield (
                "`train_on` needs a `chat`, or is `last` with a pair such as `text: [prompt, answer]`, "
                "or with a `template` of several parts"
            )
    if column.accept and not (column.chat or column.makes_labels):
        yield "`accept` has a meaning only with `chat`, or a pair with `train_on`; remove it"
    if column.per and (column.is_tokenized or column.train_on or column.aligned_with is False):
        yield "`per: word` reads a label for each word; name its field with `from`, and let it line up with the words"
    if column.per and column.dtype in ("bool", "uint8", "string", "object"):
        yield f"`per: word` gives most tokens the label -100, which is no {column.dtype}; remove `dtype`"


def _media_errors(column: Column) -> Iterator[str]:
    for key in () if column.audio else column.stated("rate", "duration", "offset"):
        yield f"`{key}` has a meaning only with `audio`; remove it"
    for key in column.stated("train_on", "classes", "per", "aligned_with") if column.is_media else ():
        yield f"`{key}` has no meaning with `audio` or `file`; remove it"
    if column.audio and column.dtype not in (None, "float32"):
        yield "`audio` is served as float32; remove `dtype`"
    for key in column.stated("dtype", "max_length") if column.file else ():
        yield f"`file` hands bytes to `process`, which decides what is served; remove `{key}`"


def _type_errors(column: Column) -> Iterator[str]:
    if column.classes and (column.is_tokenized or column.dtype == "string"):
        yield "`classes` turns names into numbers; remove `text`, `template`, `words`, `chat` and `dtype: string`"
    for key in column.stated("classes", "pad") if column.dtype == "object" else ():
        yield f"`dtype: object` passes values on as they are; remove `{key}`"
    if column.is_tokenized and column.dtype and "int" not in column.dtype:
        yield f"token ids are integers; remove `dtype: {column.dtype}`"
