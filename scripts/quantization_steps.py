#!/usr/bin/env python3
"""Show what each step of calibration gains, by adding them one at a time.

The model has one input. Both data files are .npz archives that hold a stack of samples under that input's name.
Each row quantizes the model and compares its first output with the float model's, both in the IR's evaluator, so no C
is compiled. Like fit_timing.py, this measures the compiler's insides and is no example of the public API.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offramp import ir
from offramp.frontends import import_model
from offramp.ir.passes import simplify
from offramp.partitioner import partition
from offramp.quantizer import EFFORTS, QuantizeOptions, Recipe, quantize
from offramp.targets.soc import load_soc

Feeds = list[dict[str, np.ndarray]]


def recipes() -> Iterator[tuple[str, Recipe]]:
    recipe = Recipe()
    yield "min/max", recipe
    for step in dataclasses.fields(Recipe):
        if getattr(EFFORTS["full"], step.name) and not getattr(recipe, step.name):
            recipe = dataclasses.replace(recipe, **{step.name: True})
            yield f"+ {step.name}", recipe


def read_samples(path: Path, module: ir.Module) -> Feeds:
    ((name, port),) = module.inputs.items()
    with np.load(path) as stacks:
        return [{name: sample.reshape(port.shape)} for sample in stacks[name]]


def outputs(module: ir.Module, feeds: Feeds) -> np.ndarray:
    return np.array([ir.evaluate_module(module, feed)[0].ravel() for feed in feeds], np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("calibration", type=Path, help="samples to calibrate on")
    parser.add_argument("evaluation", type=Path, help="other samples, to judge by")
    parser.add_argument("--soc", nargs="+", default=["am68a", "tda4vm"])
    args = parser.parse_args()

    module = simplify(import_model(args.model))
    samples, feeds = read_samples(args.calibration, module), read_samples(args.evaluation, module)
    expected = outputs(module, feeds)
    for soc in map(load_soc, args.soc):
        parts = partition(module, soc, policy="coverage").module
        for name, recipe in recipes():
            actual = outputs(quantize(parts, soc, samples, QuantizeOptions(effort=recipe)).module, feeds)
            decibels = 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))
            print(f"{soc.name:8} {name:22} {decibels:5.1f} dB", flush=True)


if __name__ == "__main__":
    main()
