"""What a row holds reaches the model, or the row is broken and its message says what would be lost."""

import json
import random

import pyarrow as pa
import pytest

import headrace
from tests.ingest.chat_support import OPEN, PLAIN, TOKENIZER, WITH_TOOLS, call, say, serve
from tests.ingest.support import write_csv, write_jsonl, write_parquet

CHAT = {"chat": "messages"}
ASK, REPLY = say("user", "Rye?"), say("assistant", "Sold out.")
TOOL = {"type": "function", "function": {"name": "gauge", "parameters": {"at": "string"}}}
PARTS_ONLY = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
FIRST_PART = PLAIN.replace("m.content", "m.content[0].text")
STRINGS_ONLY = PLAIN.replace("m.content", "m.content if m.content is string")
SKIPS_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
CUTS_REASONING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
MARKED = PLAIN.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<end>",
)


def one(folder, row, column=CHAT, template=PLAIN):
    """A row's whole text and trained text, which come with no warning."""
    rows, told = serve(folder, [row if isinstance(row, dict) else {"messages": row}], column, template)
    assert told == []
    return rows[0]


@pytest.mark.parametrize("template", [PLAIN, PARTS_ONLY, FIRST_PART, STRINGS_ONLY, MARKED])
@pytest.mark.parametrize(
    "content",
    [
        "Sold out.",
        [{"type": "text", "text": "Sold out."}],
        [{"type": "text", "text": "Sold "}, {"type": "text", "text": "out."}],
        [{"type": "text", "value": "Sold out."}],
        [{"type": "output_text", "text": "Sold out."}],
        ["Sold ", "out."],
        "Sold out.<end><end>",
        "Sold out.</s>\n",
    ],
    ids=str,
)
@pytest.mark.slow
def test_content_reaches_a_template_in_a_form_that_it_reads(content, template, tmp_path):
    chat = [ASK, say("assistant", content)]
    assert one(tmp_path, chat, template=template) == ("(user)Rye?<end>(assistant)Sold out.<end>", "Sold out.<end>")


@pytest.mark.parametrize(
    "template",
    [WITH_TOOLS, WITH_TOOLS.replace(" | tojson }}{% endfor %}", " + '' }}{% endfor %}")],
    ids=["wants objects", "wants strings"],
)
@pytest.mark.parametrize(
    "calling",
    [
        say("assistant", tool_calls=[call("gauge", {"at": "pond"})]),
        say("assistant", "", tool_calls=[call("gauge", '{"at": "pond"}')]),
        say("assistant", tool_calls=json.dumps([call("gauge", {"at": "pond"})])),
        say("assistant", tool_calls=[{"name": "gauge", "arguments": {"at": "pond"}}]),
        say("assistant", tool_calls=[{"name": "gauge", "args": {"at": "pond"}}]),
        say("assistant", function_call={"name": "gauge", "arguments": '{"at": "pond"}'}),
        {"from": "function_call", "value": '{"name": "gauge", "arguments": {"at": "pond"}}'},
        {"from": "function_call", "value": '[{"name": "gauge", "arguments": {"at": "pond"}}]'},
    ],
    ids=range(8),
)
def test_a_tool_call_is_the_same_however_it_is_stored(calling, template, tmp_path):
    text, trained = one(tmp_path, [ASK, calling, {"from": "observation", "value": "214"}, REPLY], template=template)
    assert trained == '!gauge{"at": "pond"}<end>Sold out.<end>' and "(tool)214<end>" in text


def test_arguments_stored_as_json_are_not_printed_as_python(tmp_path):
    chat = [ASK, say("assistant", tool_calls=[call("gauge", '{"deep": true}')])]
    template = WITH_TOOLS.replace("arguments | tojson", "arguments")
    assert one(tmp_path, chat, template=template)[1] == '!gauge{"deep": true}<end>'


def test_arrow_s_json_and_map_types_are_objects(tmp_path):
    def tools_type(leaf):
        return pa.list_(pa.struct({"name": pa.string(), "json": leaf, "map": pa.map_(pa.string(), pa.int8())}))

    tools = pa.array([[{"name": "gauge", "json": '{"a":null}', "map": [("b", 1)]}]], tools_type(pa.string()))
    path = write_parquet(
        tmp_path / "a.parquet", {"messages": [[ASK, REPLY]], "tools": tools.cast(tools_type(pa.json_()))}
    )
    assert serve(tmp_path, path, CHAT | {"tools": "tools"}, WITH_TOOLS)[0][0][0].startswith(
        '[{"name": "gauge", "json": {"a": null}, "map": {"b": 1}}]'
    )


