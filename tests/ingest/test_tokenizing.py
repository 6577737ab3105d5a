"""Token ids equal those of `transformers`."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import headrace
from headrace.job import Source
from headrace_server.ingest.files import Roots
from headrace_server.ingest.listing import list_source
from headrace_server.ingest.tokenizing import decoder_of, find_vocabulary, loading
from headrace_server.storage.cache import Cache
from tests.ingest.support import (
    BERT,
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    column,
    contents_of,
    job_of,
    reference,
    refusal,
    rows_in,
    sentences,
    served,
    served_by_id,
    write,
    write_csv,
    write_jsonl,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("known_tokenizers")

FIRST = [*sentences(60), " leading space", "two\n\nlines\t", "007", "2024-05-01", "1.50", "NA", "</s> [SEP] <|im_end|>"]
FIRST += [f"a {'-' * length} rule" for length in range(1, 60, 3)]  # many ways to cut, all with the same score
SECOND = sentences(len(FIRST), seed=1)
ROWS = [{"a": a, "b": b} for a, b in zip(FIRST, SECOND)]
TEXT = {"input_ids": {"text": "a"}}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("texts") / "a.jsonl", ROWS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    reference(BERT).save_pretrained(saved := tmp_path_factory.mktemp("bert"))
    return saved


@pytest.mark.parametrize("name", [GPT2, BERT, T5, ROBERTA, SMOL])
@pytest.mark.slow
def test_texts_pairs_and_padding_equal_transformers(name, texts):
    tokenizer = reference(name)
    columns = {
        "input_ids": {"text": "a"},
        "pair_input_ids": {"text": ["a", "b"]},
        "bare": {"text": "a", "special_tokens": False},
    }
    rows, pairs = served(texts, tokenizer=name, columns=columns), tokenizer(FIRST, SECOND)
    assert [row["input_ids"] for row in rows] == tokenizer(FIRST)["input_ids"]
    assert [row["bare"] for row in rows] == tokenizer(FIRST, add_special_tokens=False)["input_ids"]
    assert [row["pair_input_ids"] for row in rows] == pairs["input_ids"]
    assert [row.get("pair_token_type_ids") for row in rows] == pairs.get("token_type_ids", [None] * len(rows))
    with headrace.Loader(job_of(texts, tokenizer=name, columns=columns)) as loader:
        batch = loader.step(0)[0]
    assert set(batch["input_ids"][batch["attention_mask"] == 0].tolist()) == {tokenizer.pad_token_id or 0}


@pytest.mark.parametrize("name", [GPT2, T5, ROBERTA])
def test_eos_ends_each_text_once(name, texts):
    tokenizer = reference(name)
    expected = [ids + [tokenizer.eos_token_id] * (name == GPT2) for ids in tokenizer(FIRST)["input_ids"]]
    assert column("input_ids", texts, tokenizer=name, columns={"input_ids": {"text": "a", "eos": True}}) == expected


@pytest.mark.parametrize("name", [BERT, GPT2])
def test_truncation_equals_transformers_and_keeps_closing_tokens(name, texts):
    fields, arguments = (["a", "b"], (FIRST, SECOND)) if name == BERT else ("a", (FIRST,))
    source = {"tokenizer": name, "columns": {"input_ids": {"text": fields}}, "max_length": 16, "too_long": "truncate"}
    assert (
        column("input_ids", texts, **source) == reference(name)(*arguments, truncation=True, max_length=16)["input_ids"]
    )
    if name == BERT:
        long = sum(len(ids) > 16 for ids in reference(name)(*arguments)["input_ids"])
        assert contents_of(texts, **source).truncated == long > 0


def test_columns_that_tokenizing_makes_may_be_listed(texts):
    pair = {"input_ids": {"text": ["a", "b"]}}
    listed = pair | {"attention_mask": None, "token_type_ids": {"pad": 1}}
    assert served(texts, tokenizer=BERT, columns=listed) == served(texts, tokenizer=BERT, columns=pair)


def test_where_transformers_rebuilds_a_tokenizer_the_file_counts_and_a_saved_copy_gives_its_ids(tmp_path):
    """Version 5 drops SmolLM2's splitting of digits, which changes the white space before a number."""
    from transformers import PreTrainedTokenizerFast

    text = "Steps:\n\n1. Open the  2 gates"
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": text}])
    as_published = PreTrainedTokenizerFast.from_pretrained(SMOL).encode(text)
    assert column("input_ids", path, tokenizer=SMOL, columns=TEXT) == [as_published]
    reference(SMOL).save_pretrained(tmp_path / "saved")
    assert column("input_ids", path, tokenizer=str(tmp_path / "saved"), columns=TEXT) == [reference(SMOL).encode(text)]


