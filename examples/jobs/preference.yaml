# Preference pairs, as for DPO: a prompt with a chosen and a rejected answer. Only the answers have labels.
# Each field is a list of messages, or plain text.
name: preference
loss: rows
sources:
  pairs:
    path: data/preferences.json
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    columns:
      chosen_input_ids: {chat: [prompt, chosen], train_on: last}
      rejected_input_ids: {chat: [prompt, rejected], train_on: last}
    max_length: 1024  # of each side
    too_long: skip    # truncation would cut the answers
# At most 4 pairs x 2 sides x 1,024 = 8,192 slots. `max_tokens` would count only the longer side of each pair.
batch: {max_rows: 4}
