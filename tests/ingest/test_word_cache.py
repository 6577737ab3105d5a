"""Encoding each distinct word once gives exactly the ids of `tokenizers`, or leaves the work to it."""

import functools
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from benchmarks.corpus import DATA, RECIPES
from headrace_server.ingest.tokenizing.cuts import LLAMA_REGEXES
from headrace_server.ingest.tokenizing.merges import merges_of
from headrace_server.ingest.tokenizing.word_cache import Limits, WordCache
from headrace_server.ingest.tokenizing.word_pieces import word_pieces_of
from tests.ingest.odd_text import COUNT, odd_texts
from tests.ingest.support import BERT, GPT2, ROBERTA, SMOL, T5, sentences

pytestmark = pytest.mark.slow

# Never falls back, and starts again often.
ALWAYS = Limits(kept_bytes=2**20, new_share=1, words_for_arrays=1)
BATCH = 1000


def added():
    return [
        AddedToken("<mask>", lstrip=True, normalized=False),
        AddedToken("<|end|>", rstrip=True, normalized=False),
        AddedToken("a b.c", normalized=False),
        AddedToken("é 1", normalized=False),
        AddedToken("<end>\n", special=True),
    ]


def trained(pre_tokenizer, normalizer=None, more=(), **options):
    """It learns its merges from odd text without any pre-tokens, so a wrong cut soon shows in the ids."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=8000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(odd_texts(4000, "training"), trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.add_tokens([*added(), *more])
    return tokenizer


def split_by(regex):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), bytes_only])


def published(name, more=()):
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.add_tokens(list(more))
    return tokenizer


BYTES = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
FAMILIES = {
    "gpt2": lambda: published(GPT2),
    "roberta": lambda: published(ROBERTA),
    "smollm2": lambda: published(SMOL),
    "bert": lambda: published(BERT, added()),
    "bert-added-word": lambda: published(BERT, ["mill"]),
    "bert-cased": lambda: published("google-bert/bert-base-cased"),
    "neox": lambda: trained(BYTES(), normalizers.NFC(), ["  ", "   "]),
    "digits": lambda: trained(pre_tokenizers.Sequence([pre_tokenizers.Digits(False), BYTES()]), more=["the"]),
    "prefix-space": lambda: trained(BYTES(add_prefix_space=True)),
    "llama3": lambda: trained(split_by(LLAMA_REGEXES[0]), ignore_merges=True),
    "qwen": lambda: trained(split_by(LLAMA_REGEXES[1]), normalizers.NFC()),
}


@functools.cache
def family(name):
    return FAMILIES[name]()


def assert_same(words, tokenizer, fields, special_tokens=True):
    tokens = words.encode(fields, special_tokens)
    inputs = list(zip(*fields)) if len(fields) > 1 else fields[0]
    wanted = tokenizer.encode_batch_fast(inputs, add_special_tokens=special_tokens)
    for values, attribute in [(tokens.ids, "ids"), (tokens.types, "type_ids")][: len(fields)]:
        rest = iter(values.tolist())
        found = [list(itertools.islice(rest, length)) for length in tokens.lengths.tolist()]
        assert not [
            row for row, own, each in zip(inputs, found, wanted, strict=True) if own != getattr(each, attribute)
        ]
        assert not list(rest)


@pytest.mark.parametrize("name", FAMILIES)
def test_odd_texts_get_the_ids_of_the_library(name):
    tokenizer = family(name)
    words, tokens = WordCache(tokenizer, ALWAYS), [own.content for own in tokenizer.get_added_tokens_decoder().values()]
    for batch in range(COUNT // BATCH):
        texts = odd_texts(BATCH, f"{name} {batch}", tokens)
        assert_same(words, tokenizer, [texts[::2], texts[1::2]] if batch % 3 == 1 else [texts], batch % 4 < 2)


@pytest.mark.parametrize("corpus", RECIPES)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_corpora_get_the_ids_of_the_library(name, corpus):
    if not (path := DATA / f"{corpus}.parquet").exists():
        pytest.skip("needs the corpora: run `python -m benchmarks.corpus`")
    texts = pq.read_table(path, columns=["text"])["text"]
    rows, words = (
        random.Random(0).sample(range(len(texts)), min(len(texts), COUNT // 5)),
        WordCache(family(name), ALWAYS),
    )
    for start in range(0, len(rows), BATCH):
        assert_same(words, family(name), [texts.take(rows[start : start + BATCH]).to_pylist()])


@pytest.mark.parametrize("name", ["gpt2", "roberta", "smollm2", "neox", "llama3", "qwen"])
def test_plain_words_are_merged_without_the_library(name):
    assert merges_of(family(name))


@pytest.mark.parametrize("name", ["bert", "bert-cased"])
def test_plain_words_are_cut_into_pieces_without_the_library(name):
    assert word_pieces_of(family(name))


@pytest.mark.parametrize("whole_words", [False, True])
def test_merges_may_be_out_of_order_repeated_and_rivals_for_one_token(whole_words):
    for seed in range(20):
        chance, alphabet = random.Random(seed), sorted(pre_tokenizers.ByteLevel.alphabet())
        tokens, merges = ["a", "b", "Ġ"], []
        while len(merges) < 40:
            if len("".join(pair := (chance.choice(tokens), chance.choice(tokens)))) < 6:
                merges.append(pair)
                tokens.append("".join(pair))
        chance.shuffle(merges)
        vocabulary = {token: at for at, token in enumerate(dict.fromkeys(alphabet + tokens))}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges + merges[:5], ignore_merges=whole_words))
        tokenizer.pre_tokenizer = BYTES()
        texts = ["".join(chance.choices("aaaabbb ", k=chance.randint(0, 40))) for _ in range(200)]
        assert_same(WordCache(tokenizer, ALWAYS), tokenizer, [texts])


@pytest.mark.parametrize("texts", [[""], ["", ""], ["a"], [" "], ["", "\x00", ""], ["\xa0 "]])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_batches_with_next_to_nothing(name, texts):
    assert_same(WordCache(family(name), ALWAYS), family(name), [texts])


def test_threads_share_a_cache_that_keeps_starting_again():
    words = WordCache(family("gpt2"), ALWAYS._replace(kept_bytes=50_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_same(words, family("gpt2"), [odd_texts(100, seed)]), range(40)))


def changed(name, **parts):
    settings = json.loads(family(name).to_str())
    return Tokenizer.from_str(json.dumps(settings | {key: own(settings[key]) for key, own in parts.items()}))


def with_token(name, token):
    (tokenizer := changed(name)).add_tokens([token])
    return tokenizer


def twice():
    tokenizer = changed("qwen")
    tokenizer.post_processor = processors.TemplateProcessing("$A <mask> $A", None, [("<mask>", 1)])
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: published(T5),
        lambda: changed("qwen", model=lambda own: own | {"dropout": 0.1}),
        lambda: changed("qwen", normalizer=lambda _: {"type": "Prepend", "prepend": "_"}),
        lambda: changed("qwen", pre_tokenizer=lambda _: None),
        lambda: changed("neox", pre_tokenizer=lambda own: own | {"use_regex": False}),
        lambda: trained(split_by(r"\w+ \w+")),
        lambda: with_token("qwen", AddedToken("mill", single_word=True)),
        lambda: with_token("bert-cased", AddedToken("e.g.", normalized=True)),
        twice,
    ],
)
def test_other_tokenizers_are_left_to_the_library(make):
    assert WordCache(make(), ALWAYS).encode([sentences(50)], True) is None


def test_text_without_repeats_is_left_to_the_library_and_usual_text_is_not():
    chance, words = random.Random(0), WordCache(family("gpt2"))
    assert words.encode([["".join(chance.choices("水車小屋の粉", k=50)) for _ in range(100)]], True) is None
    assert words.encode([["a lone \ud800"] * 100], True) is None
    assert_same(words, family("gpt2"), [sentences(200)])
