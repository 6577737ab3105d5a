name: stored
seed: 7
steps: 30
sources:
  web: {path: web.parquet, loss: causal, max_length: 32, too_long: split, weight: {0: 3, 20: 1}}
  pairs: {path: pairs.jsonl, loss: rows, batch: {max_rows: 4}}
batch: {max_tokens: 96}
ramp: {of: accumulate, unit: steps, stages: {0: 1, 15: 2}}
mix: weighted
lr: {schedule: cosine, warmup_steps: 3}
