"""A tokenizer with a token for each byte, and what a job serves with it, as text."""

import json
import warnings

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import headrace
from tests.ingest.support import rows_in, write, write_jsonl

# Like Qwen's templates, this passes over the roles that it does not know.
WITH_TOOLS = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}({{ m.role }})"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content and loop.last }}{{ m.content }}"
    "{% for c in m.tool_calls %}!{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{{ '(assistant)' if add_generation_prompt }}"
)
PLAIN = (
    "{% for m in messages %}({{ m.role }}){{ m.content }}<end>{% endfor %}{{ '(assistant)' if add_generation_prompt }}"
)
OPEN = PLAIN.replace("<end>", "{{ '\\n' }}")


def byte_tokenizer(*added):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<end>", *added])
    return tokenizer


TOKENIZER = byte_tokenizer()


def save_tokenizer(folder, template, tokenizer=TOKENIZER):
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": template}
    write(folder / "tokenizer_config.json", json.dumps(settings))
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def say(role, content=None, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def serve(folder, rows, column, template=PLAIN, tokenizer=TOKENIZER, **source):
    """By row id, the whole text and the trained text; and the warnings. `rows` may be a path."""
    path = write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    source |= {"path": path, "tokenizer": save_tokenizer(folder / "tokenizer", template, tokenizer)}
    source |= {} if column is None else {"columns": {"input_ids": column}}
    job = {"sources": {"data": source}, "loss": "causal", "batch": {"max_rows": 512}}
    with warnings.catch_warnings(record=True) as told, headrace.Loader(job) as loader:
        warnings.simplefilter("always")
        found = {row: own for step in loader for batch in step for row, own in rows_in(batch).items()}
    texts = {
        row: tuple(
            tokenizer.decode([each for each in own[name] if each >= 0], False) for name in ("input_ids", "labels")
        )
        for row, own in sorted(found.items())
    }
    return texts, [str(each.message) for each in told if each.category is headrace.HeadraceWarning]
