"""Finds what a chat holds and its text lacks.

Two checks are needed. The words are looked for in the text, which shows what a template cuts from them. But a short
message may be found by chance, so the chat is also rendered with a unique placeholder for each of its parts.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from headrace_server.ingest.raw_batch import brief
from headrace_server.ingest.tokenizing.messages import (
    REASONING_KEYS,
    REASONING_PARTS,
    Chat,
    Message,
    function_of,
    has_parts,
    text_of,
)
from headrace_server.ingest.tokenizing.templates import ChatTemplate

# White space, and the switches that some templates take out of a prompt.
_NOT_CONTENT = re.compile(r"\s+|/(no_?)?think\b")
_TOOL_KEYS = {"function_calls": "lost_tool_calls", "functions": "lost_tools", "tools": "lost_tools"}
_OTHER_KEYS = dict.fromkeys(REASONING_KEYS, "lost_reasoning") | _TOOL_KEYS


class Fault(NamedTuple):
    kind: str  # the word in a column's `accept`
    reason: str


class Part(NamedTuple):
    """Something that must reach the text."""

    kind: str
    message: int  # -1 for a tool's schema
    words: str


def parts_of(chat: Chat) -> list[Part]:
    parts = [Part("lost_tools", -1, str(function_of(tool).get("name", ""))) for tool in chat.tools or ()]
    final = _final_turn(chat.messages)
    for at, message in enumerate(chat.messages):
        content = message.get("content")
        if len(message) == 2 and type(content) is str and "</think>" not in content:
            parts.append(Part("lost_messages", at, content))
        else:
            words = _words_in(message)
            parts += (Part(kind, at, own) for kind, own in words if at == final or kind != "lost_reasoning")
    return [part for part in parts if part.words and not part.words.isspace()]


def missing_parts(parts: Iterable[Part], text: str) -> list[Part]:
    unseen = [part for part in parts if part.words.strip() not in text]
    squeezed = _NOT_CONTENT.sub("", text) if unseen else ""

    def is_there(words: str) -> bool:
        forms = words, json.dumps(words, ensure_ascii=False)[1:-1], json.dumps(words)[1:-1]
        return any(_NOT_CONTENT.sub("", form) in squeezed for form in forms)

    return [part for part in unseen if not is_there(part.words)]


def faults_in_text(template: ChatTemplate, chat: Chat, parts: list[Part], text: str) -> list[Fault]:
    lost = dict.fromkeys(missing_parts(parts, text) + _dropped_parts(template, chat))
    faults = [lost_part(chat, part, "which the chat template leaves out") for part in lost]
    for at, message in enumerate(chat.messages):
        if type(content := message.get("content")) is list and content and has_parts(message):
            printed = [repr(content)] + [json.dumps(content, ensure_ascii=False)] * (message["role"] != "tool")
            if any(form in text for form in printed):
                faults.append(lost_part(chat, Part("lost_messages", at, printed[0]), "which is printed as a list"))
    return faults


def lost_part(chat: Chat, part: Part, how: str) -> Fault:
    owner = f" of message {part.message} ({chat.messages[part.message]['role']})" if part.message >= 0 else ""
    noun = part.kind.removeprefix("lost_").removesuffix("s").replace("_", " ")
    subject = "text" if noun == "message" else noun
    remedy = f"name a `chat_template` that writes every {noun}, or correct the row"
    return Fault(part.kind, f"loses the {subject} {brief(part.words)}{owner}, {how}; {remedy}")


def _final_turn(messages: list[Message]) -> int | None:
    """The turn whose reasoning counts. Templates drop that of earlier turns on purpose."""
    return next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), None)


def _words_in(message: Message) -> Iterator[tuple[str, str]]:
    for part in message["content"] if has_parts(message) else [message.get("content")]:
        words = text_of(part) if isinstance(part, str) or has_parts(message) else None
        if isinstance(part, dict) and part.get("type") in REASONING_PARTS:
            yield "lost_reasoning", words or ""
        elif words and message["role"] == "assistant":
            reasoning, _, answer = words.rpartition("</think>")
            yield from (("lost_reasoning", own) for own in re.split("</?think>", reasoning))
            yield "lost_messages", answer
        elif words:
            yield "lost_messages", words
    for key, kind in _OTHER_KEYS.items():
        for each in own if isinstance(own := message.get(key), list) else [own] * bool(own):
            name = function_of(each).get("name") if isinstance(each, dict) else None
            yield kind, str(name or text_of(each) or each)
    yield from (("lost_tool_calls", function_of(call)["name"]) for call in message.get("tool_calls", ()))


def _dropped_parts(template: ChatTemplate, chat: Chat) -> list[Part]:
    """Chats of one structure have the same placeholders, so the template has mostly rendered them before."""
    placed: dict[str, Part] = {}

    def placeholder(kind: str, at: int, words: str) -> str:
        if not words or words.isspace():
            return words
        placed[own := f"7{len(placed):06}3058"] = Part(kind, at, words)  # digits survive every filter
        return own

    def renamed(kind: str, at: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        own = function | {"name": placeholder(kind, at, str(function.get("name", "")))}
        if at >= 0 and (arguments := function.get("arguments")) not in (None, "", "{}", {}):
            inner = {"a": placeholder(kind, at, arguments if isinstance(arguments, str) else repr(arguments))}
            own["arguments"] = json.dumps(inner) if isinstance(arguments, str) else inner
        return own if function is call else call | {"function": own}

    messages = []
    for at, message in enumerate(chat.messages):
        own, content = dict(message), message.get("content")
        if isinstance(content, str):
            own["content"] = placeholder("lost_messages", at, content)
        elif has_parts(message):
            own["content"] = [
                part | {"text": placeholder("lost_messages", at, str(part["text"]))}
                if isinstance(part, dict) and part.get("type") not in REASONING_PARTS and "text" in part
                else part
                for part in message["content"]
            ]
        elif content is not None:
            result = placeholder("lost_messages", at, json.dumps(content))
            own["content"] = (
                {"a": result} if isinstance(content, dict) else [result] if type(content) is list else int(result)
            )
        if len(message) > 2:
            own |= {key: "r" for key in REASONING_KEYS if message.get(key)}
        if message.get("tool_calls"):
            own["tool_calls"] = [renamed("lost_tool_calls", at, call) for call in message["tool_calls"]]
        messages.append(own)
    tools = chat.tools and [renamed("lost_tools", -1, tool) for tool in chat.tools]
    text = template.render_cached(Chat(messages, tools, chat.variables))
    return [] if text is None else [part for own, part in placed.items() if own not in text]
