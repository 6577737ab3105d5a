"""The labels of speech models: Whisper's, and those of CTC tokenizers."""

import json
import random

import pytest

from tests.ingest.support import GPT2, job_of, reference, refusal, sentences, served_by_id, warnings_of, write_jsonl

WHISPER, ENGLISH, WAV2VEC2 = "openai/whisper-tiny", "openai/whisper-tiny.en", "facebook/wav2vec2-base-960h"

pytestmark = [pytest.mark.usefixtures("known_tokenizers"), pytest.mark.slow]


@pytest.fixture
def source(tmp_path):
    """Gives the keys of a source of these rows, whose `labels` column has the other keys."""

    def source(rows, tokenizer, keys=None, **column):
        rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        path = write_jsonl(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows)
        return {"path": path, "tokenizer": tokenizer, "columns": {"labels": {"text": "text", **column}}, **(keys or {})}

    return source


def labels_of(source):
    return {row: own["labels"] for row, own in served_by_id(**source).items()}


def whisper(name=WHISPER, **settings):
    from transformers import WhisperTokenizer

    return WhisperTokenizer.from_pretrained(name, **settings)


def collated(tokenizer, texts):
    """The usual collator takes the start token off, as the model adds it."""
    made = tokenizer(texts).input_ids
    assert {ids[0] for ids in made} == {tokenizer.convert_tokens_to_ids("<|startoftranscript|>")}
    return {row: ids[1:] for row, ids in enumerate(made)}


@pytest.mark.parametrize(("language", "task"), [("de", None), ("Spanish", "translate")])
def test_whisper_labels_equal_the_collators(source, language, task):
    texts = [*sentences(30), "", " leading space"]
    expected = collated(whisper(language=language, task=task or "transcribe"), texts)
    assert labels_of(source(texts, WHISPER, language=language, task=task)) == expected


def test_each_row_has_its_own_language_and_task(source):
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    spellings = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE | {"sv-SE": "sv", "en_US": "en", "Dutch": "nl"}
    spellings = {name: code for name, code in spellings.items() if code != "yue"}  # only large-v3 has it
    rows = [{"text": "a", "lang": name, "do": ("transcribe", "translate")[at % 2]} for at, name in enumerate(spellings)]
    served = labels_of(source(rows, WHISPER, language={"from": "lang"}, task={"from": "do"}))
    assert [reference(WHISPER).decode(ids) for ids in served.values()] == [
        f"<|{spellings[row['lang']]}|><|{row['do']}|><|notimestamps|>a<|endoftext|>" for row in rows
    ]


@pytest.mark.parametrize(("value", "words"), [(None, "no value for its language"), ("yue", "'yue'"), (3, "has 3")])
def test_a_row_without_a_language_is_broken(source, value, words):
    rows = [{"text": "a", "lang": "en"}, {"text": "b", "lang": value}]
    message = refusal(**source(rows, WHISPER, language={"from": "lang"}))
    assert "line 2" in message and words in message
    assert list(labels_of(source(rows, WHISPER, {"on_error": "skip"}, language={"from": "lang"}))) == [0]


def test_a_class_label_names_the_language():
    import datasets

    data = datasets.Dataset.from_dict({"text": ["a", "b"], "lang": ["fr", "de"]}).class_encode_column("lang")
    columns = {"labels": {"text": "text", "language": {"from": "lang"}}}
    served = served_by_id([], data=data, tokenizer=WHISPER, columns=columns)
    assert [reference(WHISPER).decode(row["labels"][0]) for row in served.values()] == ["<|fr|>", "<|de|>"]


def test_english_only_models_get_no_language(source):
    texts = sentences(5)
    assert labels_of(source(texts, ENGLISH, language="en")) == collated(whisper(ENGLISH), texts)
    assert "only transcribes English" in refusal(**source(texts, ENGLISH, language="de"))
    assert "only transcribes English" in refusal(**source(texts, ENGLISH, task="translate"))


def test_a_tokenizer_brings_the_language_that_it_was_made_with(source, tmp_path):
    tokenizer, texts = whisper(language="hindi", task="transcribe"), sentences(5)
    tokenizer.save_pretrained(folder := tmp_path / "saved")
    # As older releases of transformers wrote it: only the settings have the language.
    (folder / "tokenizer.json").write_text(whisper().backend_tokenizer.to_str())
    for given in tokenizer, folder:
        assert labels_of(source(texts, given, task="transcribe")) == collated(tokenizer, texts)


def test_a_text_with_times_is_not_said_to_have_none(source):
    texts = ["<|0.00|> one<|1.20|>", "two"]
    served = labels_of(source(texts, WHISPER, language="en"))
    for row, has_times in enumerate([True, False]):
        assert (
            served[row] == collated(whisper(language="en", task="transcribe", predict_timestamps=has_times), texts)[row]
        )


def test_labels_of_the_first_release_stay_and_draw_a_warning(source):
    own = source(texts := sentences(3), WHISPER)
    with pytest.warns(match="start token.*lacks its language.*`language: en`"):
        assert list(labels_of(own).values()) == reference(WHISPER)(texts).input_ids


