"""Finds a tokenizer, on the hub or under the data roots, and copies it into the cache, where every worker sees it.

Once the hub has answered for all its files, a name means those files, with no network, until they are pruned.
"""

import contextlib
import importlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from headrace.errors import DataError, JobError
from headrace.job import Source
from headrace_server.core.digests import key_of
from headrace_server.ingest.files import File, Roots
from headrace_server.ingest.recipe import Vocabulary
from headrace_server.ingest.tokenizing.ctc import build_ctc_tokenizer
from headrace_server.ingest.tokenizing.languages import language_code
from headrace_server.storage.cache import Cache

# Raise this when the same files would give another Vocabulary than before.
VOCABULARY_VERSION = 1
MAX_TOKENIZER_BYTES = 256 * 2**20
MAX_TEMPLATE_BYTES = 2**20

FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "config.json"
TOKENIZER, SETTINGS, TOKENS, TEMPLATE, MODEL = FILES
CHARACTERS = "vocab.json"  # what a CTC tokenizer has in place of TOKENIZER
WHISPER_START, WHISPER_NO_TIMES = "<|startoftranscript|>", "<|notimestamps|>"
# For tokenizers whose files leave these to a class in `transformers`.
USUAL_TOKENS = {"pad_token": ("<pad>", "[PAD]"), "eos_token": ("</s>", "<eos>", "<|endoftext|>"), "bos_token": ("<s>",)}

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w-]+(?:[./][\w-]+)*))?", re.ASCII)


