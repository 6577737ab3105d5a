# Masked language modelling with RoBERTa. Each epoch hides other tokens, and the evaluation set always the same ones.
name: masked
epochs: 2
loss: masked
mask_share: 0.15
sources:
  text: &text
    path: data/train.txt
    tokenizer: FacebookAI/roberta-base
    columns:
      input_ids: {text: text}
    chunk: 128
eval:
  valid: {<<: *text, path: data/valid.txt}
batch: {max_tokens: 4096}
