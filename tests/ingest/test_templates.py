"""Texts and chats that are made of several fields, and prompts for generation."""

import datetime
import json
import random
from decimal import Decimal

import pyarrow as pa
import pytest
import torch

import headrace
from tests.ingest.chat_support import PLAIN, TOKENIZER, WITH_TOOLS, save_tokenizer, say, serve
from tests.ingest.support import (
    BERT,
    GPT2,
    SMOL,
    column,
    reference,
    sentences,
    served,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)
from tests.ingest.test_shipped_templates import READ_ONLY_PARTS, TEMPLATES, TWO_TURNS

WRITERS = {"jsonl": write_jsonl, "csv": write_csv, "parquet": write_parquet, "arrow": write_arrow}
ALPACA = {"system": "Be brief.", "user": "{instruction}\n\n{input}", "assistant": "{output}"}


def texts(folder, rows, template, **keys):
    found, told = serve(folder, rows, {"template": template, **keys})
    assert not told
    return [whole for whole, _ in found.values()]


def prompts(folder, rows, chat, template=PLAIN, **keys):
    path = write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    columns = {"input_ids": {"chat": chat, "generation_prompt": True, **keys}}
    found = served(path, tokenizer=save_tokenizer(folder / "tokenizer", template), columns=columns)
    assert all(list(row) == ["input_ids"] for row in found)
    return [TOKENIZER.decode(row["input_ids"], False) for row in found]


@pytest.mark.slow
@pytest.mark.usefixtures("known_tokenizers")
@pytest.mark.parametrize("ending", WRITERS)
def test_a_template_gives_the_ids_of_the_formatted_text(ending, tmp_path):
    rows = [
        {"the question": a, "answer": b + " {answer} {{", "n": n}
        for n, (a, b) in enumerate(zip(sentences(40), sentences(40, seed=1)))
    ]
    path, tokenize = WRITERS[ending](tmp_path / f"a.{ending}", rows), reference(GPT2).encode
    parts = ["{{{n}}} Q: {the question}", "\nA:", " {answer}"]
    whole = [[*tokenize("".join(parts).format(**row)), 50256] for row in rows]
    for template in parts, "".join(parts):
        assert (
            column("input_ids", path, tokenizer=GPT2, columns={"input_ids": {"template": template, "eos": True}})
            == whole
        )
    columns = {"input_ids": {"template": parts, "eos": True, "train_on": "last"}}
    asked = [len(tokenize("".join(parts[:2]).format(**row))) for row in rows]
    expected = [{"input_ids": ids, "labels": [-100] * count + ids[count:]} for ids, count in zip(whole, asked)]
    assert served(path, tokenizer=GPT2, columns=columns) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("known_tokenizers")
def test_a_truncated_template_keeps_its_closing_token(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", rows := [{"a": text} for text in sentences(20)])
    found = column(
        "input_ids",
        path,
        tokenizer=BERT,
        columns={"input_ids": {"template": "on {a}"}},
        max_length=9,
        too_long="truncate",
    )
    assert found == reference(BERT)([f"on {row['a']}" for row in rows], truncation=True, max_length=9)["input_ids"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "arrow"])
def test_a_field_reaches_into_objects_and_lists(ending, tmp_path):
    rows = [{"a": {"text": ["x", "y"], "at": 3}, "turns": [{"said": "hi"}], "turns.1": "flat"}]
    path = WRITERS[ending](tmp_path / f"a.{ending}", rows)
    assert texts(tmp_path, path, "{a.text.1} {a.at} {turns.0.said} {turns.1}") == ["y 3 hi flat"]


