"""How much is read at a time, and how large a file's parts may be."""

from dataclasses import dataclass


@dataclass(slots=True)
class Sizes:
    """No cache key holds these. Tests lower them, so that a small file takes the paths of a huge one."""

    piece_bytes: int = 32 * 2**20  # one task reads about this much of a file,
    batch_bytes: int = 2 * 2**20  # and this much at a time
    # Compressed files are copied into the cache while they wait, so only this much is scanned for each worker.
    scanned_ahead_bytes: int = 512 * 2**20
    trailer_bytes: int = 16 * 2**20  # a footer, or the page indexes and Bloom filters before one
    max_line_bytes: int = 64 * 2**20
    max_row_bytes: int = 256 * 2**20
    max_text_characters: int = 2**25  # a tokenizer needs about a hundred bytes for each
    max_files: int = 1_000_000


SIZES = Sizes()
