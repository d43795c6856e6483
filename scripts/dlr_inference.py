#!/usr/bin/env python3
"""Classify an image in the manner of a DLR script. Only the import from Offramp differs."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.compat import dlr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("artifacts", type=Path, help="the folder that a compile wrote")
parser.add_argument("image", type=Path)
parser.add_argument("--size", type=int, default=224, help="the model's height and width")
parser.add_argument("--layout", choices=("NCHW", "NHWC"), default="NCHW", help="NHWC for a TFLite model")
parser.add_argument("--mean", type=float, default=0.0, help="subtracted from pixels of 0 to 255")
parser.add_argument("--std", type=float, default=255.0, help="then divides them")
parser.add_argument("--labels", type=Path, help="class names, one a line")
args = parser.parse_args()

pixels = np.asarray(Image.open(args.image).convert("RGB").resize((args.size, args.size)), np.float32)
batch = ((pixels - args.mean) / args.std)[None]

model = dlr.DLRModel(args.artifacts, "cpu")
outputs = model.run({model.get_input_names()[0]: batch.transpose(0, 3, 1, 2) if args.layout == "NCHW" else batch})

scores = outputs[0].ravel()
names = args.labels.read_text("utf-8").splitlines() if args.labels else range(len(scores))
for index in np.argsort(scores)[::-1][:5]:
    print(f"{names[index]}: {scores[index]:.3f}")
