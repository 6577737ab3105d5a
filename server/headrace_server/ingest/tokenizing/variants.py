"""The forms in which one chat can be given to a template, which may understand only one of them."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from headrace_server.ingest.tokenizing.messages import (
    ARGUMENT_KEYS,
    REASONING_PARTS,
    Message,
    function_of,
    has_parts,
    parse_json,
    text_of,
)


def variants(messages: list[Message], bounds: Collection[str]) -> Iterator[list[Message]]:
    """The messages as they are stored come first, with the arguments of their calls as objects.

    `bounds` are the tokens that the template puts around a text. Only the first variant keeps them in a content.
    """
    seen = [[_with_calls(each, "stored") for each in messages]]
    yield seen[0]
    for content in "text", "parts":
        for calls in "object", "string":
            variant = [_with_calls(_with_content(each, content, bounds), calls) for each in messages]
            if variant not in seen:
                seen.append(variant)
                yield variant


def tool_variants(tools: list[Any] | None) -> list[list[Any] | None]:
    wrapped = tools and [each if "function" in each else {"type": "function", "function": each} for each in tools]
    return [tools] if wrapped == tools else [tools, wrapped]


def _with_content(message: Message, form: str, bounds: Collection[str]) -> Message:
    content = message.get("content", "")
    if has_parts(message):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_PARTS]
        if reasoning := "".join(text_of(part) or "" for part in thoughts):
            message = {"thinking": reasoning, "reasoning_content": reasoning} | message
        content = "".join(text_of(part) or "" for part in content if part not in thoughts)
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if either := "|".join(map(re.escape, bounds)):
        content = re.sub(rf"\A(?:{either})+", "", content)
        while token := next((token for token in bounds if content.rstrip().endswith(token)), None):
            content = content.rstrip().removesuffix(token)
    if message["role"] == "developer":  # OpenAI's newer name for it
        message = message | {"role": "system"}
    return message | {"content": content if form == "text" else [{"type": "text", "text": content}]}


def _with_calls(message: Message, form: str) -> Message:
    if "tool_calls" not in message:
        return message
    if not message["tool_calls"] and form != "stored":  # some templates ask only whether the key is there
        return {key: value for key, value in message.items() if key != "tool_calls"}
    return message | {"tool_calls": [_call(each, form) for each in message["tool_calls"]]}


def _call(call: dict[str, Any], form: str) -> dict[str, Any]:
    function = function_of(call)
    stored = next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), None)
    if stored is None and form == "stored":
        return call
    arguments = stored or {}
    if form == "string":
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    elif isinstance(parsed := parse_json(arguments), dict):
        arguments = parsed
    rewritten = function | {"arguments": arguments}
    if form == "stored":
        return rewritten if function is call else call | {"function": rewritten}
    return {"type": "function"} | call | {"function": rewritten}
