# Pretraining on tokens that are read in place: a Megatron pair, and flat files without a header.
name: token_files
steps: 40
loss: causal
sources:
  web:
    path: data/web_text_document
    chunk: 256
    boundaries: documents
    holdout: {valid: 0.05}
    weight: 0.7
  code:
    path: data/code/*.npy
    flat: {dtype: uint16, eos: 0}
    chunk: 256
    boundaries: documents
    weight: 0.3
batch: {max_tokens: 2048, layout: packed}
mix: {mode: weighted, unit: tokens}
lr: {schedule: wsd, warmup_steps: 4, decay_ratio: 0.1, decay: linear}
