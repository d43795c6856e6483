"""What `dlr` and `graph_executor` share: both are looser than `offramp.load` about files and about inputs."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.compat.notices import warn
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE
from offramp.deploy.loader.model import Model, load
from offramp.errors import OfframpError
from offramp.messages import describe_failure


def require_cpu(kind: object, index: object) -> None:
    if (kind, index) != ("cpu", 0):
        raise OfframpError(f"a bundle runs on device 'cpu' 0, not {kind!r} {index}")


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise OfframpError(describe_failure(error)) from None


def load_contents(graph: bytes, library: bytes, params: bytes, origin: str) -> Model:
    """Loads a bundle from the contents of its files. An error names `origin`, the folder that they came from."""
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        for name, content in ((GRAPH_FILE, graph), (LIBRARY_FILE, library), (PARAMS_FILE, params)):
            Path(scratch, name).write_bytes(content)
        try:
            return load(scratch)
        except OfframpError as error:
            raise OfframpError(str(error).replace(scratch, origin)) from None


def as_input(model: Model, name: str, value: Any) -> NDArray[Any]:
    """A copy in the input's type and shape. As in DLR, only the size must fit. No number is wrapped or truncated."""
    ports = {port.name: port for port in model.inputs}
    if name not in ports:
        raise OfframpError(f"the model has no input {name!r}; its inputs are {list(ports)}")
    port, given = ports[name], np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise OfframpError(f"input {name!r} takes numbers, not {given.dtype}")
    if given.size != np.prod(port.shape):
        raise OfframpError(f"input {name!r} has shape {given.shape}, and the model needs {port.shape}")
    if given.ndim > 1 and given.squeeze().shape != tuple(extent for extent in port.shape if extent != 1):
        warn(f"input {name!r} has shape {given.shape}, and is read as {port.shape} with no transpose")
    with np.errstate(invalid="ignore"):
        converted = np.array(given, port.dtype, order="C")
    if port.dtype.kind != "f" and not np.array_equal(converted, given):
        raise OfframpError(f"input {name!r} takes {port.dtype}, which cannot hold {given[converted != given].flat[0]}")
    return converted.reshape(port.shape)
