"""Chat labels equal the mask that `transformers` gives once the template has generation markers."""

import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

import headrace
from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing import messages
from headrace_server.ingest.tokenizing.chats import ChatRenderer
from headrace_server.ingest.tokenizing.messages import Chat, ChatError
from headrace_server.ingest.tokenizing.templates import ChatTemplate
from tests.ingest.support import (
    GPT2,
    SMOL,
    reference,
    refusal,
    sentences,
    served,
    served_by_id,
    write,
    write_csv,
    write_jsonl,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("known_tokenizers")

OPEN, CLOSE = "{% generation %}", "{% endgeneration %}"
# Written after the habits of well-known templates. « and » stand where the markers belong.
TEMPLATES = {
    "turns with heads": """
        {% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content | trim + '<|im_end|>\\n' }}»
        {% else %}{{ m.content | trim + '<|im_end|>\\n' }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    "no generation prompt": """
        {% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content + '<|im_end|>\\n' }}»
        {% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}""",
    "the system's text moves to the last question": """
        {{ bos_token }}{% for m in messages if m.role != 'system' %}
        {% if m.role == 'assistant' %}«{{ m.content + eos_token }}»{% else %}[INST]
        {% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}
        {{ m.content }}[/INST]{% endif %}{% endfor %}""",
    "one more token ends the chat": """
        {% for m in messages %}{{ '<|' + m.role + '|>\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content + '<|im_end|>\\n' }}{{ '<|endoftext|>' if loop.last else '' }}»
        {% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}""",
    "only the last turn thinks": """
        {% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«{{ '<think>\\n</think>\\n' if loop.last else '' }}
        {{ m.content + '<|im_end|>\\n' }}»
        {% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    "the prompt starts a thought": """
        {% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
        {% if m.role == 'assistant' %}«{{ m.content + '<|im_end|>' }}»{% else %}{{ m.content }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}""",
    "plain text": """
        {% for m in messages %}{% if m.role == 'assistant' %}ASSISTANT:«{{ ' ' + m.content + eos_token }}»
        {% else %}{{ m.role | upper + ': ' + m.content + ' ' }}{% endif %}{% endfor %}
        {% if add_generation_prompt %}ASSISTANT:{% endif %}""",
}
TEMPLATES = {name: re.sub(r"\n +", "", template) for name, template in TEMPLATES.items()}
WITH_TOOLS = TEMPLATES["turns with heads"].replace("«", "«{{ m.tool_calls | tojson if m.tool_calls else '' }}")
CHAT = {"input_ids": {"chat": "messages"}}


def random_chats(count, seed=0):
    chance, lines = random.Random(seed), iter(sentences(count * 8, seed=seed))
    roles = ([*["system"] * chance.randint(0, 1), *["user", "assistant"] * chance.randint(1, 3)] for _ in range(count))
    return [[{"role": role, "content": next(lines)} for role in own] for own in roles]


def turns(*contents):
    return [{"role": ["user", "assistant"][at % 2], "content": content} for at, content in enumerate(contents)]


# An answer may repeat its question, or name a role.
CHATS = [*random_chats(30), turns("yes", "yes", "yes", "yes"), turns("hi", "assistant"), turns("hi", "i", "", "ok")]


def messages_of(values):
    return messages.messages_of(values, "abc"[: len(values)])


def trained(template, chat, train_on="assistant"):
    """The text, and its trained parts."""
    text, spans, faults = ChatRenderer(ChatTemplate(template, {})).render(Chat(chat), ChatRecipe(train_on))
    assert not faults
    return text, [text[start:stop] for start, stop in spans]


def marked(template, opening=OPEN, closing=CLOSE):
    return template.replace("«", opening).replace("»", closing)


def smol_with_markers():
    """The model's own template, with markers around what follows the assistant's head."""
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{message['content'] + '<|im_end|>\n'}}"
    own = "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
    assert turn in reference(SMOL).chat_template
    return reference(SMOL).chat_template.replace(turn, own + OPEN + body + CLOSE + "{% else %}" + body + "{% endif %}")


def expected_row(chat, template, last=False, **arguments):
    made = reference(SMOL).apply_chat_template(
        chat, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **arguments
    )
    mask = "".join(map(str, made["assistant_masks"]))
    assert "1" in mask
    first = mask.rstrip("0").rfind("0") if last else 0
    labels = [each if mask[at] == "1" and at >= first else -100 for at, each in enumerate(made["input_ids"])]
    return {"input_ids": made["input_ids"], "labels": labels}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("chats") / "a.jsonl", [{"messages": chat} for chat in CHATS])


@pytest.mark.parametrize("train_on", ["assistant", "last"])
@pytest.mark.slow
def test_a_real_template_without_markers_gets_the_right_labels(train_on, chats):
    rows = served(chats, tokenizer=SMOL, columns={"input_ids": {"chat": "messages", "train_on": train_on}})
    assert [row["input_ids"] for row in rows] == reference(SMOL).apply_chat_template(CHATS)["input_ids"]
    assert rows == [expected_row(chat, smol_with_markers(), train_on == "last") for chat in CHATS]


@pytest.mark.parametrize("has_markers", [True, False], ids=["markers", "no markers"])
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.slow
def test_every_style_of_template_gets_the_right_labels(name, has_markers, chats, tmp_path):
    template = marked(TEMPLATES[name])
    file = write(tmp_path / "chat.jinja", template if has_markers else marked(TEMPLATES[name], "", ""))
    columns = CHAT | {"last_input_ids": {"chat": "messages", "train_on": "last"}}
    for row, chat in zip(served(chats, tokenizer=SMOL, chat_template=str(file), columns=columns), CHATS, strict=True):
        last = {f"last_{key}": value for key, value in expected_row(chat, template, last=True).items()}
        assert row == expected_row(chat, template) | last


def test_a_chat_is_the_same_however_it_is_stored(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, *turns("Why?", "[1, 2]")]
    share_gpt = [{"from": role, "value": m["content"]} for role, m in zip(["system", "human", "gpt"], chat)]
    parts = [{"role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]} for m in chat]
    stored = [
        (write_parquet(tmp_path / "a.parquet", {"m": [chat]}), "m"),
        (write_parquet(tmp_path / "b.parquet", {"m": [list(map(json.dumps, chat))]}), "m"),
        (write_csv(tmp_path / "a.csv", [{"m": json.dumps(chat)}]), "m"),
        (write_jsonl(tmp_path / "a.jsonl", [{"m": share_gpt}]), "m"),
        (write_jsonl(tmp_path / "b.jsonl", [{"m": parts}]), "m"),
        (write_jsonl(tmp_path / "c.jsonl", [{"q": chat[:2], "a": chat[2]}]), ["q", "a"]),
        (write_csv(tmp_path / "b.csv", [{key: m["content"] for key, m in zip("sqa", chat)}]), ["s", "q", "a"]),
    ]
    for path, fields in stored:
        rows = served(path, tokenizer=SMOL, columns={"input_ids": {"chat": fields}})
        assert rows == [expected_row(chat, smol_with_markers())], path


def test_tools_and_calls_of_them_are_rendered_and_their_results_have_no_labels(tmp_path):
    template = "{{ tools | tojson if tools else '' }}" + WITH_TOOLS
    tools = [{"type": "function", "function": {"name": "flow", "parameters": {"z": "<é>", "a": 1}}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "flow", "arguments": {"z": 1}}]}
    chat = [*turns("How fast?"), call, {"role": "tool", "content": "3 m/s"}, {"role": "assistant", "content": "Fast."}]
    stored = [m | {"content": m["content"] or None} for m in chat]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": stored, "tools": tools}, {"messages": turns("a", "b")}])
    file, columns = (
        write(tmp_path / "t.jinja", marked(template, "", "")),
        {"input_ids": {"chat": "messages", "tools": "tools"}},
    )
    assert served(path, tokenizer=SMOL, chat_template=str(file), columns=columns) == [
        expected_row(chat, marked(template), tools=tools),
        expected_row(turns("a", "b"), marked(template)),
    ]


def test_a_turn_of_weight_zero_has_no_labels_and_all_has_every_label(tmp_path):
    chat = turns("a", "b", "c", "d")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]}])
    write_jsonl(tmp_path / "b.jsonl", [{"messages": chat}])
    expected = expected_row(chat, smol_with_markers(), last=True)
    assert served(path, tokenizer=SMOL, columns=CHAT) == [expected]
    everything = served(path, tokenizer=SMOL, columns={"input_ids": {"chat": "messages", "train_on": "all"}})
    left_out = [each != -100 for each in expected_row(chat[:2], smol_with_markers())["labels"]]
    assert [each == -100 for each in everything[0]["labels"]] == left_out + [False] * (
        len(expected["labels"]) - len(left_out)
    )
    everything = served(
        path.with_name("b.jsonl"), tokenizer=SMOL, columns={"input_ids": {"chat": "messages", "train_on": "all"}}
    )
    assert everything[0]["labels"] == expected["input_ids"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (turns("only a question"), "has no turn of the assistant"),
        ([], "has no messages"),
        ("hello", "needs a list of messages"),
        ([{"speaker": "me", "content": "x"}], "give each message a `role` and a `content`"),
        (turns("a", {"b": 1}), "give each message text"),
        (turns(*"ab" * 1001), "above the limit of 2,000"),
    ],
)
def test_a_chat_with_nothing_to_train_on_is_placed_or_skipped(messages, complaint, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": each} for each in (CHATS[0], messages, CHATS[1])])
    message = refusal(path, tokenizer=SMOL, columns=CHAT)
    assert "line 2: column 'messages'" in message and complaint in message
    assert list(served_by_id(path, tokenizer=SMOL, columns=CHAT, on_error="skip")) == [0, 2]


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "the chat template leaves out"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", "the chat template leaves out"),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}{% generation %}{% endgeneration %}",
            "outside the turn that is trained",
        ),
        (
            "{{ raise_exception('Roles must alternate') }}",
            "line 1: column 'messages' is refused by the chat template (Roles",
        ),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", "the sandbox forbids"),
        ("{{ messages.append(1) }}", "the sandbox forbids"),
        ("{{ 'a' * 10000000 }}", "the sandbox forbids"),
    ],
)
def test_a_template_that_gives_no_sound_labels_is_refused(template, complaint, chats, tmp_path):
    file = write(tmp_path / "chat.jinja", template)
    assert complaint in refusal(chats, tokenizer=SMOL, chat_template=str(file), columns=CHAT)


