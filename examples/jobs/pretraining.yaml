# Pretraining on text in S3: documents are joined and cut into chunks, and books take over from step 30.
# The server needs `--data-root s3://corpora` and its own AWS credentials.
name: pretraining
steps: 40
loss: causal
sources:
  web:
    path: s3://corpora/web/*.jsonl.zst
    tokenizer: openai-community/gpt2
    columns:
      input_ids: {text: text, eos: true}
    chunk: 256
    weight: {0: 0.9, 30: 0.2}
  books:
    path: s3://corpora/books
    tokenizer: openai-community/gpt2
    columns:
      input_ids: {text: text, eos: true}
    chunk: 256
    weight: {0: 0.1, 30: 0.8}
batch: {max_tokens: 2048}
mix: {mode: weighted, unit: tokens}
lr: {schedule: cosine, warmup_steps: 4}
