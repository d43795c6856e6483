"""Stands for `tvm.relay.frontend`. The weights stay in the module, so `params` is always empty."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offramp.compat.module import IRModule
from offramp.compat.notices import check_keywords, warn
from offramp.errors import OfframpError
from offramp.frontends.options import ImportOptions, require_known
from offramp.ir import Module

__all__ = ["from_onnx", "from_tflite"]

Shapes = Mapping[str, Sequence[int]] | None
Dtypes = Mapping[str, Any] | str | None


def from_onnx(
    model: Any, shape: Shapes = None, dtype: Dtypes = None, **keywords: Any
) -> tuple[IRModule, dict[str, Any]]:
    """`model` is what `onnx.load` returns. As in TVM, a single `dtype` is only a default, which the model overrides."""
    import onnx

    from offramp.frontends.onnx import import_onnx

    unused = {"opset": "the model's own opset is used", "freeze_params": "weights are always constants"}
    check_keywords("from_onnx", keywords, (), unused)
    if not isinstance(model, onnx.ModelProto):
        raise OfframpError(f"from_onnx takes what onnx.load returns, not a {type(model).__name__}")
    return _checked(import_onnx(model, ImportOptions(shape, notify=warn), Path()), dtype)


def from_tflite(model: Any, shape_dict: Shapes = None, dtype_dict: Dtypes = None) -> tuple[IRModule, dict[str, Any]]:
    """`model` is what `tflite.Model.GetRootAsModel` returns."""
    from offramp.frontends.tflite import import_tflite

    if not hasattr(model, "SubgraphsLength"):
        raise OfframpError(f"from_tflite takes what tflite.Model.GetRootAsModel returns, not a {type(model).__name__}")
    return _checked(import_tflite(bytes(model._tab.Bytes), ImportOptions(shape_dict, notify=warn)), dtype_dict)


def _checked(module: Module, dtypes: Dtypes) -> tuple[IRModule, dict[str, Any]]:
    if isinstance(dtypes, Mapping):
        require_known(dtypes, module.input_names, "the dtype dict", "an input")
        for name, dtype in dtypes.items():
            own = module.inputs[name].type.storage
            declared = dtype if isinstance(dtype, str) else np.dtype(dtype).name
            if (declared, own) in (("float32", "uint8"), ("float32", "int8")):  # as TI's own examples do
                warn(f"the dtype dict gives {name!r} as float32, but the model takes {own}, and so will the bundle")
            elif declared != own:
                raise OfframpError(f"the dtype dict gives {name!r} as {dtype}, but the model takes {own}")
    return IRModule(module), {}
