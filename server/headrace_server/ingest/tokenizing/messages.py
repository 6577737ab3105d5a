"""Makes a chat from a row's fields.

A message stays as it is stored, which is what `transformers` would give a template. Only what has one meaning is
normalised: other names for roles and keys, and JSON in a place where text cannot be meant.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from headrace.job.columns import is_system_field
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import brief

Message = dict[str, Any]

# Finding the turns renders each beginning of a chat, so its time grows with the square of this.
MAX_MESSAGES = 2_000
ROLES = {
    **{role: role for role in ("system", "developer", "ipython")},
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
}
PLAIN_ROLES = frozenset(("system", "user", "assistant"))
# What frameworks call the switch that leaves a turn untrained. torchtune's `masked` means the opposite.
WEIGHT_KEYS = frozenset(
    ("weight", "loss_weight", "loss_scale", "mask", "loss_mask", "loss", "train", "training", "trainable", "masked")
)
REASONING_KEYS = "reasoning_content", "thinking", "reasoning", "thought"
ARGUMENT_KEYS = "arguments", "parameters", "args", "input"
TEXT_PARTS = "text", "input_text", "output_text"
REASONING_PARTS = "thinking", "reasoning"

_SCHEMA_KEY = re.compile(r"""['"](function|parameters|input_schema)['"]\s*:""")
_REASONING_FIELD = re.compile(r"(^|[\W_])(reasoning|thinking|thoughts?|cot|rationale)($|[\W_])", re.IGNORECASE)
_OPENS_AN_OBJECT = re.compile(r"""\s*(?:array\()?[\[(]?\s*['"]?\{""")
_NAMES_A_ROLE = re.compile(rf"""['"](role|from)['"]\s*:\s*['"]({"|".join(ROLES)})['"]""", re.IGNORECASE)


class ChatError(Exception):
    """What is wrong with one chat, as the end of a sentence about its column."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # for the template, such as `enable_thinking`


def messages_of(values: Sequence[Any], fields: Sequence[str], are_cells: bool = True) -> list[Message]:
    """Joins a row's fields. Of several, one that is plain text is a turn."""
    if len(values) == 3 and _REASONING_FIELD.search(fields[1]) and not is_system_field(fields[0]):
        *earlier, last = messages_of(values[::2], fields[::2], are_cells)
        return [*earlier, last if _is_blank(values[1]) else _message(last | {"reasoning_content": str(values[1])})]
    roles = _roles_of(values, fields)
    messages: list[Message] = []
    after_text = False
    for at, (value, role) in enumerate(zip(values, roles)):
        value = str(value) if type(value) is int and len(values) > 1 else value
        # Only a table has a reason to hold a single message as a string.
        if isinstance(value, str) and (are_cells or len(values) == 1 or not value.lstrip().startswith("{")):
            value = _decoded(value, messages if after_text else [], last_question=at == len(values) - 2)
        if isinstance(value, str) and len(values) > 1 and role:
            messages.append({"role": role, "content": value})
            after_text = role == "user"
        elif isinstance(value, list | dict):
            own = list(map(_message, value if isinstance(value, list) else [value]))
            messages = _joined(messages, own, after_text) if messages and own else messages + own
            after_text = False
        elif role:
            raise ChatError(
                f"holds {brief(value)}, and `chat` needs a list of messages, each with `role` and `content`"
                + ", or text in quotes" * (len(values) > 1)
            )
    if not messages:
        raise ChatError("has no messages; remove the row")
    if len(messages) > MAX_MESSAGES:
        raise ChatError(f"has {len(messages):,} messages, above the limit of {MAX_MESSAGES:,}; split the chat")
    return messages


def prompt_of(values: Sequence[Any], fields: Sequence[str], are_cells: bool) -> list[Message]:
    """Like `messages_of`, for fields that stop before the answer. So the last of them, if it is text, is the user's."""
    *earlier, last = values
    if isinstance(last, str) and (are_cells or not last.lstrip().startswith("{")):
        last = _decoded(last, [], last_question=False)
    answer = {"role": "assistant", "content": ""}
    if not (messages := messages_of([*earlier, last, answer], [*fields[:-1], "question", "answer"], are_cells)[:-1]):
        raise ChatError("has no messages; remove the row")
    return messages


