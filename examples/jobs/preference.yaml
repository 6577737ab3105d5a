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
batch: {max_tokens: 2048}