def test_a_tokenizer_with_no_template_is_refused(chats):
    assert "has no chat template" in refusal(chats, tokenizer=GPT2, columns=CHAT)


@pytest.mark.parametrize(
    "cell",
    [
        str(turns("a", "b")[1:]),
        str(turns("a", "b")[1]),
        str([{"from": "gpt", "value": "it's"}]),
        "[{'content': 'a', 'role': 'user'}\n {'content': 'b', 'role': 'assistant'}]",  # from a numpy array
        json.dumps(turns("a", "b"))[:-3],
    ],
)
def test_messages_that_are_not_json_are_not_taken_for_text(cell, tmp_path):
    path = write_csv(tmp_path / "a.csv", [{"q": "Why?", "a": cell}])
    assert "looks like messages but is not JSON" in refusal(
        path, tokenizer=SMOL, columns={"input_ids": {"chat": ["q", "a"]}}
    )


def test_a_cell_holds_one_message_or_an_answer_that_is_code():
    assert messages_of(["a", json.dumps(turns("a", "b")[1])]) == turns("a", "b")
    for answer in "{'role': 'cook'}", '{"role": "cook"}', "[{'x': 1}]", "[]", "a":
        assert messages_of(["a", answer]) == turns("a", answer)


@pytest.mark.parametrize("prompt", ["a", "a\n", "c", turns("a"), turns("a", "b", "c")])
def test_an_answer_that_holds_its_prompt_is_refused(prompt):
    for system in [], [{"role": "system", "content": "Be brief."}]:
        with pytest.raises(ChatError, match="`chat: chosen`"):
            messages_of([prompt, [*system, *turns("a", "b", "c", "d")]])


