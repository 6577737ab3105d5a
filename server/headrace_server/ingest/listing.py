"""Resolves a source's settings to its files and its recipe. No row is read yet."""

from collections.abc import Mapping
from dataclasses import replace

from headrace.job import Source
from headrace_server.ingest.files import Roots
from headrace_server.ingest.formats import COMPRESSED, FORMATS, format_of
from headrace_server.ingest.globs import find_files, grouped
from headrace_server.ingest.ignore_rules import notes_on_duplicates, notes_on_ignored
from headrace_server.ingest.recipe_builder import build_recipe
from headrace_server.ingest.records import Listing
from headrace_server.ingest.revisions import Revisions
from headrace_server.ingest.splits import notes_on_splits
from headrace_server.ingest.tokenizing import find_vocabulary, with_transcripts
from headrace_server.ingest.tokens.finding import token_files, token_recipe
from headrace_server.ingest.transforms import TRANSFORMS, find_function
from headrace_server.storage.cache import Cache


def list_source(
    source: Source,
    roots: Roots,
    cache: Cache,
    widest: int = 0,
    training: bool = True,
    loss: str | None = None,
    commits: Mapping[str, str] | None = None,
) -> Listing:
    """`commits` are those of the hub's data sets that a saved state names."""
    matches: dict[str, list[str]] = {}
    ignored: set[str] = set()
    revisions = Revisions(roots, cache, commits or {})
    paths = list(map(revisions.pinned, source.locations))
    entries = [[path] for path in paths] if source.rotate else [paths]
    shards = [find_files(roots, own, ignored, matches) for own in entries]
    passed_over: list[str] = []
    if tokens := token_recipe(source, [file for files in shards for file in files]):
        named = {files[0] for files in matches.values() if len(files) == 1}
        found = [token_files(files, tokens, roots, named) for files in shards]
        shards, passed_over = [files for files, _ in found], [note for _, own in found for note in own]
        kept = {file.name for files in shards for file in files}
        matches = {path: [name for name in names if name in kept] or names for path, names in matches.items()}
    elif source.aligned:
        shards = [grouped(files, source.aligned, roots) for files in shards]
    pinned = {key: revisions.pinned(own) for key in ("tokenizer", "chat_template") if (own := getattr(source, key))}
    vocabulary, tokenizer_files = find_vocabulary(source.model_copy(update=pinned), roots, cache)
    transform = find_function(source.transform, TRANSFORMS) if source.transform else None
    recipe = replace(build_recipe(source, vocabulary, transform, widest, loss), tokens=tokens)
    recipe, transcript_notes = with_transcripts(recipe, source, cache)
    locations = {file.name: file.location for files in shards for file in files}
    notes = notes_on_ignored(ignored - locations.keys(), FORMATS, COMPRESSED) + notes_on_splits(matches, training)
    notes += notes_on_duplicates(locations.items(), COMPRESSED) + revisions.notes + passed_over + transcript_notes
    listing = Listing(shards, recipe, tokenizer_files, notes, revisions.commits)
    for file in () if tokens else listing.files:
        format_of(file, recipe.reading)
    return listing


def check_access(listing: Listing, roots: Roots) -> None:
    """For a listing that comes from the cache, which a server with other roots may have written."""
    for file in listing.files + listing.tokenizer_files:
        for each in file, *file.beside:
            roots.check(each.location)
