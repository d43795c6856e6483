"""`offramp bench`."""

import json
from pathlib import Path
from typing import Any

import click

from offramp.api.bench import benchmark, count_instructions
from offramp.cli.options import threads_option
from offramp.cli.terminal import notify, print_table, say
from offramp.deploy.loader.bundle import read_bundle
from offramp.errors import OfframpError
from offramp.targets.cpu.cortex_m.targets import MACHINE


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
    kept from calibration, or else noise. For a Cortex-M library, it counts instructions under QEMU instead.
    """
    if read_bundle(bundle).machine == MACHINE:
        if trace:
            raise OfframpError("a trace holds times, and a library's instructions are only counted; leave out --trace")
        _show_counts(count_instructions(bundle, data, threads, notify), as_json)
        return
    timing = benchmark(bundle, data, threads, seconds, runs, notify)
    result = timing.to_dict()
    if trace:
        timing.profile.save_trace(trace)
    if as_json:
        click.echo(json.dumps(result, indent=2))
        return
    layers, latency = result["layers"], result["host_ms"]
    total = sum(layer["ms"] for layer in layers) or 1
    rows = [[row["place"], row["name"], row["op"], f"{row['ms']:.3f}", f"{row['ms'] / total:.1%}"] for row in layers]
    print_table(["Place", "Layer", "Operator", "Median ms", "Share"], rows, names=3)
    say()
    say(f"Latency in ms: {', '.join(f'{name} {ms:.3f}' for name, ms in latency.items())}", "bold")
    say(f"{result['runs']} runs, {threads} thread{'s' * (threads > 1)}, on this CPU: not the time on a board.")


def _show_counts(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(result, indent=2))
        return
    total, layers = result["instructions"], result["layers"]
    rows = [
        [r["place"], r["name"], r["op"], f"{r['instructions']:,}", f"{r['instructions'] / total:.1%}"] for r in layers
    ]
    print_table(["Place", "Layer", "Operator", "Instructions", "Share"], rows, names=3)
    say()
    say(f"{total:,} instructions, and {result['stack_bytes']:,} bytes of stack", "bold")
    say("Counted under QEMU: not cycles, and not a time.")