def test_values_have_their_usual_spelling(tmp_path):
    table = {
        "a": pa.array([0.1], pa.float32()),
        "b": [Decimal("1.10")],
        "c": [datetime.date(2024, 5, 1)],
        "d": [b"\xc3\xa9"],
    }
    assert texts(tmp_path, write_parquet(tmp_path / "a.parquet", table), "{a} {b} {c} {d}") == ["0.1 1.10 2024-05-01 é"]
    assert texts(tmp_path, [{"a": 4.5}, {"a": -7}, {"a": "007"}, {"a": ""}], "a={a}") == [
        "a=4.5",
        "a=-7",
        "a=007",
        "a=",
    ]
    path = write_csv(tmp_path / "a.csv", [{"a": "1.10", "b": '["x", "y"]'}])
    assert texts(tmp_path, path, "{a} {b.1} {b}") == ['1.10 y ["x", "y"]']


@pytest.mark.parametrize(
    ("row", "field", "reason"),
    [
        ({}, "a", "it has no field 'a'"),
        ({"a": None}, "a", "no value for {a}; fill it in, or give the column `optional: [a]`"),
        ({"a": float("nan")}, "a", "no value for {a}"),
        ({"a": True}, "a", "holds True for {a}, which has no one spelling"),
        ({"a": ["x"]}, "a", "as in {a.0}"),
        ({"a": {"b": 1}}, "a", "as in {a.b}"),
        ({"a": []}, "a.0", "no value for {a.0}"),
        ({"a": "text"}, "a.0", "no value for {a.0}"),
        ({"a": "text"}, "a.upper", "it has no field 'a.upper'"),
        ({"a": ["text"]}, "a.0.upper", "no value for {a.0.upper}"),
    ],
)
def test_what_is_no_text_breaks_its_row(row, field, reason, tmp_path):
    good = "fine"
    for key in reversed(field.split(".")):
        good = [good] if key == "0" else {key: good}
    with pytest.raises(headrace.DataError, match="line 2") as caught:
        serve(tmp_path, [good, row, good], {"template": f"{{{field}}}"})
    assert reason in str(caught.value)
    assert list(serve(tmp_path, [good, row, good], {"template": f"{{{field}}}"}, on_error="skip")[0]) == [0, 2]


@pytest.mark.parametrize("ending", WRITERS)
def test_alpaca_rows_may_have_no_input(ending, tmp_path):
    rows = [{"instruction": "Add.", "input": own, "output": "3"} for own in ("1, 2", "", None)]
    path = WRITERS[ending](tmp_path / f"a.{ending}", rows)

    def expected(*questions):
        return {
            at: (f"(system)Be brief.<end>(user){own}<end>(assistant)3<end>", "3<end>")
            for at, own in enumerate(questions)
        }, []

    assert serve(tmp_path, path, {"chat": ALPACA}) == expected("Add.\n\n1, 2", "Add.\n\n", "Add.\n\n")
    in_parts = {"chat": ALPACA | {"user": ["{instruction}", "\n\nInput: {input}"]}, "optional": "input"}
    assert serve(tmp_path, path, in_parts) == expected("Add.\n\nInput: 1, 2", "Add.", "Add.")


def test_a_blank_system_turn_is_left_out_and_a_turn_that_looks_like_a_chat_stays_text(tmp_path):
    quoted = json.dumps([say("assistant", "x")])
    rows = [{"persona": "A miller.", "q": "Rye?", "a": "No."}, {"q": quoted, "a": quoted}]
    found, _ = serve(tmp_path, rows, {"chat": {"system": "{persona}", "user": "{q}", "assistant": "{a}"}})
    assert [whole for whole, _ in found.values()] == [
        "(system)A miller.<end>(user)Rye?<end>(assistant)No.<end>",
        f"(user){quoted}<end>(assistant){quoted}<end>",
    ]