def test_the_fields_that_trl_reads_by_itself_reach_the_template(tmp_path):
    row = {"messages": [ASK, REPLY], "tools": json.dumps([TOOL]), "chat_template_kwargs": {"mood": "calm"}}
    assert one(tmp_path, row, template="{{ mood }}" + WITH_TOOLS)[0].startswith("calm" + json.dumps([TOOL]))
    for tools in [{"name": "hammer"}], [TOOL]:  # no schemas, and schemas that the system's turn spells out
        row = {"messages": [say("system", json.dumps(TOOL)), ASK, REPLY], "tools": tools}
        assert one(tmp_path, row, template=WITH_TOOLS)[0].startswith("(system)")


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["no markers", "markers"])
@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"loss_weight": 0.0}, {"mask": 0}, {"loss_mask": "0"}, {"train": False}, {"masked": True}]
)
def test_a_turn_that_its_file_leaves_out_is_not_trained(switch, template, tmp_path):
    wrong = say("assistant", "48", **switch)
    assert one(tmp_path, [ASK, wrong, ASK, REPLY, ASK, wrong], template=template)[1] == "Sold out.<end>"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Name one.", "input": "", "output": "Rye."}, "(user)Name one.<end>"),
        ({"instruction": "Name one.", "input": None, "output": "Rye."}, "(user)Name one.<end>"),
        ({"instruction": "Name one.", "input": "grain", "output": "Rye."}, "(system)Name one.<end>(user)grain<end>"),
        ({"system": None, "ask": "Name one.", "reply": "Rye."}, "(user)Name one.<end>"),
        ({"System_Prompt": "Be kind.", "turns": [ASK, say("gpt", "Rye.")]}, "(system)Be kind.<end>(user)Rye?<end>"),
        ({"system": "", "turns": json.dumps([ASK, say("gpt", "Rye.")])}, "(user)Rye?<end>"),
        (
            {"system": "Hm.", "turns": [say("system", "Hm."), ASK, say("gpt", "Rye.")]},
            "(system)Hm.<end>(user)Rye?<end>",
        ),
        ({"instruction": "Name one.", "input": float("nan"), "output": "Rye."}, "(user)Name one.<end>"),
        ({"ask": json.dumps(ASK), "reply": "Rye."}, f"(user){json.dumps(ASK)}<end>"),
        ({"ask": 12, "reply": "Rye."}, "(user)12<end>"),
        ({"ask": json.dumps([ASK, REPLY]), "reply": "Rye."}, f"(user){json.dumps([ASK, REPLY])}<end>"),
    ],
)
def test_fields_become_the_turns_that_their_author_meant(row, expected, tmp_path):
    assert serve(tmp_path, [row], {"chat": list(row)})[0][0] == (expected + "(assistant)Rye.<end>", "Rye.<end>")


@pytest.mark.parametrize(
    "answer",
    [
        12,
        '[{"role": "miller"}]',
        '{"role": "miller", "content": "x"}',
        '{"from": "a", "value": 1}',
        json.dumps([ASK, REPLY]),
    ],
)
@pytest.mark.parametrize("write", [write_jsonl, write_csv, write_parquet])
def test_an_answer_that_is_json_or_a_number_is_trained_as_typed(answer, write, tmp_path):
    path = write(tmp_path / f"a.{write.__name__[6:]}", [{"ask": "In JSON?", "reply": answer}])
    assert serve(tmp_path, path, {"chat": ["ask", "reply"]})[0][0][1] == f"{answer}<end>"


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_a_system_field_may_be_missing_and_one_that_is_never_there_is_pointed_out(write, tmp_path):
    ending, row = write.__name__[6:], {"ask": "Rye?", "reply": "No."}
    paths = [write(tmp_path / f"a.{ending}", [row | {"system": "Hm."}]), write(tmp_path / f"b.{ending}", [row])]
    rows, told = serve(tmp_path, tuple(paths), {"chat": ["system", "ask", "reply"]})
    assert [text.startswith("(system)Hm.") for text, _ in rows.values()] == [True, False] and told == []
    assert (
        "no row has a value in the field 'sytem'"
        in serve(tmp_path, paths[0], {"chat": ["sytem", "ask", "reply"]})[1][-1]
    )


