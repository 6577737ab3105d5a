# Translation with T5, from train.en and train.de, whose lines are aligned.
name: translation
loss: tokens
sources:
  pairs:
    path: data/translation/train.*
    aligned: [en, de]
    tokenizer: google-t5/t5-small
    columns:
      input_ids: {text: en, prefix: "translate English to German: "}
      labels: {text: de}
    max_length: 128
    too_long: truncate
batch: {max_tokens: 2048, pad_multiple: 8}
lr: {schedule: inverse_sqrt, warmup_steps: 4000}