def tools_of(value: Any, is_named: bool, messages: list[Message]) -> list[Any] | None:
    """A field that the job does not name counts only if it holds schemas which the system's turn lacks."""
    if value is None or not (is_named or _SCHEMA_KEY.search(str(value))):
        return None
    tools = parse_json(value) or []
    tools = list(map(parse_json, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ChatError(f"has the tools {brief(value)}; give a list of JSON schemas")
    system = str(messages[0].get("content")) if messages[0]["role"] == "system" and not is_named else ""
    if _SCHEMA_KEY.search(system) and all(str(function_of(tool).get("name")) in system for tool in tools):
        return None
    return tools or None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The name and the arguments of a call or a schema, which may or may not be wrapped."""
    inner = call.get("function")
    return inner if isinstance(inner, dict) else call


def text_of(part: Any) -> str | None:
    """The words of a part of a message, if it is text or reasoning."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or (kind := part.get("type", "text")) not in TEXT_PARTS + REASONING_PARTS:
        return None
    found = [part[key] for key in (kind, "text", "value", "content") if type(part.get(key)) in (str, int)]
    return next(filter(None, map(str, found)), "") if found else None


def has_parts(message: Message) -> bool:
    """A tool's result may be any list."""
    if not isinstance(content := message.get("content"), list):
        return False
    return message["role"] != "tool" or all(
        isinstance(part, dict) and len(part) == 2 and "type" in part and text_of(part) for part in content
    )


def weight_of(message: Message) -> float:
    """0, 1, or NaN for any other value."""
    weight = 1.0
    for key in WEIGHT_KEYS.intersection(message):
        value = parse_json(str(message[key]).lower())
        weight *= math.nan if value not in (0, 1) else not value if key == "masked" else value
    return weight


def parse_json(value: Any) -> Any:
    """What a string spells in JSON, or else the value as it is."""
    try:
        return from_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def too_long(text: str) -> str:
    return f"has {len(text):,} characters, above the limit of {SIZES.max_text_characters:,}; split the row"


def _roles_of(values: Sequence[Any], fields: Sequence[str]) -> list[str | None]:
    """The role of each field if it is text, or None for an optional field that is blank."""
    roles: list[str | None] = ["system", "user", "assistant"][-len(values) :]  # type: ignore[assignment]
    if len(values) == 1:
        return roles
    blank = list(map(_is_blank, values))
    if is_system_field(fields[0]):
        roles[0] = "system"
    elif len(values) == 3 and blank[1] and not blank[0]:  # an instruction with no input, as in Alpaca
        roles[:2] = "user", None
    return [None if role == "system" and is_blank else role for role, is_blank in zip(roles, blank)]


def _is_blank(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _decoded(text: str, question: list[Message], last_question: bool) -> Any:
    """A table's cell holds messages as JSON. A question or an answer may be JSON too, and then stays as it is."""
    if not _OPENS_AN_OBJECT.match(text):
        return text
    if isinstance(value := parse_json(text), str):
        if _NAMES_A_ROLE.search(text):
            raise ChatError(
                f"holds {brief(text)}, which looks like messages but is not JSON; "
                "write the cell with `json.dumps`, or save the table as JSON Lines or Parquet"
            )
        return text
    try:
        messages = list(map(_message, value if isinstance(value, list) else [value]))
    except ChatError:
        return text
    if question:  # only the assistant can go on from there
        fits = messages[0]["role"] == "assistant" or _repeats(question, messages)
    else:
        fits = any(each["role"] in ROLES for each in messages)
        fits = fits and not (last_question and messages[-1]["role"] == "assistant")
    return value if fits else text


def _joined(earlier: list[Message], later: list[Message], after_text: bool) -> list[Message]:
    if [each["role"] for each in earlier] == ["system"] and earlier == later[:1]:
        return later
    if _repeats(earlier, later):
        raise ChatError(
            "has its prompt twice, as a later field of `chat` holds the whole chat; "
            "name that field alone, as in `chat: chosen`"
        )
    if after_text and later[0]["role"] in ("system", "user"):
        raise ChatError(
            f"has the text {brief(earlier[-1]['content'])} before a chat that has a question of its own; "
            "call its field `system` if it is the system's prompt, and otherwise leave it out of `chat`"
        )
    return earlier + later


def _repeats(earlier: list[Message], later: list[Message]) -> bool:
    """Whether the later messages begin the chat again, as the answers of many preference sets do."""
    before, after = (
        [(each["role"], str(each.get("content")).strip()) for each in own if each["role"] != "system"]
        for own in (earlier, later)
    )
    if not before or not after:
        return False
    return before == after[: len(before)] or (before[-1][0] == after[0][0] == "user" and before[-1] in after)


def _message(given: Any) -> Message:
    is_pair = type(given) is dict and len(given) == 2  # most messages need nothing of what follows
    if is_pair and type(given.get("content")) is type(given.get("role")) is str and given["role"] in PLAIN_ROLES:
        return dict(given)
    given = parse_json(given)  # `datasets` keeps messages of unlike keys as JSON
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        message |= {"content": message.pop("value")} if "value" in message else {}
    role = message.get("role")
    role = role.strip().lower().replace("-", "_") if isinstance(role, str) else None
    if not role or not (
        message.keys() & {"content", "tool_calls", "function_call", "function_calls"} or role == "tool"
    ):
        raise ChatError(f"has the message {brief(given)}; give each message a `role` and a `content`")
    message["role"] = ROLES.get(role, role)
    if role in ("function_call", "tool_call") and "tool_calls" not in message and "function_call" not in message:
        message["function_call"] = message.pop("content", None)
    if calls := parse_json(message.pop("function_call", None)):
        calls = [{"type": "function", "function": function_of(call)} for call in _calls(calls)]
        message["tool_calls"] = message.get("tool_calls") or calls
    elif "tool_calls" in message:
        message["tool_calls"] = _calls(parse_json(message["tool_calls"]) or [])
    if type(content := message.get("content", "")) is int:
        message["content"] = str(content)
    elif type(content) is not str and message["role"] != "tool":
        _check_parts(content)
    if len(message) > 2:  # `transformers` offers reasoning under both of the names that templates know
        reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
        message = message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _calls(given: Any) -> list[dict[str, Any]]:
    calls = list(map(parse_json, given)) if isinstance(given, list) else [given]
    if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls):
        raise ChatError(f"has the tool call {brief(given)}; write it as JSON, with a `name` and `arguments`")
    return calls


def _check_parts(content: Any) -> None:
    if not isinstance(content, list):
        raise ChatError(f"has the content {brief(content)}; give each message text")
    for part in content:
        if text_of(part) is None:
            raise ChatError(f"has the part {brief(part)}, which holds no text; give each message text")