def test_a_chat_may_go_on_with_the_same_question():
    assert messages_of([turns("a", "b"), turns("a", "c")]) == turns("a", "b", "a", "c")


@pytest.mark.parametrize("ending", ["", "\n", "<think>\n"])
def test_a_heading_that_a_template_always_adds_is_not_trained(ending):
    template = TEMPLATES["no generation prompt"] + "{{ '<|im_start|>assistant\\n' }}" + ending
    for own in marked(template), marked(template, "", ""):
        assert trained(own, turns("a", "b", "c", "d"))[1] == ["b<|im_end|>\n", "d<|im_end|>\n"]


def test_a_template_with_no_headings_is_not_taken_for_one_that_always_adds_them():
    assert trained("{% for m in messages %}{{ m.content }}</s>{% endfor %}", turns("a", "b")) == (
        "a</s>b</s>",
        ["b</s>"],
    )


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'x' | center(50000000) }}",
        "{{ 'x'.ljust(50000000) }}",
        "{{ '%50000000s' % 'x' }}",
        "{{ '%*s' | format(50000000, 'x') }}",
        "{{ '{:50000000}'.format('x') }}",
        "{{ ('x' * 9000) | replace('x', 'y' * 9000) }}",
        "{{ range(9000) | join('y' * 9000) }}",
        "{{ ('\\n' * 9000) | indent(9000, blank=true) }}",
        "{{ ['x' * 9000] * 9000 }}",
        "{% set n = namespace(s='x') %}{% for i in range(26) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(26) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{% set n = namespace(s=3) %}{% for i in range(26) %}{% set n.s = n.s * n.s %}{% endfor %}",
        "{% set s = 'x' * 9000 %}{% set t %}{% for i in range(9000) %}{{ s }}{% endfor %}{% endset %}",
        "{% for i in range(100000) %}{% for j in range(100) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(22) }}",
    ],
)
@pytest.mark.slow
def test_a_template_is_stopped_before_it_takes_much_memory_or_time(template):
    tracemalloc.start()
    try:
        with pytest.raises(headrace.errors.JobError, match="the sandbox forbids"):
            trained(template, turns("a", "b"), "all")
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_the_budget_admits_a_long_chat_and_a_template_that_works_hard():
    source = (
        "{% set n = namespace(s='') %}{% for m in messages %}{% for other in messages %}{% endfor %}"
        "{% set n.s = n.s ~ m.content %}{% endfor %}{{ n.s }}</s>"
    )
    assert trained(source, turns(*["x" * 4000] * 500), "all")[0] == "x" * 2_000_000 + "</s>"


def test_a_chat_past_the_size_limit_is_rendered_once(set_sizes, monkeypatch):
    template = ChatTemplate(marked(TEMPLATES["turns with heads"], "", ""), {})
    renderer, renders = ChatRenderer(template), []
    set_sizes(max_text_characters=100)
    monkeypatch.setattr(template, "render", lambda *given, real=template.render: renders.append(1) or real(*given))
    with pytest.raises(ChatError, match="characters, above the limit"):
        renderer.render(Chat(turns(*"abcdefgh")), ChatRecipe("assistant"))
    assert len(renders) == 1


def test_the_manual_s_job_for_chats_runs_as_written(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/chats.md").read_text()
    write(tmp_path / "job.yaml", manual.partition("```yaml\n")[2].partition("```")[0])
    for name, chat in zip(["train", "held_out"], CHATS):
        write_jsonl(tmp_path / f"data/{name}.jsonl", [{"messages": chat}])
    monkeypatch.chdir(tmp_path)
    with headrace.Loader("job.yaml") as loader:
        for steps, chat in zip([loader, loader.eval("held_out")], CHATS):
            assert next(iter(steps))[0]["labels"].tolist() == [expected_row(chat, smol_with_markers())["labels"]]
