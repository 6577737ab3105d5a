"""How a source's columns are made."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headrace.job.values import AnyCase, Name, Names, Section, TokenCount, Whole, as_list

Dtype = Literal["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64", "string", "object"]

# What can be wrong with a chat, and be served all the same.
Fault = Literal[
    "lost_messages", "lost_reasoning", "lost_tool_calls", "lost_tools", "empty_turns", "open_turns", "turn_weights"
]

MAX_CLASSES = 100_000
ClassNumber = Annotated[Whole, Field(ge=-(2**31), lt=2**31)]


def is_system_field(name: str) -> bool:
    return bool(re.search(r"(^|[\W_])sys(tem)?[\W_]?(prompt|message|msg|text|content|instructions?)?$", name, re.I))


def _as_names(given: Any) -> Any:
    """Classes may be typed as 1 or true."""
    return str(given).lower() if isinstance(given, int) else given


class Column(Section):
    from_: Name | None = Field(
        None, alias="from", description="The field to read, if it has another name. `a.b` reaches into a struct."
    )
    text: Annotated[Names, Field(max_length=2)] | None = Field(
        None, description="Tokenize this field. A list of two fields is a pair."
    )
    prefix: Annotated[str, Field(max_length=10_000)] = Field("", description="Text to put before each `text`.")
    special_tokens: bool = Field(True, description="Whether the tokenizer adds its own tokens around `text`.")
    eos: bool = Field(
        False,
        description="End each row with the end-of-sequence token, unless it ends so already. "
        "In a `chat`, also each turn that the template leaves open.",
    )
    chat: Annotated[Names, Field(max_length=3)] | None = Field(
        None, description="Apply the chat template to this field's messages, or to those of several fields in turn."
    )
    tools: Name | None = Field(None, description="The field that holds the tools of each `chat`. Default: `tools`.")
    accept: Annotated[list[Annotated[Fault, AnyCase]], BeforeValidator(as_list)] = Field(
        default_factory=list, description="Faults of a chat that are served knowingly, and do not make a broken row."
    )
    train_on: Annotated[Literal["assistant", "last", "all"], AnyCase] | None = Field(
        None,
        description="What `labels` keeps of a `chat`: the `assistant`'s turns (the default), the `last` of them, or "
        "`all` tokens. For a pair of `text`, `last` keeps the second. For stored ids, `all` ignores a stored mask.",
    )
    classes: Annotated[dict[Name, ClassNumber], Field(min_length=1, max_length=MAX_CLASSES)] | None = Field(
        None, description="Turns names into numbers: a list, counted from 0, or a mapping."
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
        if len(origins := [key.rstrip("_") for key in self.stated("from_", "text", "chat")]) > 1:
            raise ValueError(f"`{origins[0]}` and `{origins[1]}` both name the field to read; keep one")
        for key in self.stated("prefix", "special_tokens") if not self.text else ():
            raise ValueError(f"`{key}` has a meaning only with `text`; remove it")
        if self.eos and not self.is_tokenized:
            raise ValueError("`eos` has a meaning only with `text` or `chat`; remove it")
        if self.tools and not self.chat:
            raise ValueError("`tools` has a meaning only with `chat`; remove it")
        fitting = (None, "all", "last") if len(self.text or ()) == 2 else (None,) if self.text else (None, "all")
        if not self.chat and self.train_on not in fitting:
            raise ValueError("`train_on` needs a `chat`, or is `last` with a pair such as `text: [prompt, answer]`")
        if self.accept and not self.makes_labels:
            raise ValueError("`accept` has a meaning only with `chat`, or a pair with `train_on`; remove it")
        if self.classes and (self.is_tokenized or self.dtype == "string"):
            raise ValueError("`classes` turns names into numbers; remove `text`, `chat` and `dtype: string`")
        for key in self.stated("classes", "pad") if self.dtype == "object" else ():
            raise ValueError(f"`dtype: object` passes values on as they are; remove `{key}`")
        if self.is_tokenized and self.dtype and "int" not in self.dtype:
            raise ValueError(f"token ids are integers; remove `dtype: {self.dtype}`")
        return self

    @property
    def is_tokenized(self) -> bool:
        return bool(self.text or self.chat)

    @property
    def makes_labels(self) -> bool:
        return bool(self.chat or (self.text and self.train_on))
