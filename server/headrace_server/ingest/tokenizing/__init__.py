"""Tokenizes text and chats with Hugging Face `tokenizers`. Importing this imports none of the `text` extra."""

from collections.abc import Callable, Sequence

from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.tokenizing.encoder import Encoded, Encoder, tokenizer_of
from headrace_server.ingest.tokenizing.loading import find_vocabulary
from headrace_server.storage.cache import Cache

__all__ = ["Encoded", "Encoder", "decoder_of", "find_vocabulary"]


def decoder_of(cache: Cache, recipe: Recipe) -> Callable[[Sequence[int]], str] | None:
    """Shows token ids as text, if the source has a tokenizer. Special tokens stay, and labels of -100 are left out."""
    if recipe.vocabulary is None:
        return None
    tokenizer = tokenizer_of(cache, recipe.vocabulary.digest)
    return lambda ids: str(tokenizer.decode([int(each) for each in ids if 0 <= each < 2**32], False))
