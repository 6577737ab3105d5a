# Chat fine-tuning, with loss on the assistant's turns.
# Each line of the files: {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
name: chat
epochs: 2
loss: causal
sources:
  chats:
    path: data/chats/*.jsonl
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    columns:
      input_ids: {chat: messages, train_on: assistant}
    max_length: 2048
    too_long: skip
batch: {max_tokens: 4096}
lr: {schedule: cosine, warmup_ratio: 0.03}