@pytest.mark.parametrize("name", [GPT2, T5, SMOL])
@pytest.mark.slow
def test_a_prompt_and_its_completion_get_the_ids_of_the_joined_text_and_trl_s_labels(name, tmp_path):
    from trl.data_utils import common_prefix_length

    pairs = [("The sky is ", "blue"), ("Answer:\n", "\nYes"), ("un", "believable"), ("1", "2"), ("Q:", " A"), ("", "a")]
    pairs += zip(FIRST[:60], SECOND)
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": a, "b": b} for a, b in pairs])
    reference(name).save_pretrained(tmp_path / "saved")
    tokenizer, columns = reference(name), {"input_ids": {"text": ["a", "b"], "train_on": "last", "eos": True}}
    for row, (a, b) in zip(served(path, tokenizer=str(tmp_path / "saved"), columns=columns), pairs, strict=True):
        ids = tokenizer.encode(a + b + tokenizer.eos_token * (name != T5))
        prompt = common_prefix_length(tokenizer.encode(a), ids)
        assert row == {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


@pytest.mark.parametrize("name", [GPT2, BERT, T5, ROBERTA])
def test_a_text_that_has_its_start_and_end_tokens_already_gets_them_once(name, tmp_path):
    tokenizer, eos = reference(name), name != BERT
    ids = tokenizer.encode("a mill") + [tokenizer.eos_token_id] * (name == GPT2)
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "a mill"}, {"a": tokenizer.decode(ids)}, {"a": ""}])
    empty = tokenizer.encode("") or [tokenizer.eos_token_id]
    assert column("input_ids", path, tokenizer=name, columns={"input_ids": {"text": "a", "eos": eos}}) == [
        ids,
        ids,
        empty,
    ]


def test_cells_that_look_like_numbers_or_dates_reach_the_tokenizer_as_typed(tmp_path):
    cells = ["007", "1.50", "1e3", "2024-05-01", "2024-05-01T10:00:00Z", "TRUE", "null", "NaN", " 5"]
    for path in (
        write_csv(tmp_path / "a.csv", [{"a": a} for a in cells]),
        write_jsonl(tmp_path / "a.jsonl", [{"a": a} for a in cells]),
    ):
        assert column("input_ids", path, tokenizer=GPT2, columns=TEXT) == reference(GPT2)(cells)["input_ids"]


@pytest.mark.parametrize(("value", "complaint"), [(None, "is null"), (1.5, "holds 1.5"), (["x"], "holds ['x']")])
def test_what_is_no_text_is_placed_or_skipped(value, complaint, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "one"}, {"a": value}, {"a": "two"}])
    assert f"line 2: column 'a' {complaint}" in refusal(path, tokenizer=GPT2, columns=TEXT)
    assert list(served_by_id(path, tokenizer=GPT2, columns=TEXT, on_error="skip")) == [0, 2]


def test_a_text_past_the_limit_is_refused_before_it_is_tokenized(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"a": ["x", "x" * (2**25 + 1)]})
    assert "row 1: column 'a' has 33,554,433 characters, above the limit" in refusal(path, tokenizer=GPT2, columns=TEXT)


def test_a_folder_or_a_file_serves_as_the_tokenizer_whatever_it_pads_or_cuts(texts, folder, tmp_path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "mine.json"))
    for path in folder, tmp_path / "mine.json":
        assert column("input_ids", texts, tokenizer=str(path), columns=TEXT) == reference(BERT)(FIRST)["input_ids"]


def test_a_changed_tokenizer_prepares_the_data_again(texts, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    before = column("input_ids", texts, tokenizer=str(own), columns=TEXT)
    content = json.loads((own / "tokenizer.json").read_text())
    write(own / "tokenizer.json", json.dumps(content | {"post_processor": None}))
    assert column("input_ids", texts, tokenizer=str(own), columns=TEXT) == [ids[1:-1] for ids in before]


def test_a_tokenizer_that_only_pads_shares_the_blocks_of_none(tmp_path, prepared_pieces):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[5], [6, 7]]})
    assert contents_of(path).blocks == contents_of(path, tokenizer=ROBERTA).blocks
    assert prepared_pieces == ["a.parquet"]