def needs(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise JobError(f"a `tokenizer` needs {module} where data is read; install Headrace's `text` extra") from None


def load_tokenizer(content: bytes) -> Any:
    library = needs("tokenizers")
    tokenizer = library.Tokenizer.from_buffer(content)
    if isinstance(tokenizer.model, library.models.Unigram):
        # The library's parser rounds scores in their last bit, and so breaks ties otherwise than `transformers`.
        model = json.loads(content)["model"]
        pieces = list(map(tuple, model["vocab"]))
        tokenizer.model = library.models.Unigram(pieces, model.get("unk_id"), model.get("byte_fallback", False))
    return tokenizer


def find_vocabulary(source: Source, roots: Roots, cache: Cache) -> tuple[Vocabulary | None, list[File]]:
    """Also gives the files that were read under the data roots."""
    if not (name := source.tokenizer):
        return None, []
    on_hub = None if roots.has(name) else _HUB_NAME.fullmatch(name)
    files = {} if on_hub else _files_at(name, roots)
    languages = sorted({own.language for own in (source.columns or {}).values() if isinstance(own.language, str)})
    key = key_of(VOCABULARY_VERSION, name if on_hub else files, *languages)
    vocabulary = cache.load("vocabularies", key, Vocabulary)
    if vocabulary is None or not cache.has("tokenizers", vocabulary.digest):
        own = {each: file.read(MAX_TOKENIZER_BYTES) for each, file in files.items()}
        read, is_certain = _download(*on_hub.groups()) if on_hub else (own, True)
        vocabulary = _load_vocabulary(name, read, cache, languages)
        if is_certain:
            cache.save("vocabularies", key, vocabulary)
    if not source.chat_template:
        return vocabulary, list(files.values())
    if not (template := roots.look_up(source.chat_template)):
        raise DataError(f"there is no file {source.chat_template[:200]}; `chat_template` names a Jinja file")
    templates = {"default": _text(template.name, template.read(MAX_TEMPLATE_BYTES))}
    return replace(vocabulary, templates=templates), [*files.values(), template]


def _files_at(path: str, roots: Roots) -> dict[str, File]:
    given = roots.look_up(path)
    folder = given.name.rpartition("/")[0] if given else path
    # Settings beside a file of another name may be another tokenizer's.
    own = CHARACTERS if given and given.name.endswith(f"/{CHARACTERS}") else TOKENIZER
    names = FILES[1:] if not given or given.name.endswith(f"/{own}") else ()
    files = {name: file for name in names if (file := roots.look_up(f"{folder}/{name}"))}
    for name in [own] if given else [TOKENIZER, CHARACTERS]:
        if found := given or roots.look_up(f"{folder}/{name}"):
            return {name: found} | files if names else {name: found}
    raise DataError(f"there is no {TOKENIZER} in {path}; check `tokenizer`, or write one with `save_pretrained`")


def _download(name: str, revision: str | None) -> tuple[dict[str, bytes], bool]:
    """Also says whether the files that it lacks are known not to exist."""
    hub, found, is_certain = needs("huggingface_hub"), {}, True
    for file in FILES:
        try:
            found[file] = Path(hub.hf_hub_download(name, file, revision=revision)).read_bytes()
        except Exception as error:
            statuses = [getattr(getattr(each, "response", None), "status_code", 0) for each in (error, error.__cause__)]
            is_absent = 404 in statuses or _is_absent(name, file, revision)
            if file != TOKENIZER and is_absent:
                continue
            may_be_absent = 403 in statuses or hub.constants.HF_HUB_OFFLINE
            if file == TOKENIZER and (is_absent or may_be_absent):
                with contextlib.suppress(Exception):  # the first error is the one to tell
                    found[CHARACTERS] = Path(hub.hf_hub_download(name, CHARACTERS, revision=revision)).read_bytes()
                    continue
            # Offline, or behind a mirror, a file that does not exist looks like one that cannot be had. Most models
            # lack some of the others, but without its settings a tokenizer would get the wrong special tokens.
            if file in (TOKENIZER, SETTINGS) or not may_be_absent:
                reason = " ".join(str(error.__cause__ or error).split())[:300]
                raise DataError(
                    f"the tokenizer {name!r} is no folder, and its {file} cannot be had from the hub ({reason}); check "
                    "the name, the network, HF_TOKEN and HF_HUB_OFFLINE, or name a folder written by `save_pretrained`"
                ) from None
            is_certain = False
    return found, is_certain


def _is_absent(name: str, file: str, revision: str | None) -> bool:
    """Whether the hub's own cache knows that there is no such file."""
    try:
        known = needs("huggingface_hub").try_to_load_from_cache(name, file, revision=revision)
    except ValueError:  # not a name that the hub allows
        return False
    return known is not None and not isinstance(known, str)


def _load_vocabulary(name: str, files: Mapping[str, bytes], cache: Cache, languages: list[str]) -> Vocabulary:
    library = needs("tokenizers")
    try:
        settings, tokens, model = (dict(json.loads(files.get(file, b"{}"))) for file in (SETTINGS, TOKENS, MODEL))
        if TOKENIZER in files:
            tokenizer = load_tokenizer(files[TOKENIZER])
        else:
            stated, language = {**tokens, **settings}, " and ".join(languages)
            tokenizer = build_ctc_tokenizer(library, name, files[CHARACTERS], stated, language)
            settings.pop("added_tokens_decoder", None)
        # A saved tokenizer may pad, truncate, or drop merges at random. A row must be whole, and always the same.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        for _, added in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if tokenizer.token_to_id(added["content"]) is None:
                tokenizer.add_tokens([library.AddedToken(**{key: added[key] for key in added if key != "__type"})])
        _follow_whisper_settings(library, tokenizer, settings)
        special = _special_tokens(tokenizer, {**settings, **tokens}, settings, model)
        templates = _templates(settings.get("chat_template"), files.get(TEMPLATE))
        single, pair = tokenizer.encode("a"), tokenizer.encode("a", "b")
    except (DataError, JobError):
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise DataError(f"cannot load the tokenizer {name} ({error}); save it again with `save_pretrained`") from None
    content = tokenizer.to_str().encode()
    cache.save_bytes("tokenizers", digest := xxhash.xxh3_128_hexdigest(content), content)
    ids = {key: tokenizer.token_to_id(token) for key, token in special.items()}
    pad_id, eos_id = ids.get("pad_token"), ids.get("eos_token")
    closes = single.special_tokens_mask[-1:] == [1]
    takes_segments = "token_type_ids" in (settings.get("model_input_names") or ["token_type_ids"])
    return Vocabulary(
        digest,
        special,
        pad_id,
        eos_id,
        templates,
        closes,
        ends_with_eos=closes and single.ids[-1] == eos_id,
        has_segments=takes_segments and closes and pair.type_ids[-1] > 0,
    )


def _follow_whisper_settings(library: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
    """`transformers` takes the language and the task from the settings, whatever tokenizer.json puts before a text."""
    if not any(map(settings.get, ("language", "task", "predict_timestamps"))):
        return
    *before, end = tokenizer.encode("").tokens or [""]
    code = settings.get("language") and (language_code(settings["language"]) or settings["language"])
    wanted = [WHISPER_START, *(f"<|{own}|>" for own in (code, settings.get("task")) if own)]
    wanted += [] if settings.get("predict_timestamps") else [WHISPER_NO_TIMES]
    if before[:1] == [WHISPER_START] and before != wanted:
        ids = [(token, tokenizer.token_to_id(token)) for token in (*wanted, end)]
        single, pair = [*wanted, "$A", end], [*wanted, "$A", "$B:1", f"{end}:1"]
        tokenizer.post_processor = library.processors.TemplateProcessing(single, pair, ids)


def _special_tokens(
    tokenizer: Any, old: dict[str, Any], settings: dict[str, Any], model: dict[str, Any]
) -> dict[str, str]:
    # As in `transformers`, the older special_tokens_map.json counts only if the settings are of its time.
    stated = {**old, **settings} if "added_tokens_decoder" in settings else old
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in stated.items()}
    special = {key: value for key, value in sorted(named.items()) if key.endswith("_token") and isinstance(value, str)}
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for key, usual in USUAL_TOKENS.items():
        if key not in stated:
            number = model.get(f"{key}_id")
            by_number = tokenizer.id_to_token(number) if isinstance(number, int) and number >= 0 else None
            if token := by_number or next((token for token in usual if token in added), None):
                special[key] = token
    return special


def _templates(stated: Any, file: bytes | None) -> dict[str, str]:
    found = {each["name"]: each["template"] for each in stated} if isinstance(stated, list) else {"default": stated}
    found |= {"default": _text(TEMPLATE, file)} if file else {}
    return {name: str(template) for name, template in found.items() if template} if found.get("default") else {}


def _text(name: str, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{name} is not UTF-8 text; is it the right file?") from None
