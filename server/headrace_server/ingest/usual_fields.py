"""Fields that usually belong to a dialogue, each with what to tell a user whose job leaves it out."""

import re

from headrace.job.columns import is_system_field
from headrace.job.templates import fields_in


def left_out_of_template(turns: dict[str, list[str]], is_dialogue: bool) -> dict[str, str]:
    """Also a part that is one bare word, in case a field has that name."""
    parts = [part for own in turns.values() for part in own]
    usual = usually_needed(fields_in(parts), is_chat=False) if is_dialogue else {}
    bare = [part for part in parts if re.fullmatch(r"\w+", part)]
    return {name: f"write {{{name}}} in the template" for name in (*usual, *bare)}


def usually_needed(fields: list[str], is_chat: bool) -> dict[str, str]:
    found = {"history": len(fields)} if len(fields) > 1 else {}
    if not is_system_field(fields[0]):
        found |= dict.fromkeys(("system", "system_prompt", "system_message"), 0)
    if "instruction" in fields:
        found |= dict.fromkeys(("input", "context"), len(fields) - 1)
    return {
        name: f"write `chat: [{', '.join([*fields[:at], name, *fields[at:]])}]`"
        if is_chat and at < len(fields) < 3 and not is_system_field(fields[0])
        else "join it to another field, as with a `template`"
        for name, at in found.items()
    }
