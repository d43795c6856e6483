"""Times a bundle on this machine, whole and layer by layer."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offramp.deploy.emulation import runs_natively
from offramp.deploy.firmware.emulation import EmulatedFirmware
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.layers import Profile
from offramp.deploy.loader.model import Model, load
from offramp.errors import OfframpError
from offramp.host import require_linux
from offramp.messages import Notify
from offramp.tasks.data.samples import KEPT_SAMPLE, Feed, made_up_feed, open_samples

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_FEWEST_RUNS, _MOST_PROFILED = 5, 25


@dataclass(frozen=True)
class Timing:
    threads: int
    times_ms: list[float]  # of each call from Python
    profile: Profile

    def to_dict(self) -> dict[str, Any]:
        latency = {name: float(np.percentile(self.times_ms, rank)) for name, rank in _PERCENTILES.items()}
        layers = [
            {"place": f"{node.name}:{index}", "name": layer.name, "op": layer.op, "device": node.device, "ms": layer.ms}
            for node in self.profile.nodes
            for index, layer in enumerate(node.layers)
        ]
        return {"runs": len(self.times_ms), "threads": self.threads, "host_ms": latency, "layers": layers}


def benchmark(
    bundle: Path, data: Path | None, threads: int, seconds: float, runs: int | None, notify: Notify
) -> Timing:
    """For `runs` runs, or else for `seconds`."""
    require_linux("running a bundle")
    if not runs_natively(bundle):
        raise OfframpError(
            f"{bundle} is for another CPU, and time under an emulator means nothing; "
            "time it on the board with the runner that `offramp package` writes"
        )
    with load(bundle, threads=threads) as model:
        feed = _feed(model, data or bundle / KEPT_SAMPLE, data is None, notify)
        times = _time_runs(model, feed, seconds, runs)
        return Timing(threads, times, model.profile(feed, runs=min(len(times), _MOST_PROFILED)))


def count_instructions(bundle: Path, data: Path | None, threads: int, notify: Notify) -> dict[str, Any]:
    """For a Cortex-M library, under QEMU."""
    with EmulatedFirmware(read_bundle(bundle), threads) as model:
        return model.count(_feed(model, data or bundle / KEPT_SAMPLE, data is None, notify))


def _feed(model: Model | EmulatedFirmware, path: Path, optional: bool, notify: Notify) -> Feed:
    if not optional or path.exists():
        recipe, frame = model.metadata.get("preprocess"), model.metadata.get("frame")
        feed: Feed = open_samples(path, model.inputs, recipe, notify, frame)[0]
        return feed
    if any(layer["op"] == "while" for node in model.metadata["nodes"] for layer in node["layers"]):
        raise OfframpError("the model has a loop, whose time depends on its data; name an input to run it on")
    return made_up_feed(model.inputs)


def _time_runs(model: Model, feed: Feed, seconds: float, runs: int | None) -> list[float]:
    """Milliseconds per call from Python, after one run that warms the caches."""
    model.run(feed)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < (runs or _FEWEST_RUNS) or (runs is None and time.perf_counter() < deadline):
        started = time.perf_counter()
        model.run(feed)
        times.append(1e3 * (time.perf_counter() - started))
    return times
