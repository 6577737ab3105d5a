"""A tokenizer with a token for each byte, so lengths can be counted by eye and most scripts span several tokens."""

import json

import pytest

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def byte_tokenizer(fallback=False):
    """As GPT-2's spells bytes, or with `fallback`, as Llama's does."""
    tokenizers = pytest.importorskip("tokenizers")
    if fallback:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        made.decoder = tokenizers.decoders.ByteFallback()
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        made = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["</s>", "<user>", "<assistant>"])
    return made


def text_source(folder, rows, columns, tokenizer=None):
    (folder / "bytes").mkdir(exist_ok=True)
    (tokenizer or byte_tokenizer()).save(str(folder / "bytes/tokenizer.json"))
    (folder / "bytes/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    return stored_source(folder, rows) | {"tokenizer": str(folder / "bytes"), "columns": columns}


def stored_source(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": str(folder / "rows.jsonl")}


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
