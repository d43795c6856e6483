#!/usr/bin/env python3
"""Compile a float ONNX or TFLite image model in the manner of a TVM + TIDL script. Only one import differs."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import tflite
from PIL import Image

from offramp.compat import relay, tidl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a channels-first .onnx or a channels-last .tflite file")
parser.add_argument("images", type=Path, help="a folder of calibration images")
parser.add_argument("artifacts", type=Path, help="the folder to write")
parser.add_argument("--pc-inference", action="store_true", help="build for this computer, not for the board")
parser.add_argument("--mean", type=float, default=0.0, help="subtracted from pixels of 0 to 255")
parser.add_argument("--std", type=float, default=255.0, help="then divides them")
args = parser.parse_args()

if args.model.suffix == ".tflite":
    model = tflite.Model.GetRootAsModel(args.model.read_bytes(), 0)
    port = model.Subgraphs(0).Tensors(model.Subgraphs(0).Inputs(0))
    name, height, width, axes = port.Name().decode(), port.Shape(1), port.Shape(2), (0, 1, 2)
    mod, params = relay.frontend.from_tflite(model, {name: (1, height, width, 3)}, {name: "float32"})
else:
    model = onnx.load(args.model)
    weights = {initializer.name for initializer in model.graph.initializer}
    port = next(port for port in model.graph.input if port.name not in weights)
    height, width = (extent.dim_value for extent in port.type.tensor_type.shape.dim[2:])
    name, axes = port.name, (2, 0, 1)
    mod, params = relay.frontend.from_onnx(model, shape={name: (1, 3, height, width)})

files = sorted(path for path in args.images.iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp"))
images = (np.asarray(Image.open(path).convert("RGB").resize((width, height)), np.float32) for path in files)
samples = [{name: ((image - args.mean) / args.std).transpose(axes)[None]} for image in images]

compiler = tidl.TIDLCompiler("J7", "8.0", artifacts_folder=args.artifacts, tensor_bits=8, accuracy_level=1)
mod, status = compiler.enable(mod, params, samples)
if status < 0:
    raise SystemExit("the model could not be partitioned")

target = "llvm" if args.pc_inference else "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu"
with tidl.build_config(tidl_compiler=compiler):
    graph, lib, params = relay.build_module.build(mod, target=target, params=params)
tidl.remove_tidl_params(params)

args.artifacts.mkdir(parents=True, exist_ok=True)
lib.export_library(args.artifacts / "deploy_lib.so")
(args.artifacts / "deploy_graph.json").write_text(graph, "utf-8")
(args.artifacts / "deploy_param.params").write_bytes(relay.save_param_dict(params))
print(f"Wrote {args.artifacts}, with {'simulated accelerator subgraphs' if status else 'nothing offloaded'}")