def test_nothing_is_lost_in_silence(tmp_path):
    row = {"instruction": "Add.", "input": "1, 2", "output": "3"}
    with pytest.raises(headrace.DataError, match=r"loses the text 'Be brief\.'"):
        serve(tmp_path, [row], {"chat": ALPACA}, PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    blank = [row, row | {"output": " "}]
    for keys in (
        {"chat": ALPACA},
        {"chat": ALPACA | {"assistant": "A: {output}"}},
        {"template": ["{instruction}{input}", "A: {output}"], "train_on": "last", "eos": True},
    ):
        with pytest.raises(headrace.DataError, match=r"line 2.*accept: \[empty_turns\]"):
            serve(tmp_path, blank, keys)
        assert (
            "1 of 2 rows: column 'input_ids' has empty turns"
            in serve(tmp_path, blank, keys | {"accept": "empty_turns"})[1][0]
        )
    assert "double quotes" in serve(tmp_path, [row], {"template": r"{instruction}\n{input}"})[1][0]
    assert "write {input} in" in serve(tmp_path, [row], {"chat": ALPACA | {"user": "{instruction}"}})[1][0]
    assert "write {output} in" in serve(tmp_path, [row], {"chat": ALPACA | {"assistant": "output"}})[1][0]
    assert "no row has a value in the field 'input'" in serve(tmp_path, [row | {"input": None}], {"chat": ALPACA})[1][0]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        *(
            ({"template": text}, "names no field")
            for text in ("{}", "{a!r}", "{a:>9}", "{a[0]}", "{a", "a}", "{ a }", "{a.}")
        ),
        ({"template": '{"answer": "{a}"}'}, "{{ or }} for a brace"),
        ({"template": "{{ a }}"}, "single braces"),
        ({"template": {"a": None}}, "put it in quotes"),
        ({"template": "{a}", "text": "a"}, "keep one"),
        ({"template": "{a}", "train_on": "last"}, "several parts"),
        ({"template": "{a}{b}", "optional": "c"}, "lists 'c'"),
        ({"template": "{a}", "optional": "a"}, "every field"),
        (
            {"chat": {"user": "{a}", "asistant": "{b}"}},
            "input_ids.chat.asistant: unknown key; did you mean `assistant`?",
        ),
        ({"chat": {"assistant": "{b}"}}, "input_ids.chat.user: this key is required"),
        ({"chat": {"user": "{a}"}}, "set `generation_prompt: true`"),
        ({"chat": ALPACA, "generation_prompt": True}, "a prompt holds no answer"),
        ({"chat": "a", "generation_prompt": True, "eos": True}, "remove `eos`"),
        ({"text": "a", "generation_prompt": True}, "only with `chat`"),
    ],
)
def test_keys_without_a_meaning_are_refused(keys, reason):
    with pytest.raises(headrace.JobError) as caught:
        headrace.Job(
            sources={"a": {"path": "a", "tokenizer": "a", "columns": {"input_ids": keys}}}, batch={"max_rows": 1}
        )
    assert reason in str(caught.value)


def test_a_prompt_is_made_of_messages_or_of_text(tmp_path):
    asked, framed = "(user)Rye?<end>(assistant)", "(system)Hi.<end>(user)Rye?<end>(assistant)"
    values = ["Rye?", [say("user", "Rye?")], json.dumps([{"from": "human", "value": "Rye?"}])]
    assert prompts(tmp_path, [{"prompt": own} for own in values], "prompt") == [asked] * 3
    assert prompts(tmp_path, write(tmp_path / "a.txt", "Rye?\n"), "text") == [asked]
    rows = [{"system": system, "q": own} for own in values for system in ("Hi.", None)]
    assert prompts(tmp_path, rows, ["system", "q"]) == [framed, asked] * 3
    assert prompts(tmp_path, rows[:2], {"system": "{system}", "user": "{q}"}) == [framed, asked]
    rows = [{"instruction": "Hi.", "input": "Rye?"}, {"instruction": "Rye?"}]
    assert prompts(tmp_path, rows, ["instruction", "input"]) == [framed, asked]
    assert prompts(tmp_path, [{"q": "Rye?"}], "q", PLAIN.partition("{{ '(assistant)'")[0]) == [asked]
    earlier = [say("user", "A"), say("assistant", "B", reasoning_content="dropped"), say("user", "C")]
    assert prompts(tmp_path, [{"q": earlier}], "q", WITH_TOOLS) == [
        "(user)A<end>(assistant)B<end>(user)C<end>(assistant)"
    ]


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_a_prompt_never_gives_its_answer_away(stored, tmp_path):
    rows = [{"q": stored(TWO_TURNS[:2])}]
    with pytest.raises(headrace.DataError, match="ends with the assistant's turn"):
        prompts(tmp_path, rows, "q")
    with pytest.warns(headrace.HeadraceWarning, match="lost messages"):
        assert prompts(tmp_path, rows, "q", accept="lost_messages") == ["(user)Rye?<end>(assistant)"]
    for empty in "", None, []:
        with pytest.raises(headrace.DataError, match="line 1"):
            prompts(tmp_path, [{"q": empty}], "q")


