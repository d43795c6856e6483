"""Qualcomm's compiler and its emulator of the NPU, from the optional `qnn` extra.

They run in a process of their own, since they print as they work and a graph that they mishandle can crash them.
"""

import contextlib
import importlib.util
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from offramp.errors import OfframpError
from offramp.ir import Array

# The provider's options that choose a chip or tune its compiler. Some others name a library to load.
COMPILER_OPTIONS = ("htp_arch", "soc_model", "vtcm_mb", "htp_graph_finalization_optimization_mode")

Run = Callable[[Mapping[str, Array]], list[Array]]


def missing() -> str | None:
    """What this computer lacks to compile and emulate, if anything."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "Qualcomm's compiler and emulator need Linux on x86-64"
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxruntime_qnn"))):
        return "Qualcomm's compiler and emulator are not installed; install Offramp's `qnn` extra"
    return None


class Emulator:
    """A model names its chip in its metadata, by the provider's options."""

    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process, self._log = process, log

    def compile(self, model: onnx.ModelProto, name: str) -> onnx.ModelProto | None:
        """The model with an EPContext node, named after `name`, for what the compiler took. None if it took nothing."""
        content = self._ask("compile", model.SerializeToString(), options_of(model), name)
        return onnx.load_from_string(content) if content else None

    def load(self, model: onnx.ModelProto) -> Run:
        """A compiled model, which can be run until the next one is compiled or loaded."""
        self._ask("load", model.SerializeToString(), options_of(model))
        return lambda feed: list(self._ask("run", dict(feed)))

    def _ask(self, method: str, *arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump((method, arguments), requests)
            requests.flush()
            failure, result = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            failure, result = f"their process ended with status {status}: {last_line}", None
        if failure is not None:
            raise OfframpError(f"Qualcomm's tools could not {method} the model: {' '.join(failure.split())}")
        return result


def options_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props if entry.key in COMPILER_OPTIONS}


@contextlib.contextmanager
def start() -> Iterator[Emulator]:
    if reason := missing():
        raise OfframpError(reason)
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    environment, pipe = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        try:
            yield Emulator(process, log)
        finally:
            process.kill()
            process.communicate()


def read_model(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, load_external_data=False)
    except DecodeError:
        raise OfframpError(f"{path} is damaged; export the model again") from None


@contextlib.contextmanager
def open_model(path: Path) -> Iterator[Run]:
    with start() as emulator:
        yield emulator.load(read_model(path))
