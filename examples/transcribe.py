"""Transcribes English speech with Whisper:  transcribe.py FOLDER RECORDING.wav

The recording has 16-bit samples at 16 kHz. It needs transformers, and the folder that this makes:

    optimum-cli export onnx --model openai/whisper-tiny --no-post-process FOLDER
"""

import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

import tensorkiln as kiln

RATE, WINDOW = 16_000, 30 * 16_000
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, recording = Path(sys.argv[1]), sys.argv[2]
with wave.open(recording) as file:
    if (file.getframerate(), file.getsampwidth()) != (RATE, 2):
        sys.exit(f"{recording} must have 16-bit samples at 16 kHz")
    frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    sound = frames.reshape(-1, file.getnchannels()).mean(1) / 32768

processor = WhisperProcessor.from_pretrained(folder)
settings = json.loads((folder / "generation_config.json").read_text())
encoder = kiln.build(folder / "encoder_model.onnx", shapes={"batch_size": 1})
first_step = kiln.build(folder / "decoder_model.onnx", shapes={"batch_size": 1})
decoder = kiln.build(
    folder / "decoder_with_past_model.onnx",
    state={"past_key_values.*": "present.*"},
    shapes={
        "batch_size": 1,
        "decoder_sequence_length": 1,
        "past_decoder_sequence_length": (0, 32, settings["max_length"]),
    },
)
session = decoder.session()


def tokens(window: np.ndarray) -> Iterator[int]:
    features = processor(window, sampling_rate=RATE).input_features
    heard = encoder.run({"input_features": features})["last_hidden_state"]
    prompt = [processor.tokenizer.convert_tokens_to_ids(PROMPT)]
    outputs = first_step.run({"input_ids": prompt, "encoder_hidden_states": heard})
    logits = outputs.pop("logits")

    # The decoder's own keys and values begin its state. The encoder's stay ordinary inputs.
    past = {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
    session.set_state({name: past.pop(name) for name in decoder.state})
    while session.length < settings["max_length"]:
        logits[..., settings["suppress_tokens"]] = -np.inf
        token = int(logits[0, -1].argmax())
        if token == settings["eos_token_id"]:
            return
        yield token
        logits = session.run({"input_ids": [[token]], **past})["logits"]


spoken = [token for at in range(0, len(sound), WINDOW) for token in tokens(sound[at : at + WINDOW])]
print(
    processor.decode(spoken, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
)
