"""Real speech and images for tests. They are built once, from Debian's packages."""

import json

import pytest

import headrace
from benchmarks import speech_corpus


def rows_of(build, field):
    """With absolute paths, so that they can be written to a manifest anywhere."""
    try:
        manifest = build()
    except (SystemExit, FileNotFoundError) as error:
        pytest.skip(f"needs Debian's packages: {error}")
    rows = map(json.loads, manifest.read_text("utf-8").splitlines())
    return [row | {field: str(manifest.parent / row[field])} for row in rows]


def prompts(count, longest=3.0, languages=("en", "es")):
    """Rows of a NeMo manifest, from all over the corpus."""
    rows = rows_of(lambda: speech_corpus.speech(("en", "es")), "audio_filepath")
    rows = [row for row in rows if row["duration"] <= longest and row["lang"] in languages]
    return rows[:: len(rows) // count][:count]


def stamps():
    return rows_of(speech_corpus.stamps, "image_path")


def batches_of(job, **arguments):
    with headrace.Loader(job, **{"device": "cpu"} | arguments) as loader:
        return [batch for step in loader for batch in step]
