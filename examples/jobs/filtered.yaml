# The good English and German pages of a web crawl, with 5% held out, and a test file that is read in the same way.
# Each row: {"text": "...", "lang": "en", "score": 3.5, "origin": "news"}.
name: filtered
loss: causal
sources:
  web:
    path: data/web/*.parquet
    tokenizer: openai-community/gpt2
    columns:
      input_ids: {text: text, eos: true}
    where:
      lang: [en, de]
      score: {min: 3}
      origin: {not: spam}
    holdout: {valid: 0.05}
eval:
  test: {like: web, path: data/test.jsonl}
batch: {max_tokens: 4096}
