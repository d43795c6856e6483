#!/usr/bin/env python3
"""Time Offramp against whichever of ONNX Runtime, OpenVINO and LiteRT are installed, on any ONNX or TFLite models.

Every runtime gets the same input and its fastest setting, exact or not. They take short turns within one process,
so that a noisy machine disturbs them alike. Times are medians on this machine's CPU, not on an accelerator.

In int8 mode, float models are calibrated on noise unless --calibration is given: enough for time, but not for accuracy.
The peers then run the model as it is and, if it is ONNX, as ONNX Runtime's quantizer leaves it.
"""

import argparse
import importlib.util
import json
import logging
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import offramp

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO reports usage only if it can import this

Feed = dict[str, np.ndarray]
Runner = Callable[[Feed], Any]
TURN_SECONDS, SETTLE_SECONDS = 0.15, 0.1


def onnxruntime_runner(path: Path, threads: int, _: Feed) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def openvino_runner(path: Path, threads: int, example: Feed) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(str(path))
    model.reshape({slot: openvino.PartialShape(list(array.shape)) for slot, array in enumerate(example.values())})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}).create_infer_request()
    return lambda feed: request.infer(list(feed.values()), share_outputs=True)


def litert_runner(path: Path, threads: int, example: Feed) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    inputs = [port["index"] for port in interpreter.get_input_details()]
    outputs = [port["index"] for port in interpreter.get_output_details()]
    for index, array in zip(inputs, example.values(), strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run(feed: Feed) -> list[np.ndarray]:
        for index, array in zip(inputs, feed.values(), strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


# Each peer's module, the formats that it reads, and how to start it.
PEERS = {
    "onnxruntime": ("onnxruntime", {"onnx"}, onnxruntime_runner),
    "openvino": ("openvino", {"onnx", "tflite"}, openvino_runner),
    "litert": ("ai_edge_litert", {"tflite"}, litert_runner),
}


def quantize_with_onnxruntime(path: Path, feed: Feed, output: Path) -> Path:
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    model = onnx.load(path)
    if any(opset.domain in ("", "ai.onnx") and opset.version < 13 for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, 13)  # the first with a scale per channel
    quantize_static(model, output, Reader(), per_channel=True, activation_type=QuantType.QUInt8)
    return output


def start_peers(path: Path, feed: Feed, args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Runner]]:
    """A peer that cannot take the model is named and left out."""
    with path.open("rb") as file:
        kind = "tflite" if file.read(8)[4:] == b"TFL3" else "onnx"
    forms = {"": path}
    if args.mode == "int8" and kind == "onnx" and importlib.util.find_spec("onnxruntime"):
        try:
            forms["-int8"] = quantize_with_onnxruntime(path, feed, scratch / "peer.onnx")
        except Exception as error:
            print(f"{path.name}: ONNX Runtime cannot quantize it: {error}", file=sys.stderr)
    for suffix, form in forms.items():
        for name, (module, kinds, start) in PEERS.items():
            if name in args.peers and kind in kinds and importlib.util.find_spec(module):
                try:
                    run = start(form, args.threads, feed)
                    run(feed)
                except Exception as error:
                    print(f"{path.name}: {name}{suffix} is left out: {error}", file=sys.stderr)
                else:
                    yield name + suffix, run


def noise(ports: Sequence[Any]) -> Feed:
    """Integers that are not codes may be indices, so they stay small."""
    random = np.random.default_rng(0)
    return {
        port.name: np.asarray(
            random.uniform(0, 1 if port.dtype.kind == "f" else 127 if port.dtype.itemsize == 1 else 2, port.shape)
        ).astype(port.dtype)
        for port in ports
    }


def compile_model(path: Path, args: argparse.Namespace, bundle: Path) -> Feed:
    """Leaves the bundle to time, and returns the input to time it on."""
    shapes = {name: json.loads(f"[{shape}]") for name, _, shape in (text.rpartition("=") for text in args.input_shapes)}
    calibration = args.calibration
    if args.mode == "float" or calibration is None:
        offramp.compile(path, bundle, offload=False, input_shapes=shapes, calibration=calibration)
    if calibration is None:
        with offramp.load(bundle) as model:
            calibration = [noise(model.inputs)]
    if args.mode == "int8":
        offramp.compile(
            path, bundle, soc="cpu", policy="coverage", effort=args.effort, input_shapes=shapes, calibration=calibration
        )
    return calibration[0] if args.calibration is None else dict(np.load(bundle / "tempDir" / "sample.npz"))


def median_ms(runners: dict[str, Runner], feed: Feed, rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(SETTLE_SECONDS)  # the last runner's threads stop spinning
            run(feed)
            deadline = time.perf_counter() + TURN_SECONDS
            while (started := time.perf_counter()) < deadline:
                run(feed)
                times[name].append(1e3 * (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in times.items()}


def measure(path: Path, args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        feed = compile_model(path, args, Path(scratch, "bundle"))
        with offramp.load(Path(scratch, "bundle"), threads=args.threads) as model:
            runners = {"offramp": model.run} | dict(start_peers(path, feed, args, Path(scratch)))
            ms = median_ms(runners, feed, args.rounds)
    fastest = min((time for name, time in ms.items() if name != "offramp"), default=None)
    return {"model": path.name, "ms": ms, "speedup": fastest and fastest / ms["offramp"]}


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def print_markdown(rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
    print(f"Median ms on {cpu_name()}, {args.mode}, threads: {args.threads}\n")
    print(f"| Model | {' | '.join(names)} | Against the fastest peer |\n|---|{'---:|' * (len(names) + 1)}")
    for row in rows:
        cells = [f"{row['ms'][name]:.3f}" if name in row["ms"] else "" for name in names]
        speedup = f"{row['speedup']:.2f}x" if row["speedup"] else "no peer"
        print(f"| {row['model']} | {' | '.join(cells)} | {speedup} |")
    if len(speedups := [row["speedup"] for row in rows if row["speedup"]]) > 1:
        print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.2f}x")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--mode", choices=["int8", "float"], default="int8")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=9, help="turns that each runtime takes")
    parser.add_argument("--calibration", help="real inputs, as `offramp compile` takes them")
    parser.add_argument("--effort", default="minmax", help="the quantizer's effort")
    parser.add_argument("--input-shapes", action="append", default=[], metavar="NAME=1,3,224,224")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    try:
        rows = [measure(path, args) for path in args.models]
    except (offramp.OfframpError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"benchmark.py: {error}")
    if args.json:
        print(json.dumps({"cpu": cpu_name(), "mode": args.mode, "threads": args.threads, "rows": rows}, indent=2))
    else:
        print_markdown(rows, args)


if __name__ == "__main__":
    main()
