"""Two real corpora, built once from Debian's packages into benchmarks/data/.

dictionary   the entries of the GNU Collaborative International Dictionary of English: short rows
manuals      the sections of the Linux and Python manuals: a long tail

Each is a Parquet file with `text` and GPT-2's `input_ids`. Building needs apt-get, dpkg and GPT-2's tokenizer.
`python -m benchmarks.corpus` builds both.
"""

import gzip
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

DATA = Path(__file__).parent / "data"
TOKENIZER = "openai-community/gpt2"
ROW_GROUP = 20_000
SCHEMA = pa.schema({"text": pa.string(), "input_ids": pa.list_(pa.int32())})

ENTRY_BREAK = re.compile(r"\n\n(?=\S)")
HEADING_RULE = re.compile(r"\n[=\-~^*]{4,}\n")
BLANKS = re.compile(r"[ \t]+")
SHORTEST_SECTION = 21


def _dictionary_entries(root: Path) -> Iterator[str]:
    book = gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes()).decode("latin1")
    for entry in ENTRY_BREAK.split(book):
        if words := entry.split():
            yield " ".join(words)


def _manual_sections(root: Path) -> Iterator[str]:
    for page in sorted(root.glob("usr/share/doc/*/html/_sources/**/*.txt")):
        if "translations" in page.parts:
            continue
        for section in HEADING_RULE.split(page.read_text("utf-8", "replace")):
            if len(section := BLANKS.sub(" ", section).strip()) >= SHORTEST_SECTION:
                yield section


RECIPES = {
    "dictionary": (["dict-gcide"], _dictionary_entries),
    "manuals": (["linux-doc-6.1", "python3.11-doc"], _manual_sections),
}


def corpus(name: str) -> Path:
    """The Parquet file of "dictionary" or "manuals"."""
    path = DATA / f"{name}.parquet"
    if not path.exists():
        packages, read = RECIPES[name]
        DATA.mkdir(exist_ok=True)
        # Built aside and then moved, so that an interrupted build is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            _write(list(read(_unpack(packages, Path(folder)))), Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path


def lengths_of(name: str) -> np.ndarray:
    """The tokens in each row of a corpus."""
    return pc.list_value_length(pq.read_table(corpus(name), columns=["input_ids"])["input_ids"]).to_numpy()


def _unpack(packages: list[str], folder: Path) -> Path:
    fetched = subprocess.run(["apt-get", "download", *packages], cwd=folder, capture_output=True, text=True)
    if fetched.returncode:
        raise SystemExit(f"cannot download {packages}: run `apt-get update` on Debian 12 first.\n{fetched.stderr}")
    for archive in folder.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", archive, folder], check=True)
    return folder


def _write(texts: list[str], path: Path) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    with pq.ParquetWriter(path, SCHEMA) as writer:
        for start in range(0, len(texts), ROW_GROUP):
            group = texts[start : start + ROW_GROUP]
            ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(group)]
            writer.write_table(pa.table([group, ids], schema=SCHEMA))


if __name__ == "__main__":
    print("| corpus | rows | tokens | median | longest |\n|---|---|---|---|---|")
    for name in RECIPES:
        lengths = lengths_of(name)
        print(f"| {name} | {len(lengths):,} | {lengths.sum():,} | {np.median(lengths):.0f} | {lengths.max():,} |")
