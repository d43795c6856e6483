"""Stands for `tvm.contrib.graph_executor`, over Offramp's own runtime."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray as Array

from offramp.compat.lenient import as_input, load_contents, require_cpu
from offramp.compat.notices import warn
from offramp.deploy.loader.model import Model
from offramp.errors import OfframpError

__all__ = ["GraphModule", "create"]

_NANOSECONDS_PER_MS = 1_000_000


class Device(NamedTuple):
    kind: str
    number: int


@dataclass(frozen=True)
class LoadedLibrary:
    """What `tvm.runtime.load_module` gives. Its code is loaded once the graph and the weights can vouch for it."""

    content: bytes = field(repr=False)
    folder: str


class NDArray:
    """TVM's array, as far as a script reads it."""

    def __init__(self, values: Any, device: Device | None = None) -> None:
        self._values = np.array(values)
        self.shape, self.dtype = self._values.shape, self._values.dtype.name

    def numpy(self) -> Array[Any]:
        return self._values.copy()

    asnumpy = numpy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array[Any]:
        return np.array(self._values, dtype)


def create(graph_json_str: str, libmod: LoadedLibrary, device: Device) -> "GraphModule":
    if not isinstance(libmod, LoadedLibrary) or not isinstance(device, Device):
        raise OfframpError("create takes the graph's text, what tvm.runtime.load_module returned, and tvm.cpu()")
    require_cpu(*device)
    return GraphModule(graph_json_str, libmod)


class GraphModule:
    def __init__(self, graph: str, library: LoadedLibrary) -> None:
        self._graph, self._library = graph, library
        self._loaded: Model | None = None
        self._inputs: dict[str, Array[Any]] = {}
        self._outputs: list[Array[Any]] = []
        self._run_ns = (0, 0)

    @property
    def _model(self) -> Model:
        if self._loaded is None:
            raise OfframpError("call load_params first, with the contents of the bundle's .params file")
        return self._loaded

    def load_params(self, params_bytes: bytes | bytearray) -> None:
        library = self._library
        self._loaded = load_contents(self._graph.encode(), library.content, bytes(params_bytes), library.folder)

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """By name or position, or several as keywords."""
        for name, array in {**params, **({} if key is None else {self._input_name(key): value})}.items():
            self._inputs[name] = as_input(self._model, name, array)

    def run(self, **input_dict: Any) -> None:
        self.set_input(**input_dict)
        start = time.perf_counter_ns()
        self._outputs = self._model.run(self._inputs)
        self._run_ns = (start, time.perf_counter_ns())

    def get_num_inputs(self) -> int:
        return len(self._model.inputs)

    def get_num_outputs(self) -> int:
        return len(self._model.outputs)

    def get_input(self, index: str | int) -> NDArray:
        if (name := self._input_name(index)) not in self._inputs:
            raise OfframpError(f"the input {name!r} has not been set")
        return NDArray(self._inputs[name])

    def get_output(self, index: int) -> NDArray:
        if not 0 <= index < len(self._outputs):
            raise OfframpError(f"there is no output {index}: each run gives {self.get_num_outputs()}")
        return NDArray(self._outputs[index])

    def get_TI_benchmark_data(self) -> dict[str, int]:
        """TI's keys, with nanoseconds on this CPU. Nothing is copied to an accelerator, and DDR is not counted.

        The subgraphs are timed in a further run on the same inputs, and left out if that would disturb recurrent state.
        """
        warn("these times are this CPU's, simulating the accelerator, and not a board's")
        start, end = self._run_ns
        data = {"ts:run_start": start, "ts:run_end": end}
        data |= {f"ddr:{way}_{edge}": 0 for way in ("read", "write") for edge in ("start", "end")}
        nodes = () if self._model.metadata["memory"]["state_bytes"] else self._model.profile(self._inputs).nodes
        for number, node in enumerate(node for node in nodes if node.device == "accelerator"):
            first, last = (start + round(ms * _NANOSECONDS_PER_MS) for ms in (node.start_ms, node.start_ms + node.ms))
            for step, edges in (("copy_in", (first, first)), ("proc", (first, last)), ("copy_out", (last, last))):
                data[f"ts:subgraph_{number}_{step}_start"], data[f"ts:subgraph_{number}_{step}_end"] = edges
        return data

    def _input_name(self, key: str | int) -> str:
        if isinstance(key, str):
            return key
        if not 0 <= key < self.get_num_inputs():
            raise OfframpError(f"there is no input {key}: the model has {self.get_num_inputs()}")
        return self._model.inputs[key].name
