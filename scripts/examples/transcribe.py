"""An English transcript from Whisper-tiny, for up to 30 seconds of a mono, 16 kHz, 16-bit WAV file.

pip install optimum-onnx
optimum-cli export onnx --model openai/whisper-tiny --no-post-process whisper
python transcribe.py whisper speech.wav
"""

import sys
import wave
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

import offramp

CONTEXT, LAYERS, FRAMES = 448, 4, 1500
folder, processor = Path(sys.argv[1]), WhisperProcessor.from_pretrained(sys.argv[1])
heard = [f"{layer}.encoder.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
if not (folder / "decode").exists():
    small = {"soc": "cpu", "weight_bits": 8}
    offramp.compile(
        folder / "encoder_model.onnx", folder / "encode", input_shapes={"input_features": (1, 80, 2 * FRAMES)}, **small
    )
    # Of the decoder's first step, only the keys and values that it makes of the sound are kept.
    shapes = {"input_ids": (1, 1), "encoder_hidden_states": (1, FRAMES, 384)}
    cut = {"outputs": [f"present.{name}" for name in heard], "constants": {"input_ids": 0}}
    offramp.compile(folder / "decoder_model.onnx", folder / "project", input_shapes=shapes, **cut, **small)
    shapes = {f"past_key_values.{heard[0]}": (1, 6, FRAMES, 64)}
    offramp.compile(
        folder / "decoder_with_past_model.onnx", folder / "decode", input_shapes=shapes, context=CONTEXT, **small
    )

with wave.open(sys.argv[2]) as file:
    if file.getparams()[:3] != (1, 2, 16000) or file.getnframes() > 30 * 16000:
        sys.exit("give at most 30 seconds of mono, 16-bit sound at 16 kHz")
    sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
encode, project, decode = (offramp.load(folder / name) for name in ("encode", "project", "decode"))
(hidden,) = encode.run({"input_features": processor(sound, sampling_rate=16000, return_tensors="np").input_features})
keys = project.run({"encoder_hidden_states": hidden})
decode.hold({f"past_key_values.{name}": array for name, array in zip(heard, keys, strict=True)})

new = tokens = processor.tokenizer.convert_tokens_to_ids(
    ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
)
while len(tokens) < CONTEXT and tokens[-1] != processor.tokenizer.eos_token_id:
    new = [int(decode.run({"input_ids": np.array([new])})[0].argmax())]
    tokens = tokens + new
print(processor.decode(tokens, skip_special_tokens=True).strip())
