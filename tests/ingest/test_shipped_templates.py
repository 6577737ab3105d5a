"""With every chat template that TRL ships, ids equal those of `transformers`, and labels equal TRL's."""

import re
from importlib import resources

import pytest

import headrace
from headrace_server.ingest.tokenizing.templates import FIXED_DATE
from tests.ingest.chat_support import byte_tokenizer, call, say, serve

pytestmark = pytest.mark.slow

FOLDER = resources.files("trl") / "chat_templates"
TEMPLATES = {path.name.removesuffix(".jinja"): path for path in FOLDER.iterdir() if path.name.endswith(".jinja")}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "gauge", "description": "Reads a depth", "parameters": SCHEMA}}]
TWO_TURNS = [say("user", "Rye?"), say("assistant", "Sold out."), say("user", "Spelt?"), say("assistant", "Plenty.")]
CALLING = [say("assistant", "", tool_calls=[call("gauge", {"at": "pond"})])]
RESULT = [say("tool", "214 cm", name="gauge", tool_call_id="call00001")]
ROWS = [
    {"messages": TWO_TURNS},
    {"messages": [say("system", "You keep a mill."), *TWO_TURNS[:2]]},
    {"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"reasoning_content": "Count the sacks."}]},
    {"messages": [TWO_TURNS[0], *CALLING, *RESULT, TWO_TURNS[1]], "tools": TOOLS},
]
WORDS = [
    ["Rye?", "Sold out.", "Spelt?", "Plenty."],
    ["You keep a mill.", "Rye?", "Sold out."],
    ["Rye?", "Count the sacks.", "Sold out."],
    ["Reads a depth", "pond", "214 cm", "Sold out."],
]
READ_ONLY_PARTS = "idefics", "smolvlm.", "smolvlm_training", "llava"
# The rows whose labels differ from those of TRL's variant, as docs/chats.md says.
DOCUMENTED = {("diffusion_gemma", 3), ("qwen3_5_nothink", 2)}
# These close no turn. TRL's variants of them train the next heading instead.
CLOSE_NO_TURN = re.compile(r"glm(?!.*_training)")


def by_transformers(template, reference, row):
    """The text, and the trained text if the template has markers."""
    tokenizer = reference.backend_tokenizer
    made = reference.apply_chat_template(
        row["messages"],
        row.get("tools"),
        chat_template=re.sub(r"strftime_now\((.*?)\)", lambda own: repr(FIXED_DATE.strftime(own[1][1:-1])), template),
        return_assistant_tokens_mask="endgeneration" in template,
    )
    trained = [each for each, mask in zip(made["input_ids"], made.get("assistant_masks", ())) if mask]
    return tokenizer.decode(made["input_ids"], False), tokenizer.decode(trained, False)


def in_parts(row):
    return row | {
        "messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in row["messages"]]
    }


def without_lead(labels):
    """Without markers, white space and an empty block of reasoning may fall on either side of a turn's start."""
    return re.sub(r"\s|<think></think>", "", labels)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_ids_and_labels(name, tmp_path):
    from transformers import PreTrainedTokenizerFast

    template = TEMPLATES[name].read_text()
    tokenizer = byte_tokenizer(*sorted(set(re.findall(r"<[|｜][^<>\s]+>|<\w+_of_\w+>", template))))  # noqa: RUF001
    rows = list(map(in_parts, ROWS)) if f"{name}.".startswith(READ_ONLY_PARTS) else ROWS
    column = {"chat": "messages"}
    if CLOSE_NO_TURN.match(name):
        with pytest.raises(headrace.DataError, match="no stop token"):
            serve(tmp_path, rows, column, template, tokenizer)
        column["accept"] = "open_turns"
    served, _ = serve(tmp_path, rows, column, template, tokenizer, on_error="skip")
    assert 0 in served
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    for number, row in enumerate(rows):
        try:
            text, labels = by_transformers(template, reference, row)
        except Exception:  # the template refuses the row, and Headrace may still find a spelling that it takes
            continue
        if number not in served:
            assert not all(word in (labels if "sacks" in word and labels else text) for word in WORDS[number]), number
            continue
        assert served[number][0] == text
        if labels:
            assert served[number][1] == labels
        elif (variant := TEMPLATES.get(f"{name}_training")) and (name, number) not in DOCUMENTED:
            other_text, labels = by_transformers(variant.read_text(), reference, row)
            assert other_text != text or without_lead(served[number][1]) == without_lead(labels)