def test_a_tokenizer_must_be_whole_and_under_the_roots(texts, folder, tmp_path):
    with pytest.raises(headrace.errors.AccessError, match="outside the server's data roots"):
        contents_of(texts, roots=[texts.parent], tokenizer=str(folder), columns=TEXT)
    assert "there is no tokenizer.json" in refusal(texts, tokenizer=str(tmp_path), columns=TEXT)
    write(tmp_path / "tokenizer.json", "{}")
    assert "cannot load the tokenizer" in refusal(texts, tokenizer=str(tmp_path), columns=TEXT)


def test_prepared_text_opens_without_the_hub_the_tokenizer_or_pandas(texts):
    contents_of(texts, tokenizer=GPT2, columns=TEXT)
    script = f"""
import sys
from headrace.job import Source
from headrace_server.ingest.contents import prepare_contents
from headrace_server.ingest.listing import list_source
from headrace_server.ingest.files import Roots
from headrace_server.storage.cache import Cache
from headrace_server.core.tasks import TaskRunner

listing = list_source(Source(path={str(texts)!r}, tokenizer={GPT2!r}, columns={TEXT!r}), Roots(), Cache())
print(prepare_contents(Cache(), "data", listing, TaskRunner()).file_rows)
print(sorted({{"huggingface_hub", "tokenizers", "transformers", "torch", "pandas"}} & set(sys.modules)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [f"[{len(ROWS)}]", "[]"]


def test_ids_decode_without_ignored_labels(texts):
    recipe = list_source(Source(path=texts, tokenizer=GPT2), Roots(), Cache()).recipe
    assert decoder_of(Cache(), recipe)([-100, *reference(GPT2).encode("a mill"), 50256]) == "a mill<|endoftext|>"


@pytest.mark.parametrize(
    "batch", [{"max_tokens": 16}, {"buckets": [{"length": 8, "rows": 8}, {"length": 16, "rows": 8}]}]
)
def test_the_closing_token_stays_when_the_batch_sets_the_limit(batch, texts):
    job = job_of(texts, tokenizer=BERT, columns=TEXT, too_long="truncate") | {"batch": batch}
    expected = dict(enumerate(reference(BERT)(FIRST, truncation=True, max_length=16)["input_ids"]))
    with headrace.Loader(job | {"eval": {"same": job["sources"]["data"]}}) as loader:
        for steps in loader, loader.eval("same"):
            assert {
                row: own["input_ids"] for step in steps for each in step for row, own in rows_in(each).items()
            } == expected


def test_a_tokenizer_that_closes_nothing_shares_its_blocks_between_limits(texts):
    source = Source(path=texts, tokenizer=GPT2, columns=TEXT, too_long="truncate")
    assert list_source(source, Roots(), Cache(), 16) == list_source(source, Roots(), Cache(), 32)


def test_a_sum_of_lengths_is_cut_only_by_limits_that_keep_the_closing_tokens(texts):
    source = {"tokenizer": BERT, "length": {"sum": ["input_ids", "other"]}, "max_length": 16, "too_long": "truncate"}
    for limit in None, 9:
        columns = {"input_ids": {"text": "a", "max_length": limit}, "other": {"text": "b", "max_length": 8}}
        assert "a `max_length`, at most 16 together" in refusal(texts, columns=columns, **source)
    columns["input_ids"]["max_length"] = 8
    expected = reference(BERT)(SECOND, truncation=True, max_length=8)["input_ids"]
    assert column("other", texts, columns=columns, **source) == expected


@pytest.mark.parametrize("status", [None, 403], ids=["offline", "forbidden"])
def test_a_file_that_is_out_of_reach_is_not_remembered_as_absent(status, tmp_path, monkeypatch):
    import huggingface_hub as hub

    files = {name: hub.hf_hub_download(SMOL, name) for name in (loading.TOKENIZER, loading.SETTINGS)}
    reachable = {loading.TOKENIZER: files[loading.TOKENIZER]}

    def download(_, file, revision):
        if file in reachable:
            return reachable[file]
        error = OSError("out of reach")
        error.response = SimpleNamespace(status_code=status)
        raise error

    def find():
        return find_vocabulary(Source(path="a.txt", tokenizer="some/model"), Roots(), Cache(tmp_path / "own"))[0]

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", status is None)
    with pytest.raises(headrace.errors.DataError, match=r"tokenizer_config\.json cannot be had"):
        find()
    reachable |= files
    assert find().eos_id == 2
    reachable[loading.TEMPLATE] = write(tmp_path / "chat.jinja", "newly in reach")
    assert find().templates == {"default": "newly in reach"}
