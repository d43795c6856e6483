"""Models that are no ONNX or TFLite file yet. Each is written as one, so that all else reads files alone."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offramp.errors import OfframpError
from offramp.frontends import Source
from offramp.frontends.limits import MAX_FILE_BYTES
from offramp.ir import Module

AnyModel = Any  # a `Source`, bytes, an onnx.ModelProto, or PyTorch's ExportedProgram or nn.Module


class HeldModel(os.PathLike[str]):
    """A model's file in a folder of its own, which lasts as long as this object."""

    def __init__(self, name: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="offramp-"), name)
        self.made_from: Path | None = None
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)

    def __fspath__(self) -> str:
        return str(self.path)


def as_source(model: AnyModel, example_inputs: Any = None) -> Source:
    """An object can be PyTorch's or ONNX's only if its library is loaded, so neither is imported just to ask."""
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    if torch and isinstance(model, torch.nn.Module):
        return _from_module(torch, model, example_inputs)
    if example_inputs is not None:
        raise OfframpError("example_inputs is for a torch.nn.Module; any other model has its own input shapes")
    if torch and isinstance(model, torch.export.ExportedProgram):
        return _from_program(torch, model, "model.onnx")
    if onnx and isinstance(model, onnx.ModelProto):
        return _from_proto(onnx, model)
    if isinstance(model, bytes | bytearray | memoryview):
        held = HeldModel("model")
        held.path.write_bytes(model)
        return held
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pt2":
        return _from_archive(Path(model))
    if not isinstance(model, str | os.PathLike | Module):
        raise OfframpError(
            "the model must be a file's path or its bytes, an onnx.ModelProto, a PyTorch module or exported program, "
            f"or what a Builder built, not {type(model).__name__}"
        )
    return model


def _from_proto(onnx: Any, model: Any) -> HeldModel:
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise OfframpError("the ModelProto's weights are in other files; load them with it, or give its path")
    held = HeldModel("model.onnx")
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) < MAX_FILE_BYTES // 2:
        held.path.write_bytes(model.SerializeToString())
    else:
        copy = onnx.ModelProto()  # saving takes the weights out of it
        copy.CopyFrom(model)
        onnx.save(copy, held.path, save_as_external_data=True, location="model.data")
    return held


def _from_module(torch: Any, module: Any, example_inputs: Any) -> HeldModel:
    if example_inputs is None:
        raise OfframpError("a torch.nn.Module needs example_inputs: a tensor, a tuple of them, or a dict by argument")
    if module.training:
        raise OfframpError("the module is in training mode, where dropout and batch norm differ; call .eval() on it")
    by_name = isinstance(example_inputs, Mapping)
    in_order = example_inputs if isinstance(example_inputs, tuple | list) else () if by_name else (example_inputs,)
    try:
        program = torch.export.export(module, tuple(in_order), dict(example_inputs) if by_name else None)
    except Exception as error:  # the user's own code runs in there
        raise _failure("torch.export cannot trace the module", error) from error
    return _from_program(torch, program, f"{type(module).__name__}.onnx")


def _from_archive(path: Path) -> HeldModel:
    try:
        import torch
    except ImportError:
        raise OfframpError(f"{path} needs PyTorch to be read; install Offramp's `torch` extra") from None
    try:
        with path.open("rb") as file, _quietly():
            program = torch.export.load(file)
    except Exception as error:
        raise _failure(f"{path} cannot be loaded as what torch.export.save writes", error) from error
    held = _from_program(torch, program, f"{path.stem}.onnx")
    held.made_from = path
    return held


def _from_program(torch: Any, program: Any, name: str) -> HeldModel:
    held = HeldModel(name)
    try:
        with _quietly():
            torch.onnx.export(program, dynamo=True, verbose=False).save(held.path)
    except ImportError as error:
        raise OfframpError(f"PyTorch's ONNX exporter needs {error.name}; install Offramp's `torch` extra") from None
    except Exception as error:
        raise _failure("PyTorch's ONNX exporter cannot take the model", error) from error
    return held


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns and logs about its own insides, and the API prints nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _failure(what: str, error: BaseException) -> OfframpError:
    """PyTorch wraps the cause in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    cause = next(iter(str(error).strip().splitlines()), "")
    return OfframpError(f"{what}: {type(error).__name__}: {cause}")