@pytest.mark.parametrize(
    ("row", "column", "advice"),
    [
        ({"system": "Hm.", "turns": [ASK, REPLY]}, {"chat": "turns"}, "write `chat: [system, turns]`"),
        ({"instruction": "a", "input": "b", "c": "d"}, {"chat": ["instruction", "c"]}, "[instruction, input, c]"),
        ({"a": "b", "c": "d"}, {"text": ["a", "c"], "train_on": "last"}, "set `eos: true`"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, {}, "store it as `completion_mask`"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, {}, "add it to `columns`"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, None, "store them unshifted"),
        (
            {"instruction": "a", "input": "b", "c": "d"},
            {"text": ["instruction", "c"], "train_on": "last", "eos": True},
            "'input'",
        ),
        ({"m": [ASK, say("critic", "Hm."), REPLY]}, {"chat": "m"}, "rename it"),
    ],
)
def test_a_job_that_probably_forgot_something_is_told(row, column, advice, tmp_path):
    (warning,) = serve(tmp_path, [row], column)[1]
    assert "in 1 of 1 rows" in warning and advice in warning


def test_a_template_that_was_written_for_another_tokenizer_is_pointed_out(tmp_path):
    for template, advice in (PLAIN.replace("<end>", "<eot>"), "no one token"), ("<s>{{ bos_token }}" + PLAIN, "twice"):
        assert advice in serve(tmp_path, [{"messages": [ASK, REPLY]}], CHAT, template)[1][0]


FAULTS = [
    ("lost_messages", SKIPS_SYSTEM, [say("system", "e"), ASK, REPLY], "loses the text 'e' of message 0 (system)"),
    ("lost_messages", WITH_TOOLS, [ASK, say("critic", "Rye?"), REPLY], "message 1 (critic)"),
    ("lost_messages", CUTS_REASONING, [say("user", "What is </think>?"), REPLY], "message 0 (user)"),
    ("lost_reasoning", CUTS_REASONING, [ASK, say("assistant", "<think>Look.</think>No.")], "reasoning 'Look.'"),
    ("lost_reasoning", PLAIN, [ASK, say("assistant", "No.", thinking="Look.")], "reasoning 'Look.'"),
    (
        "lost_tool_calls",
        PLAIN,
        [say("user", "gauge"), say("assistant", "Ok", tool_calls=[call("gauge", {})])],
        "'gauge'",
    ),
    (
        "lost_tool_calls",
        WITH_TOOLS.replace(".arguments", ".name"),
        [ASK, REPLY | {"tool_calls": [call("f", {"a": 1})]}],
        "'a'",
    ),
    ("lost_tools", PLAIN, {"messages": [say("user", "gauge"), REPLY], "tools": [TOOL]}, "loses the tool 'gauge'"),
    ("empty_turns", PLAIN, [ASK, say("assistant", " "), ASK, REPLY], "nothing to train on in message 1"),
    ("empty_turns", PLAIN, [say("system", "Hm."), say("user", ""), REPLY], "a user who says nothing"),
    ("open_turns", OPEN, [ASK, REPLY], "set `eos: true`"),
    ("turn_weights", PLAIN, [ASK, REPLY | {"weight": 0.5}], "a weight other than 0 or 1"),
    ("turn_weights", PLAIN, [ASK, REPLY | {"mask": [0, 1]}], "a weight other than 0 or 1"),
    ("empty_turns", PLAIN, [say("system", "Hm."), REPLY], "a user who says nothing"),
    ("lost_reasoning", WITH_TOOLS, [ASK, REPLY | {"thought": "Look."}, ASK], "reasoning 'Look.'"),
    ("lost_tool_calls", WITH_TOOLS, [ASK, REPLY | {"function_calls": "gauge()"}], "'gauge()'"),
    ("lost_tools", PLAIN, {"messages": [say("system", "Use 'gauge'."), ASK, REPLY], "functions": [TOOL]}, "'gauge'"),
]


