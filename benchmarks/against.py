"""This tree beside an earlier commit, by turns in one run: `python -m benchmarks.against COMMIT [TASK...]`.

Each task runs in fresh processes through the public surface alone, so it works with any release. A figure is the least
CPU time of its tries, which other work on the machine disturbs less than wall time.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.corpus import corpus

ROOT = Path(__file__).parents[1]
PARTS = "client", "server", "protos"
TRIES = 5
CHATS = 6000
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chats(folder: Path, sentences: int) -> dict:
    """One to three exchanges, whose turns are each so many of the dictionary's entries."""
    chance, texts = random.Random(0), pq.read_table(corpus("dictionary"), columns=["text"])["text"].to_pylist()
    with (path := folder / f"chats-{sentences}.jsonl").open("w") as file:
        for _ in range(CHATS // sentences):
            roles = ["user", "assistant"] * chance.randint(1, 3)
            messages = [{"role": role, "content": " ".join(chance.choices(texts, k=sentences))} for role in roles]
            file.write(json.dumps({"messages": messages}) + "\n")
    source = {"path": str(path), "tokenizer": CHAT_TOKENIZER, "columns": {"input_ids": {"chat": "messages"}}}
    return {"sources": {"chats": source}, "loss": "causal", "batch": {"max_tokens": 65_536}}


def tokens(epochs: int, ranks: int) -> dict:
    source = {"path": str(corpus("dictionary")), "columns": ["input_ids"], "too_long": "truncate"}
    return {
        "sources": {"a": source},
        "loss": "causal",
        "batch": {"max_tokens": 16_384},
        "epochs": epochs,
        "ranks": ranks,
    }


TASKS = {
    "short-chats": ("prepare", lambda folder: chats(folder, 1)),
    "long-chats": ("prepare", lambda folder: chats(folder, 5)),
    "planning": ("plan", lambda _: tokens(100, 8)),
    "delivery": ("deliver", lambda _: tokens(12, 1)),
}


def _run(kind: str, job: dict) -> float:
    """A small job first pays for imports and the tokenizer, and a short one for preparing what is not measured."""
    import headrace

    if kind == "prepare":
        source, small = job["sources"]["chats"], Path(os.environ["HEADRACE_CACHE"], "small.jsonl")
        small.write_text(Path(source["path"]).read_text().partition("\n")[0])
        len(headrace.Loader(job | {"sources": {"chats": source | {"path": str(small)}}}))
    else:
        headrace.Loader(job | {"epochs": 1}, device="cpu").step(0)
    with headrace.Loader(job, device="cpu") as loader:
        if kind == "deliver":
            len(loader)
        start = time.process_time()
        sum(len(step) for step in loader) if kind == "deliver" else len(loader)
        return time.process_time() - start


def unpack(commit: str, folder: Path | str) -> None:
    archive = subprocess.check_output(["git", "archive", commit, *PARTS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def python_path(tree: Path) -> str:
    return os.pathsep.join([*(str(tree / part) for part in PARTS), str(ROOT)])


def measure(tree: Path, kind: str, job: dict) -> float:
    with tempfile.TemporaryDirectory() as cache:
        program = f"from benchmarks.against import _run; print(_run({kind!r}, {job!r}))"
        settings = os.environ | {"PYTHONPATH": python_path(tree), "HEADRACE_CACHE": cache, "HEADRACE_SERVER": ""}
        return float(subprocess.check_output([sys.executable, "-c", program], env=settings))


def main(commit: str, *names: str) -> None:
    print(f"| task | CPU-seconds | at {commit} | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        unpack(commit, scratch)
        for name in names or TASKS:
            kind, job = TASKS[name][0], TASKS[name][1](Path(scratch))
            tries = [[measure(tree, kind, job) for tree in (ROOT, Path(scratch))] for _ in range(TRIES)]
            now, before = map(min, zip(*tries))
            print(f"| {name} | {now:.2f} | {before:.2f} | {now / before:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
