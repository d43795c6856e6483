"""Bundles and exported functions as TensorFlow operators.

Importing this module registers the operator, which `tf.saved_model.load` needs for a model that uses it.
"""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offramp.deploy.loader.bundle import LIBRARY_FILE, PARAMS_FILE, read_bundle
from offramp.deploy.loader.model import checked_threads
from offramp.deploy.runtime import RUNTIME_FOLDER, runtime_source
from offramp.errors import OfframpError
from offramp.targets.cpu.standalone import Argument, Signature, read_library, unseal
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_library

try:
    import tensorflow as tf
except ImportError as error:
    raise ImportError("offramp.tensorflow needs TensorFlow; install Offramp's `tensorflow` extra") from error

__all__ = ["OpModule"]

_OP_VERSION = 1


def _register_operator() -> Any:
    """Builds the adapter against the installed TensorFlow, so that no one version of it is needed."""
    framework = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        library = Path(folder, "offramp_op.so")
        source = runtime_source(RUNTIME_FOLDER / "adapters" / "tensorflow.c", "-isystem", tf.sysconfig.get_include())
        build_library([source], find_target("portable"), library, [str(framework)])
        return tf.load_op_library(str(library)).offramp_call


_offramp_call = _register_operator()


class OpModule:
    """A bundle's folder, or a library that `offramp.te` exported."""

    def __init__(self, path: str | os.PathLike[str], threads: int = 1) -> None:
        self._path, self._threads = Path(path), checked_threads(threads)
        self._signature, files = (_read_bundle if self._path.is_dir() else _read_function)(self._path)
        self._signature.require_runnable()
        self._checksum, self._digest = zlib.crc32(files[0]), hashlib.sha256(files[0]).hexdigest()
        with tf.init_scope(), tf.device("CPU"):
            self._files = [tf.constant(np.frombuffer(content, np.uint8)) for content in files]

    def func(self, name: str | None = None, output_shape: Any = None, output_dtype: Any = None) -> Callable[..., Any]:
        """A function from tensors to one tensor, or to a tuple if there are several outputs.

        `name` is the exported function's, or "main" for a bundle. Shapes and dtypes follow from the inputs unless they
        are given, in a list where there are several outputs. A shape may be a tensor.
        """
        if name not in (None, self._signature.name):
            raise OfframpError(f"{self._path} has no function {name!r}; it holds {self._signature.name!r}")
        outputs = [argument for argument in self._signature.arguments if argument.is_output]
        for output, dtype in zip(outputs, _per_output("output_dtype", output_dtype, len(outputs)), strict=True):
            if dtype is not None and _dtype_name(dtype) != output.dtype:
                raise OfframpError(f"output {output.name!r} has dtype {output.dtype}, not {_dtype_name(dtype)}")
        shapes = _per_output("output_shape", output_shape, len(outputs))

        def call(*tensors: Any, **named: Any) -> Any:
            inputs = self._bind(tensors, named)
            wanted = [_inferred_shape(o, inputs) if s is None else s for o, s in zip(outputs, shapes, strict=True)]
            results = self._apply([tensor for _, tensor in inputs], outputs, wanted)
            return results[0] if len(results) == 1 else tuple(results)

        return call

    def _bind(self, tensors: Sequence[Any], named: dict[str, Any]) -> list[tuple[Argument, Any]]:
        inputs = [argument for argument in self._signature.arguments if not argument.is_output]
        names = [argument.name for argument in inputs]
        if len(tensors) > len(names) or sorted(named) != sorted(names[len(tensors) :]):
            count = len(tensors) + len(named)
            raise OfframpError(
                f"{self._signature.name} takes the inputs {names}, and was given {count}, named {list(named)}"
            )
        given = [*tensors, *(named[name] for name in names[len(tensors) :])]
        return [(argument, _checked_tensor(argument, value)) for argument, value in zip(inputs, given, strict=True)]

    def _apply(self, tensors: list[Any], outputs: Sequence[Argument], shapes: Sequence[Any]) -> list[Any]:
        shape_tensors = list(map(_shape_tensor, shapes))
        results = _offramp_call(
            *self._files,
            shape_tensors,
            tensors,
            Tout=[output.dtype for output in outputs],
            is_output=[int(argument.is_output) for argument in self._signature.arguments],
            version=_OP_VERSION,
            threads=self._threads,
            checksum=self._checksum,
            digest=self._digest,
            target=self._signature.target,
            features=" ".join(self._signature.features),
        )
        if tf.executing_eagerly():
            return list(results)
        # A reshape to the same shape moves nothing, and tells the graph whatever is known of that shape.
        return [tf.reshape(result, shape) for result, shape in zip(results, shape_tensors, strict=True)]


def _read_bundle(folder: Path) -> tuple[Signature, list[bytes]]:
    bundle = read_bundle(folder)
    if bundle.metadata["memory"]["state_bytes"]:
        raise OfframpError(f"{folder} keeps state between runs, which this operator cannot; use offramp.load")
    sides = ((bundle.inputs, False), (bundle.outputs, True))
    arguments = [Argument(p.name, p.dtype.name, p.shape, is_output) for ports, is_output in sides for p in ports]
    target = bundle.metadata["target"]
    signature = Signature("main", target["name"], target["machine"], tuple(target["features"]), tuple(arguments), "")
    return signature, [bundle.read(LIBRARY_FILE), bundle.graph, bundle.read(PARAMS_FILE)]


def _read_function(path: Path) -> tuple[Signature, list[bytes]]:
    library = read_library(path)
    return unseal(library, path), [library, b"", b""]


def _per_output(option: str, given: Any, count: int) -> list[Any]:
    if given is None or count == 1:
        return [given] * count
    if not isinstance(given, list | tuple) or len(given) != count:
        raise OfframpError(f"there are {count} outputs, so {option} is a list of {count}")
    return list(given)


def _dtype_name(dtype: Any) -> str:
    try:
        return str(tf.as_dtype(dtype).name)
    except TypeError:
        raise OfframpError(f"{dtype!r} is not a dtype") from None


def _checked_tensor(argument: Argument, value: Any) -> Any:
    """Checks what is known while tracing. The operator checks the rest as it runs."""
    tensor = tf.convert_to_tensor(value, dtype_hint=None if hasattr(value, "dtype") else argument.dtype)
    if tensor.dtype.name != argument.dtype:
        raise OfframpError(f"input {argument.name!r} has dtype {tensor.dtype.name}, and {argument.dtype} is needed")
    if not tensor.shape.is_compatible_with([None if isinstance(extent, str) else extent for extent in argument.shape]):
        raise OfframpError(f"input {argument.name!r} has shape {tensor.shape}, and {argument.shape} is needed")
    return tensor


def _inferred_shape(output: Argument, inputs: list[tuple[Argument, Any]]) -> list[Any]:
    def length(symbol: str) -> Any:
        for argument, tensor in inputs:
            if symbol in argument.shape:
                return tf.shape(tensor, tf.int64)[argument.shape.index(symbol)]
        raise OfframpError(f"no input has the length {symbol} of output {output.name!r}; give output_shape")

    return [length(extent) if isinstance(extent, str) else extent for extent in output.shape]


def _shape_tensor(shape: Any) -> Any:
    try:
        return tf.cast(tf.convert_to_tensor(shape, dtype_hint=tf.int64), tf.int64)
    except (TypeError, ValueError):
        raise OfframpError(f"output_shape is a list of lengths or a tensor of them, not {shape!r}") from None
