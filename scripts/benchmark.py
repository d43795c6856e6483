#!/usr/bin/env python3
"""Time Offramp against whichever of ONNX Runtime, OpenVINO and LiteRT are installed, on any ONNX or TFLite models.

Every runtime gets the same input and its fastest setting, exact or not. They take short turns within one process,
so that a noisy machine disturbs them alike. Times are medians on this machine's CPU, not on an accelerator.

In int8 mode, float models are calibrated on noise unless --calibration is given: enough for time, but not for accuracy.
The peers then run the model as it is, as each of ONNX Runtime's quantizers leaves it, and as Offramp exports it to int8
TFLite. OpenVINO is held to float32. In the mode "small", which is `weight_bits=8`, it also runs at its default
precision, bfloat16 on a CPU that has it, and each runtime's error against Offramp's float result is given.
"""

import argparse
import functools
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


def openvino_runner(path: Path, threads: int, example: Feed, in_float32: bool = True) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(str(path))
    model.reshape({slot: openvino.PartialShape(list(array.shape)) for slot, array in enumerate(example.values())})
    settings = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {}
    request = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}).create_infer_request()
    return lambda feed: list(request.infer(list(feed.values()), share_outputs=True).values())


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


def litert_on_codes(path: Path, threads: int, example: Feed) -> Runner:
    """For an int8 export. Its inputs are quantized once, and that is not timed."""
    from ai_edge_litert.interpreter import Interpreter

    codes = {}
    for port, values in zip(Interpreter(str(path)).get_input_details(), example.values(), strict=True):
        arranged = values if values.shape == tuple(port["shape"]) else np.moveaxis(values, 1, -1)
        scale, zero_point = port["quantization"]
        if scale and values.dtype.kind == "f":
            arranged = np.clip(np.rint(arranged / scale) + zero_point, -128, 127)
        codes[port["name"]] = np.ascontiguousarray(arranged, port["dtype"])
    run = litert_runner(path, threads, codes)
    return lambda _: run(codes)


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


def quantize_dynamically(path: Path, _: Feed, output: Path) -> Path:
    """What ONNX Runtime recommends for transformers."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantizer transposes weights, and then trips on their declared shapes
    quantize_dynamic(model, output, op_types_to_quantize=["MatMul"])
    return output


def export_int8(path: Path, feed: Feed, folder: Path) -> Path:
    shapes = {name: array.shape for name, array in feed.items()}
    offramp.export(path, folder, soc="cpu", calibration=[feed], effort="minmax", input_shapes=shapes)
    return folder / "int8.tflite"


def start_peers(path: Path, feed: Feed, args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Runner]]:
    """A peer that cannot take the model is named and left out."""
    with path.open("rb") as file:
        kind = "tflite" if file.read(8)[4:] == b"TFL3" else "onnx"
    installed = {name for name in args.peers if importlib.util.find_spec(PEERS[name][0])}
    readers = {name: start for name, (_, kinds, start) in PEERS.items() if name in installed and kind in kinds}
    entrants: dict[str, tuple[Callable[..., Runner], Callable[..., Path] | None]]
    entrants = {name: (start, None) for name, start in readers.items()}
    if args.mode == "small" and "openvino" in readers:
        entrants["openvino-default"] = functools.partial(openvino_runner, in_float32=False), None
    if args.mode == "int8" and kind == "onnx" and importlib.util.find_spec("onnxruntime"):
        for suffix, convert in (("int8", quantize_with_onnxruntime), ("dynamic", quantize_dynamically)):
            entrants |= {f"{name}-{suffix}": (start, convert) for name, start in readers.items()}
    if args.mode == "int8" and "litert" in installed:
        entrants["litert-int8"] = litert_on_codes, export_int8

    converted = functools.cache(lambda convert: convert(path, feed, scratch / convert.__name__) if convert else path)
    for name, (start, convert) in entrants.items():
        try:
            run = start(converted(convert), args.threads, feed)
            run(feed)
        except Exception as error:
            print(f"{path.name}: {name} is left out: {error}", file=sys.stderr)
        else:
            yield name, run


def noise(ports: Sequence[Any]) -> Feed:
    """Integers that are not codes may be indices, so they stay small."""
    random = np.random.default_rng(0)
    return {
        port.name: np.asarray(
            random.uniform(0, 1 if port.dtype.kind == "f" else 127 if port.dtype.itemsize == 1 else 2, port.shape)
        ).astype(port.dtype)
        for port in ports
    }


def compile_model(path: Path, args: argparse.Namespace, bundle: Path) -> tuple[Feed, list[np.ndarray] | None]:
    """Leaves the bundle to time. Returns the input to time it on, and in the mode "small" its result in floats."""
    shapes = {name: json.loads(f"[{shape}]") for name, _, shape in (text.rpartition("=") for text in args.input_shapes)}
    build = functools.partial(offramp.compile, path, bundle, input_shapes=shapes)
    build(offload=False, calibration=args.calibration)
    with offramp.load(bundle) as model:
        feed = dict(np.load(bundle / "tempDir" / "sample.npz")) if args.calibration else noise(model.inputs)
        in_floats = model.run(feed) if args.mode == "small" else None
    if args.mode == "small":
        build(soc="cpu", weight_bits=8)
    if args.mode == "int8":
        build(soc="cpu", policy="coverage", effort=args.effort, calibration=args.calibration or [feed] * 4)
    return feed, in_floats


def decibels(wanted: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> float:
    """Signal over error, in the first output."""
    signal, error = (np.square(x, dtype=float).sum() for x in (wanted[0], np.ravel(got[0]) - wanted[0].ravel()))
    return min(10 * float(np.log10(signal / max(error, 1e-300))), 200)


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
        feed, in_floats = compile_model(path, args, Path(scratch, "bundle"))
        with offramp.load(Path(scratch, "bundle"), threads=args.threads) as model:
            runners = {"offramp": model.run} | dict(start_peers(path, feed, args, Path(scratch)))
            ms = median_ms(runners, feed, args.rounds)
            db = {name: decibels(in_floats, run(feed)) for name, run in runners.items()} if in_floats else {}
    fastest = min((time for name, time in ms.items() if name != "offramp"), default=None)
    return {"model": path.name, "ms": ms, "db": db, "speedup": fastest and fastest / ms["offramp"]}


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def print_markdown(rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
    print(f"Median ms on {cpu_name()}, {args.mode}, threads: {args.threads}\n")
    print(f"| Model | {' | '.join(names)} | Against the fastest peer |\n|---|{'---:|' * (len(names) + 1)}")
    for row in rows:
        cells = [f"{row['ms'][name]:.3f}" if name in row["ms"] else "" for name in names]
        cells = [
            cell + (f" ({row['db'][name]:.0f} dB)" if name in row["db"] else "")
            for name, cell in zip(names, cells, strict=True)
        ]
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
    parser.add_argument("--mode", choices=["int8", "float", "small"], default="int8")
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
