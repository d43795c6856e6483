"""Offramp compiles ONNX and TFLite models for an Arm CPU and a simulated DSP/matrix accelerator.

The names in `__all__` are the public API. Each is imported when it is first used, so that loading and running a bundle
needs NumPy and nothing heavier.
"""

import importlib
from typing import TYPE_CHECKING

from offramp.errors import OfframpError, UnsupportedError

__version__ = "0.2.0"
__all__ = [
    "Builder",
    "Frame",
    "Model",
    "OfframpError",
    "Preprocess",
    "Report",
    "UnsupportedError",
    "check",
    "compare",
    "compile",
    "evaluate",
    "export",
    "load",
    "register_head",
    "register_operator",
]

if TYPE_CHECKING:
    from offramp import compat as compat
    from offramp import te as te
    from offramp import tensorflow as tensorflow
    from offramp.analysis.report import Report
    from offramp.api.check import check
    from offramp.api.compare import compare
    from offramp.api.compile import compile
    from offramp.api.evaluate import evaluate
    from offramp.api.export import export
    from offramp.deploy.loader.frames import Frame
    from offramp.deploy.loader.model import Model, load
    from offramp.frontends.builder.graph import Builder
    from offramp.frontends.plugins import register_operator
    from offramp.tasks.data.preprocess import Preprocess
    from offramp.tasks.heads.plugin import register_head
else:
    _MODULES = ("compat", "te", "tensorflow")
    _HOMES = {
        "Builder": "frontends.builder.graph",
        "Frame": "deploy.loader.frames",
        "Model": "deploy.loader.model",
        "Preprocess": "tasks.data.preprocess",
        "Report": "analysis.report",
        "check": "api.check",
        "compare": "api.compare",
        "compile": "api.compile",
        "evaluate": "api.evaluate",
        "export": "api.export",
        "load": "deploy.loader.model",
        "register_head": "tasks.heads.plugin",
        "register_operator": "frontends.plugins",
    }

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