@pytest.mark.slow
def test_prompts_equal_those_of_transformers_for_many_families(tmp_path):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    chats, differing = [TWO_TURNS[:1], TWO_TURNS[:3]], []
    for name, path in sorted(TEMPLATES.items())[::8]:
        if not path.name.startswith(READ_ONLY_PARTS) and "strftime_now" not in (template := path.read_text()):
            expected = theirs.apply_chat_template(
                chats, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            differing += [name] * (prompts(tmp_path / name, [{"q": own} for own in chats], "q", template) != expected)
    assert not differing


def test_prompts_get_no_labels_in_a_job_that_trains(tmp_path, address):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "Rye?" * (1 + row), "a": "No."} for row in range(5)])
    source = {"path": path, "tokenizer": save_tokenizer(tmp_path / "tokenizer", PLAIN)}
    prompt = {"chat": "q", "generation_prompt": True, "side": "left"}
    both = source | {"columns": {"input_ids": {"chat": ["q", "a"]}, "prompt_input_ids": prompt}}
    asked = source | {"columns": {"input_ids": prompt}}
    job = {"sources": {"a": both}, "eval": {"asked": asked}, "loss": "causal", "batch": {"max_rows": 8}}
    with headrace.Loader(job, server=address) as loader:
        ((trained,),), ((held,),) = loader, loader.eval("asked")
    assert [name for name in trained if "labels" in name] == ["labels"] and trained.targets == 5 * len("No.$")
    assert list(held) == ["input_ids", "attention_mask", "position_ids"] and held.targets == 5
    for change, reason in [
        ({"sources": {"a": asked}}, "has no labels for `loss: causal`"),
        ({"sources": {"a": asked | {"too_long": "truncate"}}}, "would take the assistant's heading"),
        (
            {
                "sources": {"a": source | {"columns": {"input_ids": prompt | {"side": None}}}},
                "eval": {},
                "batch": {"max_tokens": 99, "layout": "packed"},
            },
            "packed prompts",
        ),
    ]:
        with pytest.raises(headrace.JobError, match=reason), headrace.Loader(job | change, server=address) as loader:
            len(loader)


@pytest.mark.slow
@pytest.mark.usefixtures("known_tokenizers")
def test_a_batch_of_prompts_generates_what_each_would_alone(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = (
        GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, n_positions=256, initializer_range=1.0))
        .double()
        .eval()
    )
    questions = random.Random(0).sample(sentences(9), 5)
    columns = {"input_ids": {"chat": "q", "generation_prompt": True, "side": "left"}}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"q": own} for own in questions]), "tokenizer": SMOL}
    with headrace.Loader({"sources": {"a": source | {"columns": columns}}, "batch": {"max_rows": 8}}) as loader:
        ((batch,),) = loader
    for row, made in zip(batch.row_ids, model.generate(**batch, max_new_tokens=6)[:, -6:]):
        alone = reference(SMOL).apply_chat_template(
            [say("user", questions[row])], add_generation_prompt=True, return_tensors="pt"
        )
        assert made.tolist() == model.generate(**alone, max_new_tokens=6)[0, -6:].tolist()
