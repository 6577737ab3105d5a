# Two classification tasks for one BERT. Each batch comes from one task, and `batch.tasks` names it.
name: multitask
epochs: 3
sources:
  reviews:
    path: data/reviews.csv
    tokenizer: google-bert/bert-base-uncased
    columns:
      input_ids: {text: review}
      labels: {from: sentiment, classes: [negative, positive]}
    tasks: {sentiment: labels}
    max_length: 64
    too_long: truncate
  inference:
    path: data/inference.tsv
    tokenizer: google-bert/bert-base-uncased
    columns:
      input_ids: {text: [premise, hypothesis]}
      labels: {from: gold, classes: [entailment, neutral, contradiction]}
    tasks: {entailment: labels}
    max_length: 64
    too_long: truncate
batch: {max_rows: 16}
mix: {mode: shuffled}
