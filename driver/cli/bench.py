"""`offramp bench`."""

import json
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from offramp.cli.options import threads_option
from offramp.cli.terminal import notify, print_table, say
from offramp.deploy.emulation import runs_natively
from offramp.deploy.model import Model, load
from offramp.errors import OfframpError
from offramp.tasks.data.samples import KEPT_SAMPLE, Feed, made_up_feed, open_samples

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_FEWEST_RUNS, _MOST_PROFILED = 5, 25


@click.command("bench")
@click.argument("bundle", type=Path)
@click.argument("data", metavar="[INPUT]", type=Path, required=False)
@threads_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2.0, show_default=True, help="How long to measure.")
@click.option("--runs", type=click.IntRange(min=1), metavar="N", help="Measure this many runs instead.")
@click.option("--trace", type=Path, metavar="FILE.json", help="Save a trace for Perfetto or chrome://tracing.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    bundle: Path, data: Path | None, threads: int, seconds: float, runs: int | None, trace: Path | None, as_json: bool
) -> None:
    """Time a bundle on this machine, whole and layer by layer.

    This is the time of the simulation on this CPU, not that of the accelerator. Without INPUT, it runs a sample
    kept from calibration, or else noise.
    """
    if not runs_natively(bundle):
        raise OfframpError(
            f"{bundle} is for another CPU, and time under an emulator means nothing; "
            "time it on the board with the runner that `offramp package` writes"
        )
    with load(bundle, threads=threads) as model:
        feed = _feed(model, data or bundle / KEPT_SAMPLE, optional=data is None)
        times = _time_runs(model, feed, seconds, runs)
        profile = model.profile(feed, runs=min(len(times), _MOST_PROFILED))
    latency = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    layers: list[dict[str, Any]] = [
        {"place": f"{node.name}:{index}", "name": layer.name, "op": layer.op, "device": node.device, "ms": layer.ms}
        for node in profile.nodes
        for index, layer in enumerate(node.layers)
    ]
    if trace:
        profile.save_trace(trace)
    if as_json:
        click.echo(json.dumps({"runs": len(times), "threads": threads, "host_ms": latency, "layers": layers}, indent=2))
        return
    total = sum(layer["ms"] for layer in layers) or 1
    rows = [[row["place"], row["name"], row["op"], f"{row['ms']:.3f}", f"{row['ms'] / total:.1%}"] for row in layers]
    print_table(["Place", "Layer", "Operator", "Median ms", "Share"], rows, names=3)
    say()
    say(f"Latency in ms: {', '.join(f'{name} {ms:.3f}' for name, ms in latency.items())}", "bold")
    say(f"{len(times)} runs, {threads} thread{'s' * (threads > 1)}, on this CPU: not the time on a board.")


def _feed(model: Model, path: Path, optional: bool) -> Feed:
    if not optional or path.exists():
        feed: Feed = open_samples(path, model.inputs, model.metadata.get("preprocess"), notify)[0]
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
