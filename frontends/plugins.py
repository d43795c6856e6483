"""User-defined operators, and the files that `--plugin` loads to register them."""

import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from offramp import ir
from offramp.errors import GraphError, OfframpError
from offramp.frontends import custom
from offramp.frontends.builder.graph import Builder
from offramp.frontends.builder.tensor import Tensor, flatten, inside_source_node
from offramp.ir import builder as b
from offramp.ir import control

Definition = TypeVar("Definition", bound=Callable[..., Any])


def register_operator(domain: str, name: str) -> Callable[[Definition], Definition]:
    """Decorates `define(builder, *operands, **attributes)`, which returns the operator's tensor or a tuple of them.

    `domain` is the ONNX domain, or "tflite". The operator runs on the CPU, whatever it is made of.
    """
    if not isinstance(domain, str) or not isinstance(name, str):
        raise OfframpError('register_operator takes a domain and a name, as in ("com.example", "Swirl")')

    def register(define: Definition) -> Definition:
        custom.register(domain, name, lambda *operands, **attributes: _call(name, define, operands, attributes))
        return define

    return register


def _call(
    name: str, define: Callable[..., Any], operands: tuple[ir.Value | None, ...], attributes: dict[str, Any]
) -> tuple[ir.Value, ...]:
    """The definition as a function of its own, which keeps it from being fused with the layers around it."""
    floats = [operand and b.convert(operand, None) for operand in operands]
    params = {x: ir.parameter(x.type) for x in floats if x and not x.is_constant}
    token = inside_source_node.set(True)
    try:
        returned = define(Builder(), *(x and Tensor(params.get(x, x)) for x in floats), **attributes)
    finally:
        inside_source_node.reset(token)
    results = flatten(tuple(returned) if isinstance(returned, list) else returned)
    function = ir.Function(name, list(params.values()), results)
    if set(control.free_values(function.nodes, results)) - set(function.params):
        raise GraphError("it reads a tensor that is not computed from its operands")
    return control.call(function, list(params)) if params else tuple(results)


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a Python file for the operators that it registers. Its `__name__` is not "__main__"."""
    file = Path(path)
    try:
        source = file.read_bytes()
    except OSError as error:
        raise OfframpError(f"cannot read the plugin {file}: {error.strerror}") from None
    plugin = types.ModuleType(f"offramp_plugin_{file.stem}")
    plugin.__file__ = str(file)
    sys.modules[plugin.__name__] = plugin  # dataclasses and pickle look their module up
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # as for a script, but last, so that its neighbours hide no library
    try:
        exec(compile(source, str(file), "exec"), vars(plugin))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f" at line {lines[-1]}" if lines else ""
        raise OfframpError(f"the plugin {file} failed{place}: {type(error).__name__}: {error}") from error
