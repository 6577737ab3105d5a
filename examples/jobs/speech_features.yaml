# Speech recognition from stored filterbank features of shape [frames, 80], with the transcript's tokens as labels.
name: speech-features
loss: tokens
sources:
  utterances:
    path: data/speech
    tokenizer: openai/whisper-tiny
    columns:
      input_features: {from: audio.fbank, dtype: float32, mask: attention_mask}
      labels: {text: transcript, language: en}
      speaker:
    length: input_features
batch: {max_tokens: 3000}  # frames
