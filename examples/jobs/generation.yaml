# Prompts for `model.generate(**batch)`, with the tests that score each answer in `batch.objects["tests"]`.
# Each line of the file: {"task": "...", "tests": [{"arguments": [2, 3], "result": 5}]}
name: generation
shuffle: false
sources:
  tasks:
    path: data/tasks.jsonl
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    columns:
      input_ids:
        chat: {system: Answer with one Python function., user: "{task}"}
        generation_prompt: true
        side: left  # so that each prompt ends where its answer begins
      tests: {dtype: object}
batch: {max_rows: 16}
