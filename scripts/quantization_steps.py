#!/usr/bin/env python3
"""Show what each step of calibration gains, by adding them one at a time.

The model has one input. Both data files are .npz archives that hold a stack of samples under that input's name.
Each row compiles the model and compares its first output with the float model's: the signal-to-error ratio, and how
often the largest entry is the same.
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import offramp
from offramp.quantizer import Recipe


def recipes() -> Iterator[tuple[str, Recipe]]:
    recipe = Recipe()
    yield "min/max", recipe
    for step in dataclasses.fields(Recipe):
        recipe = dataclasses.replace(recipe, **{step.name: True})
        yield f"+ {step.name}", recipe


def outputs(model: Path, samples: Path, **options: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder, np.load(samples) as stacks:
        offramp.compile(model, Path(folder) / "bundle", **options)
        bundle = offramp.load(Path(folder) / "bundle")
        (port,) = bundle.inputs
        results = [bundle.run({port.name: sample.reshape(port.shape)})[0].ravel() for sample in stacks[port.name]]
    return np.array(results, np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("calibration", type=Path, help="samples to calibrate on")
    parser.add_argument("evaluation", type=Path, help="other samples, to judge by")
    parser.add_argument("--soc", nargs="+", default=["am68a", "tda4vm"])
    args = parser.parse_args()
    expected = outputs(args.model, args.evaluation, offload=False)
    for soc in args.soc:
        for name, recipe in recipes():
            options = {"calibration": args.calibration, "soc": soc, "policy": "coverage", "effort": recipe}
            actual = outputs(args.model, args.evaluation, **options)
            decibels = 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))
            agreement = np.mean(expected.argmax(1) == actual.argmax(1))
            print(f"{soc:8} {name:22} {decibels:5.1f} dB  {agreement:6.1%} agree", flush=True)


if __name__ == "__main__":
    main()