@pytest.mark.parametrize(("kind", "template", "row", "complaint"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_loss_breaks_the_row_unless_the_job_accepts_it(kind, template, row, complaint, tmp_path):
    rows = [row if isinstance(row, dict) else {"messages": row}]
    with pytest.raises(headrace.DataError) as caught:
        serve(tmp_path, rows, CHAT, template)
    assert all(part in str(caught.value) for part in ("rows.jsonl, line 1", complaint, f"`accept: [{kind}]`"))
    served, told = serve(tmp_path, rows, CHAT | {"accept": kind}, template)
    assert list(served) == [0] and f"in 1 of 1 rows: column 'input_ids' has {kind.replace('_', ' ')}" in " ".join(told)


@pytest.mark.parametrize(
    ("row", "column", "complaint"),
    [
        ({"m": [say("user", [{"type": "image", "url": "a.png"}]), REPLY]}, {"chat": "m"}, "which holds no text"),
        ({"m": [ASK, {"from": "function_call", "value": "gauge()"}]}, {"chat": "m"}, "write it as JSON"),
        ({"persona": "A miller.", "m": [ASK, REPLY]}, {"chat": ["persona", "m"]}, "call its field `system`"),
        ({"a": "b", "c": " "}, {"text": ["a", "c"], "train_on": "last"}, "has an empty completion"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, {}, "has 1 values for 2 tokens"),
        ({"input_ids": [1, 2], "completion_mask": [1, 2]}, {}, "write 0 or 1"),
    ],
)
def test_a_row_with_no_one_meaning_is_broken(row, column, complaint, tmp_path):
    with pytest.raises(headrace.DataError, match=complaint):
        serve(tmp_path, [row], column)


def test_other_spellings_are_served_rightly(tmp_path):
    row = {"question": "Rye?", "Complex_CoT": "Look.", "answer": "No."}
    assert one(tmp_path, row, {"chat": list(row)}, WITH_TOOLS)[1] == "<think>Look.</think>No.<end>"
    results = [say("tool"), say("tool", [{"type": "text", "text": "a", "url": "b"}])]
    text = one(tmp_path, [say("developer", "Hm."), ASK, *results, REPLY], template=WITH_TOOLS)[0]
    assert text.startswith("(system)Hm.<end>(user)Rye?<end>(tool)<end>") and '"url": "b"' in text
    row = {"messages": [ASK, REPLY], "tools": [TOOL["function"]]}
    assert one(tmp_path, row, template="{{ tools[0].function.name if tools }}" + PLAIN)[0].startswith("gauge")
    assert one(tmp_path, {"a": "<s>b</s>\n"}, {"text": "a", "prefix": "<s>", "eos": True})[0] == "<s>b</s>\n"


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_a_row_that_lacks_its_mask_is_broken_wherever_it_lies(write, tmp_path, small_pieces):
    rows = [{"input_ids": [1, 2], "completion_mask": [0, 1] if at < 3 else None} for at in range(300)]
    assert list(serve(tmp_path, write(tmp_path / f"a.{write.__name__[6:]}", rows), {}, on_error="skip")[0]) == [0, 1, 2]


def test_each_turn_is_trained_through_its_own_stop_token(tmp_path):
    template = PLAIN.replace("<end>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}")
    assert one(tmp_path, [ASK, REPLY] * 2, template=template)[1] == "Sold out.<end>Sold out.</s>"


def test_reasoning_is_trained_where_the_prompt_has_an_empty_block_for_it(tmp_path):
    template = WITH_TOOLS.replace("'(assistant)' if", "'(assistant)<think></think>' if")
    template = template.replace("if m.reasoning_content and loop.last", "if m.role == 'assistant' and loop.last")
    template = template.replace("+ m.reasoning_content +", "~ m.reasoning_content ~")
    assert one(tmp_path, [ASK, REPLY | {"reasoning": "Look."}], template=template)[1] == "Look.</think>Sold out.<end>"


def test_eos_closes_the_turns_that_a_template_leaves_open_and_the_row(tmp_path):
    chat, column = [ASK, REPLY | {"weight": 0}, ASK, REPLY], CHAT | {"eos": True}
    turn = "(user)Rye?\n(assistant)Sold out.\n</s>"
    assert one(tmp_path, chat, column, OPEN) == (turn * 2, "Sold out.\n</s>")
    assert one(tmp_path, [ASK, REPLY] * 2, column | {"train_on": "all"}, OPEN) == (turn * 2, turn * 2)
    assert one(tmp_path, [ASK, REPLY] * 2, column)[1] == "Sold out.<end>Sold out.<end></s>"
    assert one(tmp_path, chat, column, PLAIN.replace("<end>", "</s>"))[1] == "Sold out.</s>"


@pytest.mark.parametrize("column", [None, {}, {"from": "input_ids"}], ids=["no columns", "named", "from"])
@pytest.mark.parametrize("write", [write_jsonl, write_csv, write_parquet])
def test_stored_masks_decide_the_labels_unless_the_job_trains_on_all(column, write, tmp_path):
    ids = TOKENIZER.encode("2+2=4!").ids
    row = {"input_ids": ids, "completion_mask": [0, 0, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1, 1]}
    path = write(tmp_path / f"a.{write.__name__[6:]}", [row])
    assert serve(tmp_path, path, column) == ({0: ("2+2=4!", "4!")}, [])
    assert serve(tmp_path, path, {"train_on": "all"}) == ({0: ("2+2=4!", "2+2=4!")}, [])


def random_chat(chance, word):
    """A row, the words that must reach the text, and those that must and must not be trained."""

    def content(words):
        parts = [{"type": "text", chance.choice(["text", "text", "value"]): each} for each in words]
        return chance.choice(["".join(words), parts])

    messages, kept, trained, untrained = [], [], [], []
    roles = chance.choice([[], [], ["system"], ["developer"]])
    for _ in range(chance.randint(1, 3)):
        roles += [
            chance.choice(["user", "Human"]),
            *chance.choice([[], [], [], ["call", "tool"], ["critic"]]),
            "assistant",
        ]
    for at, role in enumerate(roles):
        words, on = [word() for _ in range(chance.randint(1, 2))], role in ("assistant", "call")
        if role == "call":
            arguments = {"at": words[-1]}
            spelt = call(words[0], chance.choice([arguments, json.dumps(arguments)]))
            shared = {"from": "function_call", "value": json.dumps(spelt["function"])}
            messages.append(chance.choice([say("assistant", chance.choice([None, ""]), tool_calls=[spelt]), shared]))
        else:
            messages.append(say(chance.choice([role, "observation"]) if role == "tool" else role, content(words)))
        if role == "assistant" and chance.random() < 0.3:
            messages[-1][chance.choice(["reasoning_content", "thinking"])] = thought = word()
            words += [thought] * (at == len(roles) - 1)
        if role == "assistant" and at < len(roles) - 1 and chance.random() < 0.3:
            messages[-1]["weight"], on = 0, False
        kept += words
        (trained if on else untrained).extend(words)
    tools = [
        {
            "type": "function",
            "function": {"name": word(), "description": "", "parameters": {"type": "object", "properties": {}}},
        }
    ]
    tools = tools * ("call" in roles and chance.random() < 0.7)
    return (
        {"messages": messages, "tools": tools},
        kept + [each["function"]["name"] for each in tools],
        trained,
        untrained,
    )


def shipped(name):
    from importlib import resources

    return (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()


OWN = {"plain": PLAIN, "tools": WITH_TOOLS, "parts": PARTS_ONLY, "no system": SKIPS_SYSTEM, "marked": MARKED}
SHIPPED = [
    "qwen3",
    "qwen3_training",
    "qwen2_5",
    "llama3_1",
    "gptoss",
    "gemma3",
    "deepseekv3",
    "smolvlm",
    "phi3_training",
]


@pytest.mark.parametrize("name", [*OWN, *SHIPPED])
@pytest.mark.slow
def test_a_random_chat_is_conserved_or_refused(name, tmp_path):
    chance, numbers = random.Random(name), iter(range(10**6))
    chats = [random_chat(chance, lambda: f"w{next(numbers)}x") for _ in range(80)]
    rows, _ = serve(tmp_path, [row for row, *_ in chats], CHAT, OWN.get(name) or shipped(name), on_error="skip")
    assert len(rows) >= 8
    for row, (text, labels) in rows.items():
        _, kept, trained, untrained = chats[row]
        assert [word for word in kept if word not in text] == []
        assert [word for word in trained if word not in labels] == [word for word in untrained if word in labels] == []
        assert labels.rstrip().endswith(">") and "'type'" not in text and '\\"' not in text
    for row in set(range(len(chats))) - rows.keys():  # a chat that any template can hold is never refused
        messages = chats[row][0]["messages"]
        assert any(
            each.get("role") not in ("user", "Human", "assistant") or each.keys() - {"role", "content", "weight"}
            for each in messages
        )
