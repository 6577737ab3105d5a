# Speech recognition with Whisper, from a NeMo manifest. `headrace.audio.whisper_features` makes the model's input.
name: speech
loss: tokens
sources:
  utterances:
    path: data/speech/manifest.jsonl
    tokenizer: openai/whisper-tiny
    columns:
      input_values: {audio: audio_filepath, rate: 16000, duration: duration}
      labels: {text: text, language: {from: lang}}
    process: augment  # speed, gain and noise, drawn anew in each epoch
    too_long: skip    # past Whisper's 30 seconds or 448 labels
batch: {max_rows: 16}  # Whisper pads each row to 30 seconds; for other models, use max_seconds
