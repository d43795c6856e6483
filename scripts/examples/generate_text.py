"""Text from SmolLM2-135M at 4 bits. The bundle keeps the keys and values; this script only picks each next token.

pip install tokenizers onnxruntime-genai torch transformers onnx-ir
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2
python generate_text.py smollm2 "What is the capital of France?"
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import offramp

CONTEXT = 512
folder, question = Path(sys.argv[1]), sys.argv[2]
if not (folder / "bundle").exists():
    offramp.compile(folder / "model.onnx", folder / "bundle", soc="cpu", context=CONTEXT)

tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
new = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
answer = []
with offramp.load(folder / "bundle") as model:
    for _ in range(CONTEXT - len(new)):
        (logits,) = model.run({"input_ids": np.array([new])})
        new = [int(logits.argmax())]
        if new == [tokenizer.token_to_id("<|im_end|>")]:
            break
        answer += new
print(tokenizer.decode(answer))
