"""The tokenizer of wav2vec2 and its kin: a token for each character, and only a vocab.json to say which.

It is rebuilt from the parts of `tokenizers`, so that it is stored, run and decoded like any other.
"""

import functools
import json
import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from headrace.errors import DataError, JobError
from headrace_server.ingest.raw_batch import RowError, brief

CLASS = "Wav2Vec2CTCTokenizer"
SPECIAL = {"unk_token": ("<unk>", "[UNK]"), "pad_token": ("<pad>", "[PAD]")}
_EACH_CHARACTER = r"[\s\S]"
_APOSTROPHES = "\u2019\u02bc"
_FORBIDDEN = "add those characters to the vocabulary, spell them out, or set `on_error: skip`"


def build_ctc_tokenizer(library: Any, name: str, content: bytes, settings: Mapping[str, Any], language: str) -> Any:
    """`language` chooses among the vocabularies of a model such as MMS."""
    ids = json.loads(content)
    if is_nested := all(isinstance(own, dict) for own in ids.values()):
        if (language := language or settings.get("target_lang") or "") not in ids:
            raise JobError(
                f"the tokenizer {name} has a vocabulary for each of {brief(list(ids))}; "
                f"give the column one of these as its `language`{f', not {language!r}' * bool(language)}"
            )
        ids = ids[language]
    elif language:
        raise JobError(f"the tokenizer {name} has one vocabulary for all rows; remove `language`")
    delimiter = _content(settings.get("word_delimiter_token")) or "|"
    stated = settings.get("tokenizer_class")
    if stated != CLASS and (stated or delimiter not in ids or 2 * sum(len(own) == 1 for own in ids) < len(ids)):
        raise DataError(
            f"the tokenizer {name} has no tokenizer.json, and is no {CLASS}; load it with `AutoTokenizer` and write it "
            "with `save_pretrained`, or tokenize with a `transform`"
        )
    added = {} if is_nested else settings.get("added_tokens_decoder", {})
    flags = {own["content"]: own for own in added.values()}
    ids = {own["content"]: int(number) for number, own in added.items()} | ids
    special = {key: _content(settings.get(key)) or _first_in(ids, usual) for key, usual in SPECIAL.items()}
    if special["unk_token"] not in ids:
        raise DataError(f"the vocabulary of {name} has no token for unknown characters; add {special['unk_token']}")

    tokenizer = library.Tokenizer(library.models.WordLevel(ids, special["unk_token"]))
    replaced = {" ": delimiter} | (_upper_cases(ids) if settings.get("do_lower_case") else {})
    tokenizer.normalizer = library.normalizers.Sequence([library.normalizers.Replace(*own) for own in replaced.items()])
    tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(_EACH_CHARACTER), "isolated")
    tokenizer.decoder = library.decoders.Sequence([library.decoders.Replace(delimiter, " "), library.decoders.Fuse()])
    for token in ids:
        if len(token) > 1 or token in flags:
            sides = {side: flags.get(token, {}).get(side, len(token) > 1) for side in ("lstrip", "rstrip")}
            tokenizer.add_tokens([library.AddedToken(token, normalized=False, **sides)])
    return tokenizer


def _content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _first_in(ids: Mapping[str, int], tokens: tuple[str, ...]) -> str:
    return next((token for token in tokens if token in ids), tokens[0])


def _upper_cases(ids: Mapping[str, int]) -> dict[str, str]:
    """What `do_lower_case` means here is that the text is put in upper case, for which `tokenizers` has no part."""
    pairs = ((chr(code), chr(code).upper()) for code in range(min(sys.maxunicode, 0x1FFFF)))
    return {own: upper for own, upper in pairs if own != upper and (own in ids or any(each in ids for each in upper))}


def is_ctc(tokenizer: Any) -> bool:
    if type(tokenizer.pre_tokenizer).__name__ != "Split":
        return False
    return bool(json.loads(tokenizer.pre_tokenizer.__getstate__())["pattern"] == {"Regex": _EACH_CHARACTER})


class Alphabet:
    """Finds the characters of transcripts that a vocabulary lacks, and can rewrite those that are only spelling."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._unknown = tokenizer, tokenizer.model.unk_token
        self._words = [own.content for own in tokenizer.get_added_tokens_decoder().values() if len(own.content) > 1]
        self._has = functools.cache(self._look_up)

    def checked(self, texts: list[str], normalize: bool) -> tuple[list[str], Counter[str]]:
        """The texts to tokenize, and the warnings about them."""
        if normalize:
            table = {ord(own): self._spelling(own) for own in set(self._composed("".join(texts)))}
            texts = [self._normalized(text, table) for text in texts]
        if not (lacking := {own for own in set("".join(texts)) if not self._has(own)}):
            return texts, Counter()
        found = {row: own for row, text in enumerate(texts) if (own := lacking & set(self._without_words(text)))}
        if normalize and found:
            first = "".join(sorted(found[min(found)]))
            raise RowError(list(found), f"has {brief(first)}, which the vocabulary lacks; {_FORBIDDEN}")
        miscased = {own for own in lacking if own.swapcase() != own and self._has(own.swapcase())}
        if rows := [row for row, own in found.items() if own & miscased]:
            case = "lower" if min(found[rows[0]] & miscased).islower() else "upper"
            raise RowError(
                rows,
                f"holds {brief(texts[rows[0]])}, whose letters in {case} case would all become {self._unknown}; "
                "give the column `normalize: true`, which also removes punctuation that the vocabulary lacks",
            )
        remedy = "`normalize: true` removes punctuation, and names the rows that have any other such character"
        kinds = (kind for own in found.values() for kind in set(map(_kind, own)))
        return texts, Counter(
            f"has {own} that the vocabulary lacks, served as {self._unknown}; {remedy}" for own in kinds
        )

    def _look_up(self, characters: str) -> bool:
        return self._unknown not in [self._tokenizer.id_to_token(own) for own in self._tokenizer.encode(characters).ids]

    def _composed(self, text: str) -> str:
        """A letter and its accent are one character, unless the vocabulary has the accent alone."""
        if unicodedata.is_normalized("NFC", text) or all(self._has(own) for own in text if unicodedata.combining(own)):
            return text
        return unicodedata.normalize("NFC", text)

    def _without_words(self, text: str) -> str:
        """Without tokens such as [noise]."""
        for word in self._words:
            text = text.replace(word, "")
        return text

    def _normalized(self, text: str, table: dict[int, str]) -> str:
        for word in self._words:
            if word in text and any(not self._has(own) for own in word):
                return f" {word} ".join(self._normalized(part, table) for part in text.split(word)).strip()
        return " ".join(self._composed(text).translate(table).split())

    def _spelling(self, character: str) -> str:
        forms = character, character.upper(), character.lower(), "'" if character in _APOSTROPHES else character
        if known := next(filter(self._has, forms), None):
            return known
        if character in f"'{_APOSTROPHES}" or unicodedata.category(character) == "Cf":  # these lie within words
            return ""
        return " " if _kind(character) in ("punctuation", "white space") else character


def _kind(character: str) -> str:
    category = unicodedata.category(character)[0]
    if character.isspace():
        return "white space"
    # Unicode counts these as punctuation, but they are spoken.
    kinds = (
        {} if character in "%&@#\u2030\u00a7" else {"P": "punctuation", "N": "digits", "L": "letters", "M": "letters"}
    )
    return kinds.get(category, "symbols")
