"""Compares the timing model with TI's published latencies, and fits its constants to them.

python scripts/fit_timing.py         each row's error, with the built-in descriptions
python scripts/fit_timing.py --fit   the constants for those descriptions, and how well they extrapolate
"""

import argparse
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import timing_networks as networks

from offramp.ir import Array, Module
from offramp.partitioner import partition
from offramp.targets.mma.timing import estimate
from offramp.targets.soc import Soc, load_soc

# Milliseconds at 8 bits, with the whole network offloaded: one figure, or the range over runtimes and releases.
# docs/socs.md gives the sources.
PUBLISHED: dict[str, dict[str, tuple[float, ...]]] = {
    "MobileNetV3-Lite-Small": {"tda4vm": (1.45,), "am68a": (1.4,), "am62a": (2.36,)},
    "MobileNetV2": {"tda4vm": (1.99, 3.35), "am68a": (2.16, 3.2), "am69a": (2.02,), "am62a": (4.03, 5.55)},
    "SqueezeNet 1.1": {"tda4vm": (1.2,)},
    "MobileNetV1": {
        "tda4vm": (1.45, 2.2),
        "am68a": (1.72, 1.86),
        "am69a": (1.65,),
        "am62a": (3.9, 4.4),
        "am67a": (3.9,),
    },
    "ResNet-18": {"tda4vm": (2.25, 2.7), "am68a": (2.43, 2.58), "am69a": (2.6,), "am62a": (9.2, 9.6), "am67a": (9.34,)},
    "RegNetX-200MF": {"tda4vm": (2.02, 2.96)},
    "SSD-lite on RegNetX-800MF": {"tda4vm": (10.74,)},
    "Segmenter on RegNetX-800MF": {"tda4vm": (13.58,)},
    "DeepLabV3 on MobileNetV2": {"tda4vm": (10.83,)},
    "YOLOX-s-lite": {"tda4vm": (9.87,)},
}


@dataclass(frozen=True)
class Constant:
    """A key of the [accelerator] table that is fitted, for the SoCs that share its value."""

    key: str
    socs: tuple[str, ...]
    first_guess: float


LARGE, SMALL = ("tda4vm", "am68a", "am69a"), ("am62a", "am67a")
CONSTANTS = [
    Constant("matrix_efficiency", LARGE, 0.6),
    Constant("matrix_efficiency", SMALL, 0.4),
    Constant("dma_gb_per_s", LARGE, 10.0),
    Constant("dma_gb_per_s", SMALL, 5.0),
    Constant("depthwise_efficiency", LARGE + SMALL, 0.5),
    Constant("vector_efficiency", LARGE + SMALL, 0.3),
    Constant("layer_setup_us", LARGE + SMALL, 10.0),
    Constant("group_setup_us", LARGE + SMALL, 2.0),
]
Fitted = Mapping[Constant, float]
PULL = 0.15  # towards the first guesses, which settles what the figures leave open


@dataclass(frozen=True)
class Row:
    network: str
    size: int
    soc: Soc
    module: Module
    published: tuple[float, ...]
    npu_only: bool = False  # the figure leaves out the CPU's layers and the hand-overs

    def estimate(self, fitted: Fitted | None = None) -> float:
        assert self.soc.accelerator
        own: dict[str, Any] = {one.key: value for one, value in (fitted or {}).items() if self.soc.name in one.socs}
        found = estimate(self.module, replace(self.soc, accelerator=replace(self.soc.accelerator, **own)))
        return found.accelerator_ms if self.npu_only else found.total_ms

    def error(self, fitted: Fitted | None = None) -> float:
        """Relative to the middle of the published range."""
        return self.estimate(fitted) / statistics.mean(self.published) - 1


def published_rows() -> list[Row]:
    rows = []
    for name, figures in PUBLISHED.items():
        module, size = networks.module_of(name), networks.NETWORKS[name][1]
        for soc in map(load_soc, figures):
            rows.append(Row(name, size, soc, partition(module, soc, policy="coverage").module, figures[soc.name]))
    return rows


def fit(rows: Sequence[Row], constants: Sequence[Constant]) -> Fitted:
    """Least squares on logarithms, by damped Gauss-Newton steps."""

    def values(logs: Array) -> Fitted:
        return {one: one.first_guess * math.exp(log) for one, log in zip(constants, logs, strict=True)}

    def residuals(logs: Array) -> Array:
        return np.concatenate([np.log1p([row.error(values(logs)) for row in rows]), PULL * logs])

    logs, nudge = np.zeros(len(constants)), 0.02
    for _ in range(10):
        here = residuals(logs)
        slopes = np.stack([residuals(logs + step) - here for step in nudge * np.eye(len(logs))], 1) / nudge
        logs -= 0.6 * np.linalg.lstsq(slopes, here)[0]
    return values(logs)


def print_table(rows: Sequence[Row]) -> None:
    print("| Network | Input | SoC | Published ms | Estimated ms | Error |\n|---|---|---|---|---|---|")
    for row in rows:
        published = " to ".join(f"{ms:.2f}" for ms in row.published)
        cells = row.network, row.size, row.soc.name, published, f"{row.estimate():.2f}", f"{row.error():+z.0%}"
        print("|", " | ".join(map(str, cells)), "|")
    errors = [abs(row.error()) for row in rows]
    print(f"\nThe mean error is {statistics.mean(errors):.1%}, and the largest {max(errors):.1%}.")


def print_fit(rows: Sequence[Row], constants: Sequence[Constant]) -> None:
    for one, value in fit(rows, constants).items():
        print(f"{one.key} = {value:.2g}  # for {', '.join(one.socs)}")
    errors = []
    for name in dict.fromkeys(row.network for row in rows):
        fitted = fit([row for row in rows if row.network != name], constants)
        unseen = {row.soc.name: row.error(fitted) for row in rows if row.network == name}
        print(f"{name}, left out of the fit:", ", ".join(f"{soc} {error:+.0%}" for soc, error in unseen.items()))
        errors += map(abs, unseen.values())
    print(f"Left out, the mean error is {statistics.mean(errors):.1%}, and the largest {max(errors):.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true", help="fit the constants anew")
    if parser.parse_args().fit:
        print_fit(published_rows(), CONSTANTS)
    else:
        print_table(published_rows())
