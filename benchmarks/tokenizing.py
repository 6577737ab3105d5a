"""From a raw file to rows of ids on the disk: Headrace beside `datasets.map` at its best.

Each try is a fresh process with an empty cache. The imports are done and the tokenizer's files are on the disk; loading
them is timed. `datasets` is tried in three ways and Headrace three times, and the fastest of each counts. Both must
give the same ids and labels.
`python -m benchmarks.tokenizing` prints the table. Arguments choose among the tasks.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from benchmarks.chats import chats
from benchmarks.corpus import TOKENIZER, corpus
from benchmarks.preparation import CORES, measure, prepare

BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
# `transformers` finds the assistant's tokens only by these markers. Headrace gets the template as it is published.
MARKED = """{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}{{ '<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
' }}{% endif %}{% if message['role'] == 'assistant' %}{{ '<|im_start|>assistant
' }}{% generation %}{{ message['content'] + '<|im_end|>
' }}{% endgeneration %}{% else %}{{ '<|im_start|>' + message['role'] + '
' + message['content'] + '<|im_end|>
' }}{% endif %}{% endfor %}"""


class Task(NamedTuple):
    tokenizer: str
    corpus: str
    batch_sizes: tuple[int, ...]
    target: int | None = None


TASKS = {
    "gpt2": Task(TOKENIZER, "dictionary", (200, 2000), 15),
    "chats": Task(SMOL, "chats", (8, 64), 5),
    "bert": Task(BERT, "dictionary", (200, 2000), 5),
    "manuals": Task(TOKENIZER, "manuals", (50, 500)),
}


def map_with_datasets(path: Path, cache: str, folder: str, processes: int | None, rows: int) -> Callable[[], Any]:
    """Only the ids and labels are made, as 32-bit numbers. Texts go straight to the quickest call of `tokenizers`."""
    import datasets
    from tokenizers import Tokenizer

    datasets.disable_progress_bars()
    if is_chat := path.stem == "chats":
        from transformers import TokenizersBackend, logging

        logging.set_verbosity_error()

    def run() -> Any:
        tokenizer = (
            TokenizersBackend.from_pretrained(folder) if is_chat else Tokenizer.from_file(f"{folder}/tokenizer.json")
        )

        def of_texts(texts: list[str]) -> dict[str, Any]:
            return {"input_ids": [own.ids for own in tokenizer.encode_batch_fast(texts)]}

        def of_chats(messages: list[Any]) -> dict[str, Any]:
            made = tokenizer.apply_chat_template(
                messages,
                chat_template=MARKED,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"return_attention_mask": False},
            )
            ids = [np.array(own, np.int32) for own in made["input_ids"]]
            return {"input_ids": ids, "labels": [np.where(*own, -100) for own in zip(made["assistant_masks"], ids)]}

        read = datasets.Dataset.from_text if path.suffix == ".txt" else datasets.Dataset.from_json
        raw, names = read(str(path), cache_dir=cache), ["input_ids", "labels"][: 1 + is_chat]
        return raw.map(
            of_chats if is_chat else of_texts,
            input_columns=raw.column_names,
            remove_columns=raw.column_names,
            features=datasets.Features(dict.fromkeys(names, datasets.List(datasets.Value("int32")))),
            batched=True,
            batch_size=rows,
            num_proc=processes,
            new_fingerprint="tokenized",  # or it would hash the tokenizer
        )

    return run


def raw_file(name: str, folder: Path) -> Path:
    if name == "chats":  # without the few that have a blank message, which Headrace would refuse
        lines = chats().read_text().splitlines()
        lines = [own for own in lines if all(each["content"].strip() for each in json.loads(own)["messages"])]
    else:
        lines = pq.read_table(corpus(name), columns=["text"])["text"].to_pylist()
        lines = lines if name == "dictionary" else [json.dumps({"text": text}) for text in lines]
    path = folder / f"{name}.{'txt' if name == 'dictionary' else 'jsonl'}"
    path.write_text("".join(line + "\n" for line in lines), "utf-8")
    return path


def _digests(made: Any) -> dict[str, Any]:
    """Of each column's lengths and values, as the cache takes them."""
    from headrace_server.core.digests import Digest

    if hasattr(made, "contents"):
        stored = {name: [block.columns[name] for block in made.contents.blocks] for name in made.types}
        return {
            name: (
                Digest.joined(each.lengths_digest for each in own),
                Digest.joined(each.values_digest for each in own),
            )
            for name, own in stored.items()
        }
    columns = {name: made.data.column(name).combine_chunks() for name in made.column_names}
    return {
        name: (Digest.of(own.value_lengths().to_numpy()), Digest.of(own.flatten().to_numpy()))
        for name, own in columns.items()
    }


def main(folder: Path, names: list[str]) -> None:
    from transformers import AutoTokenizer

    print("| task | M tokens | Headrace, s | CPU-s | `datasets`, s | CPU-s | its best way | ratio | of CPU | target |")
    print("|---" * 10 + "|")
    for name in names:
        task, saved = TASKS[name], str(folder / name)
        AutoTokenizer.from_pretrained(task.tokenizer).save_pretrained(saved)
        path, column = raw_file(task.corpus, folder), {"chat": "messages"} if name == "chats" else {"text": "text"}
        headrace = prepare, path, CORES, {"tokenizer": saved, "columns": {"input_ids": column}}
        ways = [(None, task.batch_sizes[-1]), *((CORES, rows) for rows in task.batch_sizes)]
        cases = [case for way in ways for case in [headrace, (map_with_datasets, path, saved, *way)]]
        figures = measure(*cases, tries=1, summary=_digests)
        if any(own.summary != figures[0].summary for own in figures):
            raise SystemExit(f"{name}: the two sides made different rows")
        ours, (peer, (processes, rows)) = (
            min(figures[::2]),
            min(zip(figures[1::2], ways), key=lambda own: own[0].seconds),
        )
        cells = [
            f"{task.tokenizer.partition('/')[2]}, {task.corpus}",
            f"{ours.summary['input_ids'][1].count / 1e6:.1f}",
        ]
        cells += [f"{seconds:.2f}" for own in (ours, peer) for seconds in (own.seconds, own.cpu_seconds)]
        cells += [f"`num_proc={processes}, batch_size={rows}`", f"{peer.seconds / ours.seconds:.1f}"]
        print(f"| {' | '.join(cells)} | {peer.cpu_seconds / ours.cpu_seconds:.1f} | {task.target or ''} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or list(TASKS))
