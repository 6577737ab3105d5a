# Instruction tuning on Alpaca's fields, with the model's chat template and loss on the answers.
# Each row: {"instruction": "...", "input": "...", "output": "..."}, where most inputs are empty.
name: alpaca
epochs: 2
loss: causal
sources:
  instructions:
    path: data/alpaca.json
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    columns:
      input_ids:
        chat:
          system: Be brief.
          user: ["{instruction}", "\n\n{input}"]
          assistant: "{output}"
        optional: input  # where it is blank, its part of the turn is left out
    max_length: 1024
    too_long: skip
batch: {max_tokens: 4096}