def test_whisper_takes_448_labels(source):
    texts = [" a" * 444, " a" * 445]
    assert "row 1: column 'labels' has length 449" in refusal(**source(texts, WHISPER, language="en"))
    with pytest.warns(match="never served"):
        (fitting,) = labels_of(source(texts, WHISPER, {"too_long": "skip"}, language="en")).values()
    assert len(fitting) == 448
    assert labels_of(source(texts, WHISPER, {"too_long": "truncate"}, language="en")) == {0: fitting, 1: fitting}


@pytest.mark.parametrize(
    ("tokenizer", "text", "column", "words"),
    [
        (WHISPER, "a", {"language": "klingon"}, "'klingon'"),
        (WHISPER, "a", {"language": "en", "task": "summarize"}, "transcribe or translate"),
        (WHISPER, "a", {"task": "translate"}, "give it a `language`"),
        (WHISPER, "<|startoftranscript|><|en|>a", {"language": "en"}, "Whisper's own tokens"),
        (WHISPER, "a", {"normalize": True}, "CTC tokenizer"),
        (GPT2, "a", {"language": "en"}, "only for Whisper"),
        (WAV2VEC2, "A", {"language": "en"}, "remove `language`"),
        (WAV2VEC2, "A", {"language": {"from": "text"}}, "only for Whisper"),
        (WAV2VEC2, "Hello", {}, "lower case would all become <unk>; give the column `normalize: true`"),
        (WAV2VEC2, "Dial 911, 5%", {"normalize": True}, "line 1: column 'text' has '%159'"),
    ],
)
def test_refusals(source, tokenizer, text, column, words):
    assert words in refusal(**source([text], tokenizer, **column))


def odd_texts(pieces, count=300):
    chance = random.Random(0)
    return ["".join(chance.choices(pieces, k=chance.randint(1, 12))) for _ in range(count)]


def ctc_tokenizer(folder, ids, **settings):
    from transformers import Wav2Vec2CTCTokenizer

    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps(ids))
    tokenizer = Wav2Vec2CTCTokenizer(folder / "vocab.json", unk_token="[UNK]", pad_token="[PAD]", **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def numbered(tokens):
    return {token: number for number, token in enumerate([*tokens, "|", "[UNK]", "[PAD]"])}


@pytest.mark.filterwarnings("ignore:.*the vocabulary lacks")
def test_wav2vec2_ids_equal_those_of_transformers(source):
    texts = odd_texts([*"ABZ' |.7É\t水", "  ", "<unk>", "</s>", "HELLO"])
    for given in WAV2VEC2, reference(WAV2VEC2):
        assert list(labels_of(source(texts, given)).values()) == reference(WAV2VEC2)(texts).input_ids


@pytest.mark.filterwarnings("ignore:.*the vocabulary lacks")
@pytest.mark.parametrize(("letters", "settings"), [("abßç", {}), ("ABSÇ", {"do_lower_case": True})])
def test_a_vocabulary_of_the_users_own(source, tmp_path, letters, settings):
    tokenizer = ctc_tokenizer(tmp_path / "own", numbered([*letters, "[noise]"]), **settings)
    texts = odd_texts([*"abßç |!", "[noise]", "[UNK]", "</s>ç"])
    for given in tmp_path / "own", tmp_path / "own" / "vocab.json", tokenizer:
        assert list(labels_of(source(texts, given)).values()) == tokenizer(texts).input_ids


def test_language_chooses_among_several_vocabularies(source, tmp_path):
    ctc_tokenizer(folder := tmp_path / "mms", {"eng": numbered("ab"), "tur": numbered("çba")}, target_lang="eng")
    assert labels_of(source(["a b"], folder)) == {0: [0, 2, 1]}
    assert labels_of(source(["a b"], folder, language="tur")) == {0: [2, 3, 1]}
    assert "['eng', 'tur']" in refusal(**source(["a"], folder, language="tr"))


def test_unknown_characters_are_counted(source):
    message = warnings_of(job_of(**source(["A, B.", "A 1", "A", "B!"], WAV2VEC2)))
    assert "in 2 of 4 rows: column 'labels' has punctuation that the vocabulary lacks, served as <unk>" in message
    assert "in 1 of 4 rows: column 'labels' has digits" in message


def test_normalize_changes_only_the_spelling(source, tmp_path):
    texts = {" Don\u2019t  re-dial,\tplease. ": "DON'T RE DIAL PLEASE", "Straße <unk>!": "STRASSE <unk>"}
    served = labels_of(source(texts, WAV2VEC2, normalize=True))
    assert list(served.values()) == reference(WAV2VEC2)(list(texts.values())).input_ids
    tokenizer = ctc_tokenizer(tmp_path / "own", numbered("açs"))
    assert labels_of(source(["C\u0327A's"], tokenizer, normalize=True)) == {0: tokenizer("ças").input_ids}


def test_another_vocabulary_without_a_tokenizer_file_is_refused(source, tmp_path):
    (folder := tmp_path / "pieces").mkdir()
    (folder / "vocab.json").write_text(json.dumps({"|": 0, "the": 1, "ing": 2, "<unk>": 3}))
    assert "no tokenizer.json" in refusal(**source(["the"], folder))
