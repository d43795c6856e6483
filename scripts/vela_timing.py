"""Compares the estimates for the Ethos-U chips with those of Arm's compiler, Vela. Neither is a board's time.

python scripts/vela_timing.py MODEL.tflite...   a table for quantized models
python scripts/vela_timing.py --fit             the constants for the descriptions, from six networks of our own
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import timing_networks as networks
from fit_timing import Constant, Row, print_fit

import offramp
from offramp.frontends import import_model
from offramp.ir.passes import simplify
from offramp.partitioner import partition
from offramp.targets.soc import load_soc

CONFIGURATIONS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-512"}
FITTED_TO = [name for name, (_, size) in networks.NETWORKS.items() if size == 224]
FIRST_GUESSES = {"matrix_efficiency": 0.8, "depthwise_efficiency": 0.7, "vector_efficiency": 0.2, "layer_setup_us": 1.0}
DMA_GUESSES = {"ethos-u55": 0.4, "ethos-u65": 9.6, "ethos-u85": 9.6}  # four fifths of the peak
CONSTANTS = [
    Constant(key, (soc,), guess)
    for soc in CONFIGURATIONS
    for key, guess in (FIRST_GUESSES | {"dma_gb_per_s": DMA_GUESSES[soc]}).items()
]


def vela_ms(model: Path, soc: str) -> float:
    """With Vela's default system and memory mode for that chip."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--accelerator-config", CONFIGURATIONS[soc], "--output-dir", folder]
        subprocess.run([sys.executable, "-m", "ethosu.vela", model, *flags], check=True, capture_output=True)
        (summary,) = Path(folder).glob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text().splitlines())
    return 1e3 * float(row["inference_time"])


def rows_of(name: str, model: Path) -> Iterator[Row]:
    module = simplify(import_model(model))
    for soc in map(load_soc, CONFIGURATIONS):
        parts = partition(module, soc, policy="coverage", calibrated=False)
        yield Row(name, 0, soc, parts.module, (vela_ms(model, soc.name),), npu_only=True)


def exported(name: str, folder: Path) -> Path:
    module = networks.module_of(name)
    images = [np.random.default_rng(seed).standard_normal(module.inputs["image"].shape, np.float32) for seed in (0, 1)]
    offramp.export(module, folder, soc="ethos-u65", policy="coverage", calibration=images, effort="minmax")
    return folder / "int8.tflite"


def print_table(rows: Sequence[Row]) -> None:
    print(f"| Model | {' | '.join(CONFIGURATIONS)} |\n{'|---' * (1 + len(CONFIGURATIONS))}|")
    for name in dict.fromkeys(row.network for row in rows):
        own = (row for row in rows if row.network == name)
        print(f"| {name} |", *(f"{row.published[0]:.3g}, {row.estimate():.3g} ({row.error():+z.0%}) |" for row in own))
    errors = [abs(row.error()) for row in rows]
    print(f"\nThe mean error is {statistics.mean(errors):.0%}, and the largest {max(errors):.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("models", nargs="*", type=Path, default=[], help="fully quantized TFLite files")
    choice.add_argument("--fit", action="store_true", help="fit the constants anew")
    arguments = parser.parse_args()
    if arguments.models:
        print_table([row for model in arguments.models for row in rows_of(model.stem, model)])
        return
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in FITTED_TO for row in rows_of(name, exported(name, Path(folder)))]
    print_table(rows)
    print_fit(rows, CONSTANTS)


if __name__ == "__main__":
    main()
