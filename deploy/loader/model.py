"""Runs a bundle from Python."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.deploy.loader.bundle import GRAPH_FILE, Bundle, Entry, Port, read_bundle, trimmed
from offramp.deploy.loader.direct import direct_run
from offramp.deploy.loader.feeds import by_own_names, choose_entry, default_inputs
from offramp.deploy.loader.layers import LayerTensor, Profile, layer_tensors, make_profile, write_dump
from offramp.deploy.loader.library import DATA_FIELD, Library, TapFunction, load_library
from offramp.errors import OfframpError

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    Arrays = list[np.ndarray[Any, Any]]

_word_at = ctypes.c_size_t.from_address


class Model:
    """A loaded bundle, with its own threads, memory and recurrent state. Calls from several threads take turns."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self.inputs = bundle.inputs
        self.outputs = bundle.visible_outputs
        self.shapes = [{port.name: port.shape for port in entry.inputs} for entry in bundle.entries]
        self.metadata = bundle.metadata
        self._bundle = bundle
        self._defaults = default_inputs(bundle.inputs)
        self._trims = self.outputs != bundle.outputs
        self._is_decoder = bool(bundle.metadata.get("context"))
        self._pack = struct.Struct(f"{len(self.inputs) + len(bundle.outputs)}P").pack
        self._collectors: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork leaves threads behind
        self._collecting = threading.local()
        self._library = library = load_library(bundle)
        self._handle = ctypes.c_void_p(library.open(os.fsencode(bundle.folder), threads))
        if not self._handle:
            raise library.error()
        direct = bundle.entries if library.run_objects and not self._is_decoder else ()
        self._direct_runs = [direct_run(entry, library, self._handle) for entry in direct]
        # At exit a daemon thread may still be inside a run.
        weakref.finalize(self, _free, library, self._handle).atexit = False

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """Fresh arrays, in the source model's order. One whose length depends on the data has its valid length."""
        if type(inputs) is dict:
            given = {**self._defaults, **inputs} if self._defaults else inputs
            for direct in self._direct_runs:
                outputs: Arrays | None = direct(given)
                if outputs is not None:
                    return self._trimmed(outputs) if self._trims else outputs
        entry, arrays = choose_entry(self._bundle, inputs, False, self._defaults)
        arrays += (outputs := _fresh_outputs(entry))
        if self._is_decoder:
            failed = self._library.decode(self._handle, self._pointers(arrays), arrays[0].size)
        else:
            failed = self._library.run(self._handle, self._pointers(arrays), entry.number)
        if failed:
            raise self._library.error()
        return self._trimmed(outputs) if self._trims else outputs

    def predict(
        self,
        picture: Any,
        *,
        top: int = 5,
        min_score: float | None = None,
        max_overlap: float | None = None,
        region: Any = None,
    ) -> dict[str, Any]:
        """The task's results in the picture's own pixels, as `offramp run --json` prints them. It needs Pillow.

        `picture` is a path, a Pillow image, an array of RGB bytes, or a camera frame if the bundle takes those.
        Such a bundle also takes a `region` of the picture: centre x, centre y, width, height and a clockwise angle.
        """
        from offramp.deploy.vision.predictor import predict

        return predict(self, picture, top, min_score, max_overlap, region)

    def submit(self, inputs: Mapping[str, Any]) -> Future[Arrays]:
        """Queues a frame, and waits only while four are pending. The inputs are copied, and can be reused at once.

        Whatever is wrong with a frame is raised by its future, and by no other.
        """
        from concurrent.futures import Future, ThreadPoolExecutor  # slow to import, and most callers never submit

        future: Future[Arrays] = Future()
        future.set_running_or_notify_cancel()
        try:
            entry, given = self._arrays(inputs)
        except OfframpError as error:
            future.set_exception(error)
            return future
        process = os.getpid()
        collector = self._collectors.get(process) or self._collectors.setdefault(
            process, ThreadPoolExecutor(1, "offramp", setattr, (self._collecting, "here", True))
        )
        self._hand_over(collector, entry, [array.copy() for array in given] + _fresh_outputs(entry), future)
        return future

    def _hand_over(self, collector: ThreadPoolExecutor, entry: Entry, arrays: Arrays, future: Future[Arrays]) -> None:
        # An interrupt that arrives during the call must not free buffers that the frame is using.
        _pending_buffers[future] = arrays
        job = ctypes.c_void_p(self._library.submit(self._handle, self._pointers(arrays), entry.number))
        if not job:
            del _pending_buffers[future]
            raise self._library.error()
        try:
            collector.submit(self._collect, job, future)
        except RuntimeError:  # the model was closed just now, or the interpreter is exiting
            self._collect(job, future)

    def _collect(self, job: ctypes.c_void_p, future: Future[Arrays]) -> None:
        failed = self._library.wait(job)
        outputs = _pending_buffers.pop(future)[len(self.inputs) :]
        try:
            if failed:
                raise self._library.error()
            results = self._trimmed(outputs)
        except (OfframpError, Warning) as error:  # the application may have made warnings errors
            future.set_exception(error)
        else:
            future.set_result(results)

    def profile(self, inputs: Mapping[str, Any], runs: int = 1) -> Profile:
        """The time of each node and layer on this CPU, in the run whose total is the median of `runs`."""
        if runs < 1:
            raise OfframpError(f"runs must be at least 1, not {runs}")
        entry, arrays = self._arrays(inputs)
        arrays += _fresh_outputs(entry)
        span_count = sum(1 + len(node["layers"]) for node in entry.metadata["nodes"])
        timings = np.zeros((runs, span_count, 2))
        for spans in timings:
            if self._library.profile(self._handle, self._pointers(arrays), spans.ctypes, entry.number):
                raise self._library.error()
        ends = timings.sum(axis=2).max(axis=1, initial=0)
        return make_profile(entry.metadata, timings[np.argsort(ends)[runs // 2]].tolist())

    def tap(self, inputs: Mapping[str, Any]) -> list[LayerTensor]:
        """Runs once, and returns the outputs of every layer in order."""
        (entry, arrays), copies = self._arrays(inputs), {}
        for node_index, node in enumerate(entry.metadata["nodes"]):
            for layer_index, layer in enumerate(node["layers"]):
                for slot, port in enumerate(map(Port.from_json, layer["outputs"])):
                    copies[node_index, layer_index, slot] = np.zeros(port.shape, port.dtype)

        def copy_outputs(_: None, node: int, layer: int, pointers: Any) -> None:
            for slot in range(len(entry.metadata["nodes"][node]["layers"][layer]["outputs"])):
                copy = copies[node, layer, slot]
                ctypes.memmove(copy.ctypes.data, pointers[slot], copy.nbytes)

        arrays += _fresh_outputs(entry)
        if self._library.tap(self._handle, self._pointers(arrays), TapFunction(copy_outputs), None, entry.number):
            raise self._library.error()
        return layer_tensors(entry.metadata, copies)

    def dump(self, inputs: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
        """Writes what `tap` returns as `offramp-run --dump` does, for `offramp compare`."""
        write_dump(self._bundle, self.tap(inputs), folder)

    def hold(self, inputs: Mapping[str, Any]) -> None:
        """Copies inputs that stay the same for many runs, which may then leave them out. Earlier ones are let go."""
        held = {name: array.copy() for name, array in by_own_names(self.inputs, inputs).items()}
        addresses = [held[port.name].ctypes.data if port.name in held else 0 for port in self.inputs]
        if self._library.hold and self._library.hold(self._handle, struct.pack(f"{len(addresses)}P", *addresses)):
            raise self._library.error()
        self._defaults = {**default_inputs(self.inputs), **held}

    def reset(self) -> None:
        """Returns recurrent state to its initial values."""
        if self._library.reset(self._handle):
            raise self._library.error()

    def close(self) -> None:
        """Finishes submitted frames, stops the threads and frees the memory. Later calls raise an error."""
        self._library.shut_down(self._handle)
        if collector := self._collectors.pop(os.getpid(), None):
            collector.shutdown(wait=not hasattr(self._collecting, "here"))  # a future's callback may be the caller

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise OfframpError("a loaded model cannot be copied or pickled; load the bundle again where it is needed")

    def _arrays(self, inputs: Mapping[str, Any]) -> tuple[Entry, Arrays]:
        return choose_entry(self._bundle, inputs, True, self._defaults)

    def _trimmed(self, outputs: Arrays) -> Arrays:
        return trimmed(self._bundle.outputs, outputs, self.metadata.get("overflow"))

    def _pointers(self, arrays: Arrays) -> bytes:
        """A C array of the arrays' addresses. The caller keeps the arrays alive."""
        return self._pack(*[_word_at(id(array) + DATA_FIELD).value for array in arrays])


_pending_buffers: dict[Future[Arrays], Arrays] = {}


def _fresh_outputs(entry: Entry) -> Arrays:
    return [np.empty(port.shape, port.dtype) for port in entry.outputs]


def _free(library: Library, handle: ctypes.c_void_p) -> None:
    """Takes the library itself, so that it stays loaded until the model's threads have stopped."""
    library.close(handle)


def load(folder: str | os.PathLike[str], threads: int = 1) -> Model:
    """Checks the bundle in `folder` and loads it. Like any library, a bundle is native code that must be trusted."""
    while True:
        identity = _file_identity(Path(folder, GRAPH_FILE))
        try:
            return Model(read_bundle(folder), checked_threads(threads))
        except OfframpError:
            if _file_identity(Path(folder, GRAPH_FILE)) == identity:  # otherwise the bundle has just been replaced
                raise


def _file_identity(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced, even by the same bytes."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_ctime_ns


def checked_threads(threads: int) -> int:
    if not isinstance(threads, (int, np.integer)) or not 1 <= threads <= 1024:
        raise OfframpError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    return int(threads)
