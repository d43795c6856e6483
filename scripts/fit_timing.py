"""Compares the timing model with TI's published latencies, and fits its constants to them.

python scripts/fit_timing.py         the table in docs/socs.md, from the built-in descriptions
python scripts/fit_timing.py --fit   the constants for those descriptions, and how well they extrapolate
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import timing_networks as networks

from offramp.ir import Array, Module, Value
from offramp.partitioner import partition
from offramp.targets.mma.timing import estimate
from offramp.targets.soc import Soc, load_soc

# Milliseconds at 8 bits, with the whole network offloaded: one figure, or the range over runtimes and releases.
# docs/socs.md gives the sources.
PUBLISHED: list[tuple[str, Callable[[Value], Value], int, dict[str, tuple[float, ...]]]] = [
    (
        "MobileNetV3-Lite-Small",
        networks.mobilenet_v3_lite_small,
        224,
        {"tda4vm": (1.45,), "am68a": (1.4,), "am62a": (2.36,)},
    ),
    ("MobileNetV2", networks.mobilenet_v2, 224, {"tda4vm": (1.99, 3.35), "am68a": (2.16, 3.2), "am62a": (4.03, 5.55)}),
    ("SqueezeNet 1.1", networks.squeezenet_1_1, 224, {"tda4vm": (1.2,)}),
    ("MobileNetV1", networks.mobilenet_v1, 224, {"tda4vm": (1.45, 2.2), "am68a": (1.72, 1.86), "am62a": (3.9, 4.4)}),
    ("ResNet-18", networks.resnet_18, 224, {"tda4vm": (2.25, 2.7), "am68a": (2.43, 2.58), "am62a": (9.2, 9.6)}),
    ("RegNetX-200MF", networks.regnet_x, 224, {"tda4vm": (2.96,)}),
    ("DeepLabV3 on MobileNetV2", networks.deeplab_v3, 512, {"tda4vm": (10.83,)}),
    ("YOLOX-s-lite", networks.yolox_s_lite, 640, {"tda4vm": (9.87,)}),
]

# A key of the [accelerator] table, the matrix size of the SoCs that share it (None for all), and a first guess.
CONSTANTS = [
    ("matrix_efficiency", 64, 0.6),
    ("matrix_efficiency", 32, 0.4),
    ("dma_gb_per_s", 64, 10.0),
    ("dma_gb_per_s", 32, 5.0),
    ("depthwise_efficiency", None, 0.5),
    ("vector_efficiency", None, 0.3),
    ("layer_setup_us", None, 10.0),
    ("group_setup_us", None, 2.0),
]
PULL = 0.15  # towards the first guesses, which settles what the figures leave open


@dataclass(frozen=True)
class Row:
    network: str
    size: int
    soc: Soc
    module: Module
    published: tuple[float, ...]

    def estimate(self, constants: Array | None = None) -> float:
        unit = self.soc.accelerator
        assert unit
        if constants is not None:
            pairs = zip(CONSTANTS, constants, strict=True)
            unit = replace(unit, **{key: value for (key, size, _), value in pairs if size in (None, unit.matrix_size)})
        return estimate(self.module, replace(self.soc, accelerator=unit)).total_ms

    def error(self, constants: Array | None = None) -> float:
        """Relative to the middle of the published range."""
        return self.estimate(constants) / statistics.mean(self.published) - 1


def published_rows() -> list[Row]:
    rows = []
    for name, network, size, figures in PUBLISHED:
        module = networks.module_of(network, size)
        for soc in map(load_soc, figures):
            rows.append(Row(name, size, soc, partition(module, soc, policy="coverage").module, figures[soc.name]))
    return rows


def fit(rows: Sequence[Row]) -> Array:
    """Least squares on logarithms, by damped Gauss-Newton steps."""
    guess = np.array([first for *_, first in CONSTANTS])

    def residuals(logs: Array) -> Array:
        return np.concatenate([np.log1p([row.error(guess * np.exp(logs)) for row in rows]), PULL * logs])

    logs, nudge = np.zeros(len(guess)), 0.02
    for _ in range(10):
        here = residuals(logs)
        slopes = np.stack([residuals(logs + step) - here for step in nudge * np.eye(len(guess))], 1) / nudge
        logs -= 0.6 * np.linalg.lstsq(slopes, here)[0]
    return guess * np.exp(logs)


def print_table(rows: Sequence[Row]) -> None:
    print("| Network | Input | SoC | Published ms | Estimated ms | Error |\n|---|---|---|---|---|---|")
    for row in rows:
        published = " to ".join(f"{ms:.2f}" for ms in row.published)
        cells = row.network, row.size, row.soc.name, published, f"{row.estimate():.2f}", f"{row.error():+z.0%}"
        print("|", " | ".join(map(str, cells)), "|")
    errors = [abs(row.error()) for row in rows]
    print(f"\nThe mean error is {statistics.mean(errors):.1%}, and the largest {max(errors):.1%}.")


def print_fit(rows: Sequence[Row]) -> None:
    for (key, size, _), value in zip(CONSTANTS, fit(rows), strict=True):
        print(f"{key} = {value:.2g}" + (f"  # where matrix_size = {size}" if size else ""))
    errors = []
    for name, *_ in PUBLISHED:
        constants = fit([row for row in rows if row.network != name])
        unseen = {row.soc.name: row.error(constants) for row in rows if row.network == name}
        print(f"{name}, left out of the fit:", ", ".join(f"{soc} {error:+.0%}" for soc, error in unseen.items()))
        errors += map(abs, unseen.values())
    print(f"Left out, the mean error is {statistics.mean(errors):.1%}, and the largest {max(errors):.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true", help="fit the constants anew")
    (print_fit if parser.parse_args().fit else print_table)(published_rows())
