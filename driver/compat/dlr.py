"""Stands for the `dlr` package, over Offramp's own runtime. It needs only NumPy, and reports nothing to anyone."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from offramp import __version__
from offramp.compat.lenient import as_input, load_contents, read_file, require_cpu
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE
from offramp.deploy.loader.model import Model, load
from offramp.errors import OfframpError

__all__ = ["DLRModel"]


class DLRModel:
    def __init__(self, model_path: str | os.PathLike[str], dev_type: str = "cpu", dev_id: int = 0) -> None:
        require_cpu(dev_type, dev_id)
        self._model = _load_by_extension(Path(model_path))
        self._last_inputs: dict[str, NDArray[Any]] = {}

    def run(self, input_values: Mapping[str, Any] | NDArray[Any]) -> list[NDArray[Any]]:
        """Takes arrays by name, or the array of the only input, of any type and shape that fit. Returns a list."""
        if not isinstance(input_values, Mapping):
            names = [port.name for port in self._model.inputs if port.default is None]
            if len(names) != 1:
                raise OfframpError(f"the model has the inputs {names}; give a dict of arrays")
            input_values = {names[0]: input_values}
        inputs = {name: as_input(self._model, name, value) for name, value in input_values.items()}
        outputs = self._model.run(inputs)
        self._last_inputs = inputs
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


def _load_by_extension(folder: Path) -> Model:
    """DLR takes the three files under any names, and TI's examples call one of them deploy_params.params."""
    paths = []
    for name in (GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE):
        found = [folder / name] if (folder / name).exists() else sorted(folder.glob(f"*{Path(name).suffix}"))
        if len(found) > 1:
            raise OfframpError(f"{folder} has both {found[0].name} and {found[1].name}; keep only the bundle's")
        paths += found
    if len(paths) < 3 or {path.name for path in paths} == {GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE}:
        return load(folder)
    graph, library, params = map(read_file, paths)
    return load_contents(graph, library, params, str(folder))
