#!/usr/bin/env python3
"""Compare a bundle's throughput through `submit`, which overlaps its two devices, with one `run` after another.

Give it a bundle that is split between the CPU and the accelerator, such as one compiled with --deny. The accelerator
is simulated on this CPU, so the figures are of this machine, with a core standing for each device.
"""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import offramp

Feed = dict[str, np.ndarray]
FRAMES_KEPT = 8  # more than the model keeps in flight, so that it never waits for this script


def sequential(model: offramp.Model, feed: Feed, frames: int) -> list[np.ndarray]:
    for _ in range(frames):
        outputs = model.run(feed)
    return outputs


def pipelined(model: offramp.Model, feed: Feed, frames: int) -> list[np.ndarray]:
    pending = collections.deque()
    for _ in range(frames):
        pending.append(model.submit(feed))
        if len(pending) > FRAMES_KEPT:
            pending.popleft().result()
    return [future.result() for future in pending][-1]


def random_feed(model: offramp.Model) -> Feed:
    """Integers that are not codes may be indices, so they are zero."""
    rng = np.random.default_rng(0)
    highest = {port.name: 1 if port.dtype.kind == "f" else 100 if port.scale else 0 for port in model.inputs}
    return {port.name: np.asarray(rng.random(port.shape) * highest[port.name], port.dtype) for port in model.inputs}


def compare(model: offramp.Model, frames: int, rounds: int) -> None:
    feed = random_feed(model)
    profile = model.profile(feed, runs=5)
    for device in ("cpu", "accelerator"):
        nodes = [node for node in profile.nodes if node.device == device]
        print(f"{device:12} {len(nodes):4} nodes, {sum(node.ms for node in nodes) / profile.total_ms:4.0%} of the time")

    rates: dict[Callable, list[float]] = {sequential: [], pipelined: []}
    for _ in range(rounds):  # in turns, so that a noisy machine disturbs both alike
        last_outputs = []
        for way, measured in rates.items():
            model.reset()
            start = time.perf_counter()
            last_outputs.append(way(model, feed, frames))
            measured.append(frames / (time.perf_counter() - start))
        np.testing.assert_equal(*last_outputs)
    medians = {way: statistics.median(measured) for way, measured in rates.items()}
    for way, rate in medians.items():
        print(f"{way.__name__:12} {rate:10.1f} frames/s on this CPU")
    print(f"{'gain':12} {medians[pipelined] / medians[sequential]:10.2f}x, with identical outputs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--frames", type=int, default=100, help="frames in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if min(arguments.frames, arguments.rounds) < 1:
        parser.error("--frames and --rounds must be at least 1")
    try:
        with offramp.load(arguments.bundle, arguments.threads) as model:
            compare(model, arguments.frames, arguments.rounds)
    except offramp.OfframpError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
