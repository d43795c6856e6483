"""Stands for the `dlr` package, over Offramp's own runtime. It needs only NumPy, and reports nothing to anyone."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp import __version__
from offramp.deploy.model import load
from offramp.errors import OfframpError

__all__ = ["DLRModel"]


class DLRModel:
    def __init__(self, model_path: str | os.PathLike[str], dev_type: str = "cpu", dev_id: int = 0) -> None:
        if (dev_type, dev_id) != ("cpu", 0):
            raise OfframpError(f"a bundle runs on device 'cpu' 0, not {dev_type!r} {dev_id}")
        self._model = load(model_path)
        self._last_inputs: dict[str, NDArray[Any]] = {}

    def run(self, input_values: Mapping[str, Any] | NDArray[Any]) -> list[NDArray[Any]]:
        """Takes arrays by name, or the array of the only input. Always returns a list."""
        if not isinstance(input_values, Mapping):
            if len(names := self.get_input_names()) != 1:
                raise OfframpError(f"the model has the inputs {names}; give a dict of arrays")
            input_values = {names[0]: input_values}
        outputs = self._model.run(input_values)
        self._last_inputs = {port.name: np.array(input_values[port.name], port.dtype) for port in self._model.inputs}
        return outputs

    def get_input(self, name: str, shape: Sequence[int] | None = None) -> NDArray[Any]:
        """What the last run was given."""
        if name not in self._last_inputs:
            raise OfframpError(f"no run has been given an input {name!r}; the inputs are {self.get_input_names()}")
        array = self._last_inputs[name].copy()
        return array if shape is None else array.reshape(shape)

    def get_input_names(self) -> list[str]:
        return [port.name for port in self._model.inputs]

    def get_output_names(self) -> list[str]:
        return [port.name for port in self._model.outputs]

    def get_input_dtypes(self) -> list[str]:
        return [str(port.dtype) for port in self._model.inputs]

    def get_output_dtypes(self) -> list[str]:
        return [str(port.dtype) for port in self._model.outputs]

    def get_version(self) -> str:
        """Offramp's."""
        return __version__
