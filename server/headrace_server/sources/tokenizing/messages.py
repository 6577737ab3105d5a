"""Chats as people store them, made into the messages that templates expect."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from headrace_server.sources.rows import brief

Message = dict[str, Any]

# Finding the turns renders each beginning of a chat, so its time grows with the square of this.
MAX_MESSAGES = 2_000
# ShareGPT's names, and Gemini's.
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES_OF_TEXTS = ("system", "user", "assistant")
# A tokenizer needs about a hundred bytes for each character that it is working on.
MAX_TEXT_CHARACTERS = 2**25

_OPENS_AN_OBJECT = re.compile(r"""\s*(?:array\()?[\[(]?\s*['"]?\{""")
_KEYS = re.compile(r"""['"](role|content|tool_calls|from|value)['"]\s*:""")


class ChatError(Exception):
    """What is wrong with one chat, as the end of a sentence about its column."""


def messages_of(parts: Sequence[Any]) -> list[Message]:
    """Joins a row's fields. Of several, one that is plain text is a turn: the last the assistant's, then the user's."""
    messages: list[Message] = []
    for part, role in zip(parts, ROLES_OF_TEXTS[-len(parts) :]):
        value = _unquoted(part) if isinstance(part, str) else part
        if isinstance(value, str) and len(parts) > 1:
            messages += [{"role": role, "content": value}] if value or role != "system" else []
        elif isinstance(value, list | dict):
            own = list(map(_message, value if isinstance(value, list) else [value]))
            if messages and _repeats(messages, own):
                raise ChatError(
                    "has its prompt twice, as a later field of `chat` holds the whole chat; "
                    "name that field alone, as in `chat: chosen`"
                )
            messages += own
        elif value is not None or role != "system":
            raise ChatError(
                f"holds {brief(value)}, and `chat` needs a list of messages, each with `role` and `content`"
            )
    if not messages:
        raise ChatError("has no messages; remove the row")
    if len(messages) > MAX_MESSAGES:
        raise ChatError(f"has {len(messages):,} messages, above the limit of {MAX_MESSAGES:,}; split the chat")
    return messages


def tools_of(value: Any) -> list[Any] | None:
    tools = _json(value) if isinstance(value, str) and value else value
    if isinstance(tools, list):
        tools = [_json(tool) if isinstance(tool, str) else tool for tool in tools]
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ChatError(f"has the tools {brief(value)}; give a list of JSON schemas")
    return tools or None


def too_long(text: str) -> str:
    return f"has {len(text):,} characters, above the limit of {MAX_TEXT_CHARACTERS:,}; split the row"


def _repeats(earlier: list[Message], later: list[Message]) -> bool:
    """Whether the later messages begin the chat again, as the answers of many preference sets do."""
    before, after = (
        [(message["role"], str(message["content"]).strip()) for message in own if message["role"] != "system"]
        for own in (earlier, later)
    )
    if not before or not after:
        return earlier == later[: len(earlier)]
    return before == after[: len(before)] or (before[-1][0] == after[0][0] == "user" and before[-1] in after)


def _unquoted(text: str) -> Any:
    """A table's cell holds a chat as JSON. An answer may be JSON too, but has no messages."""
    if not _OPENS_AN_OBJECT.match(text):
        return text
    value = _json(text)
    if isinstance(value, str) and _make_a_message(set(_KEYS.findall(text))):
        raise ChatError(
            f"holds {brief(text)}, which looks like messages but is not JSON; "
            "write the cell with `json.dumps`, or save the table as JSON Lines or Parquet"
        )
    if isinstance(value, list):
        first = _json(value[0]) if isinstance(value[0], str) else value[0]
        return value if isinstance(first, dict) and ("role" in first or _make_a_message(set(first))) else text
    return value if isinstance(value, dict) and _make_a_message(set(value)) else text


def _make_a_message(keys: set[str]) -> bool:
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def _json(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text


def _message(given: Any) -> Message:
    given = _json(given) if isinstance(given, str) else given  # `datasets` keeps messages of unlike keys as JSON
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and {"from", "value"} <= message.keys():
        message |= {"role": message.pop("from"), "content": message.pop("value")}
    role = message.get("role")
    if not isinstance(role, str) or not message.keys() & {"content", "tool_calls"}:
        raise ChatError(f"has the message {brief(given)}; give each message a `role` and a `content`")
    role = role.strip().lower()
    message["role"] = ROLES.get(role, role)
    # Many templates add the content to a string, and would print a list as Python spells it.
    content = message.setdefault("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        message["content"] = "".join(str(part.get("text", "")) for part in content)
    elif type(content) is int:
        message["content"] = str(content)
    elif not isinstance(content, str) and role != "tool":
        raise ChatError(f"has the content {brief(content)}; give each message text")
    return message
