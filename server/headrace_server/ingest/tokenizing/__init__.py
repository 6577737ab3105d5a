"""Tokenizes text and chats with Hugging Face `tokenizers`. Importing this imports none of the `text` extra.

word_cache.py is the quick way from texts to ids, where cuts.py shows it to be exact. layouts.py is that for chats.
chat_encoding.py builds a chat from a row (messages.py), and has chats.py render it. That tries the chat's variants on
the template, checks that nothing was lost (completeness.py), and finds the spans to train on (turns.py).
transcripts.py does what speech models need besides: whisper.py and ctc.py.
"""

from collections.abc import Callable, Sequence

from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.tokenizing.chat_encoding import ChatRow, encode_chats
from headrace_server.ingest.tokenizing.encoder import Encoded, Encoder, tokenizer_of
from headrace_server.ingest.tokenizing.loading import find_vocabulary
from headrace_server.ingest.tokenizing.text_encoding import encode_texts
from headrace_server.ingest.tokenizing.transcripts import encode_text_fields, with_transcripts
from headrace_server.ingest.tokenizing.whisper import within_whisper_limits
from headrace_server.ingest.tokenizing.word_encoding import encode_words
from headrace_server.storage.cache import Cache

__all__ = [
    "ChatRow",
    "Encoded",
    "Encoder",
    "decoder_of",
    "encode_chats",
    "encode_text_fields",
    "encode_texts",
    "encode_words",
    "find_vocabulary",
    "with_transcripts",
    "within_whisper_limits",
]


def decoder_of(cache: Cache, recipe: Recipe) -> Callable[[Sequence[int]], str] | None:
    """Shows token ids as text, if the source has a tokenizer. Special tokens stay, and labels of -100 are left out."""
    if recipe.vocabulary is None:
        return None
    tokenizer = tokenizer_of(cache, recipe.vocabulary.digest)
    return lambda ids: str(tokenizer.decode([int(each) for each in ids if 0 <= each < 2**32], False))
