"""Runs a bundle on arrays, and needs only NumPy."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.atomic import replacing_file
from offramp.deploy.loader.frames import RAW_SUFFIXES, read_frames
from offramp.deploy.loader.model import Model, load
from offramp.errors import OfframpError
from offramp.messages import describe_failure, printable


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Runs an Offramp bundle on arrays.")
    parser.add_argument("bundle")
    parser.add_argument("inputs", nargs="*", help="an .npz keyed by input name, or an .npy or raw frame for each input")
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="save the outputs as output_0, output_1, ...")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("-r", "--repeat", type=int, default=0, metavar="N", help="time N more runs")
    parser.add_argument("-p", "--profile", action="store_true", help="print the time of each node and layer")
    parser.add_argument("--trace", metavar="FILE.json", help="save those times for Perfetto")
    parser.add_argument("-d", "--dump", metavar="DIR", help="save every layer's tensor, for `offramp compare`")
    return parser.parse_args()


def _only_frame(model: Model, path: str) -> Any:
    frames = read_frames(path, model.metadata["frame"])
    if len(frames) > 1:
        raise OfframpError(f"{path} holds {len(frames)} frames, and this runner takes one")
    return frames[0]


def _read_inputs(model: Model, paths: Sequence[str]) -> dict[str, Any]:
    inputs = {}
    for position, path in enumerate(paths):
        try:
            is_frame = "frame" in model.metadata and path.lower().endswith(RAW_SUFFIXES)
            stored = _only_frame(model, path) if is_frame else np.load(path)
            if not isinstance(stored, np.ndarray):
                inputs.update(stored)
            elif position < len(model.inputs):
                inputs[model.inputs[position].name] = stored
            else:
                raise OfframpError(f"{len(paths)} inputs are given, and the model has {len(model.inputs)}")
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise OfframpError(f"{path} is not a whole .npy or .npz file of numbers") from None
    return inputs


def _print_timing(model: Model, inputs: dict[str, Any], runs: int) -> None:
    ms = []
    for _ in range(runs):
        start = time.perf_counter()
        model.run(inputs)
        ms.append(1e3 * (time.perf_counter() - start))
    print(
        f"{runs} runs on this CPU: median {statistics.median(ms):.3f} ms, fastest {min(ms):.3f}, slowest {max(ms):.3f}"
    )


def _run_command(arguments: argparse.Namespace) -> None:
    with load(arguments.bundle, arguments.threads) as model:
        inputs = _read_inputs(model, arguments.inputs)
        outputs = model.run(inputs)
        for index, port in enumerate(model.outputs):
            print(f"output {printable(port.name)}: {port.dtype} {outputs[index].shape}")
        if arguments.output:
            named: dict[str, Any] = {f"output_{index}": array for index, array in enumerate(outputs)}
            path = arguments.output if arguments.output.endswith(".npz") else f"{arguments.output}.npz"
            with replacing_file(path, "the outputs") as new:
                np.savez(new, **named)
        if arguments.dump:
            model.reset()
            model.dump(inputs, arguments.dump)
        if arguments.repeat > 0:
            _print_timing(model, inputs, arguments.repeat)
        if arguments.profile or arguments.trace:
            profile = model.profile(inputs)
            if arguments.profile:
                print(profile)
            if arguments.trace:
                profile.save_trace(arguments.trace)


def main() -> None:
    try:
        _run_command(_parse_arguments())
    except OfframpError as error:
        sys.exit(f"offramp_run: error: {printable(str(error))}")
    except (OSError, MemoryError) as error:
        sys.exit(f"offramp_run: error: {printable(describe_failure(error))}")


if __name__ == "__main__":
    main()
