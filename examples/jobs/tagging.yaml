# Named entities with BERT. Each word's tag goes on its first token, and the other tokens get -100.
# Each row: {"tokens": ["Ann", "Lee", "mills"], "ner_tags": ["B-PER", "I-PER", "O"]}, or the tags' numbers.
name: tagging
epochs: 3
loss: tokens
sources:
  sentences:
    path: data/entities/train-*.parquet
    tokenizer: google-bert/bert-base-cased
    columns:
      input_ids: {words: tokens}
      labels: {from: ner_tags, per: word, classes: [O, B-PER, I-PER, B-LOC, I-LOC]}
    max_length: 128
    too_long: truncate
batch: {max_tokens: 2048}
