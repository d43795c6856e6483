"""`offramp.Builder`: writes a model in Python, in the IR that the importers produce."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from offramp import ir
from offramp.errors import GraphError
from offramp.frontends import ImportOptions, import_source
from offramp.frontends.builder.tensor import (
    Operand,
    Tensor,
    as_array,
    flatten,
    is_whole,
    operation,
    outline_of,
    unflatten,
    value_of,
    values_of,
)
from offramp.frontends.in_memory import as_source
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose import indexing, linalg
from offramp.ir.compose.arithmetic import iota
from offramp.ir.rewrite import inline
from offramp.ir.te.operator import apply_expression
from offramp.ir.types import DTYPES, FLOATS

Axes = int | Sequence[int] | None
Padding = Literal["valid", "same"] | Sequence[Sequence[int]]


def _dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in DTYPES:
        raise GraphError(f"{dtype!r} is not a supported dtype; use one of {', '.join(DTYPES)}")
    return name


def _shape(extents: int | Sequence[int]) -> ir.Shape:
    listed = np.ravel(np.array(extents, object)).tolist()
    if not all(map(is_whole, listed)):
        raise GraphError(f"{extents!r} is not a list of whole numbers; shapes are static")
    return tuple(map(int, listed))


def _whole(name: str, number: int) -> int:
    if not is_whole(number):
        raise GraphError(f"{name} must be a whole number, not {number!r}")
    return int(number)


def _pair(name: str, given: int | Sequence[int]) -> tuple[int, int]:
    numbers = _shape(given)
    if len(numbers) not in (1, 2):
        raise GraphError(f"{name} must be a number, or one for rows and one for columns, not {given!r}")
    return numbers[0], numbers[-1]


def _window(x: ir.Value, kernel: Sequence[int], strides: Any, dilations: Any, padding: Padding) -> ir.Window:
    window = ir.Window(_pair("the kernel", kernel), _pair("strides", strides), _pair("dilations", dilations))
    if not isinstance(padding, str) and np.shape(np.array(padding, object)) == (2, 2):
        rows, columns = (_pair("padding", pair) for pair in padding)
    elif isinstance(padding, str) and padding in ("valid", "same"):
        # As in TensorFlow, "same" covers the last pixel, and an odd cell of padding goes at the end.
        totals = (max(window.span(axis) - 1 - (x.shape[1 + axis] - 1) % window.strides[axis], 0) for axis in (0, 1))
        rows, columns = ((total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals)
    else:
        raise GraphError(f"padding must be 'valid', 'same' or ((top, bottom), (left, right)), not {padding!r}")
    return ir.Window(window.kernel, window.strides, window.dilations, (rows, columns))


def _unary(op: str) -> Callable[["Builder", Operand], Tensor]:
    def method(self: "Builder", x: Operand) -> Tensor:
        return Tensor(b.elementwise(op, value_of(x)))

    return operation(method, op)


def _binary(op: str) -> Callable[["Builder", Operand, Operand], Tensor]:
    def method(self: "Builder", x: Operand, y: Operand) -> Tensor:
        return Tensor(b.elementwise(op, *values_of(x, y)))

    return operation(method, op)


def _activation(name: str, activation: ir.Activation) -> Callable[["Builder", Operand], Tensor]:
    def method(self: "Builder", x: Operand) -> Tensor:
        return Tensor(b.activate(value_of(x), activation))

    return operation(method, name)


def _reduction(kind: str) -> Callable[..., Tensor]:
    def method(self: "Builder", x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
        value = value_of(x)
        if kind in ("sum", "prod") and value.dtype not in FLOATS:  # as in NumPy, flags count and bytes do not wrap
            value = b.cast(value, "uint64" if value.dtype.startswith("u") else "int64")
        return Tensor(b.reduce(kind, value, None if axis is None else _shape(axis), keepdims))

    return operation(method, kind)


def _search(kind: str) -> Callable[..., Tensor]:
    def method(self: "Builder", x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
        value = value_of(x)
        if axis is not None:
            return Tensor(b.arg_reduce(kind, value, _whole("axis", axis), keepdims))
        return Tensor(b.reshape(b.arg_reduce(kind, b.reshape(value, (value.size,)), 0), (1,) * value.rank * keepdims))

    return operation(method, f"arg{kind}")


class Builder:
    """Builds a model one operation at a time. A mistake in a shape or dtype is raised by the call that makes it.

    Operations follow NumPy, and take tensors, arrays and numbers. The tensors of one operation share one dtype.
    """

    def __init__(self) -> None:
        self._parameters: dict[str, ir.Value] = {}

    def parameter(self, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> Tensor:
        """An input of the model."""
        if not isinstance(name, str) or not name or name in self._parameters:
            raise GraphError(f"a parameter needs a name of its own, not {name!r}")
        self._parameters[name] = ir.parameter(ir.TensorType(_shape(shape), _dtype_name(dtype)), name)
        return Tensor(self._parameters[name])

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `data`. Python floats become float32, and Python integers int64."""
        return Tensor(ir.constant(as_array(data, None if dtype is None else _dtype_name(dtype))))

    def build(self, outputs: Operand | Sequence[Operand] | Mapping[str, Operand]) -> ir.Module:
        """The model, for `offramp.compile`. Outputs without names are called output_0, output_1, ..."""
        if isinstance(outputs, Mapping):
            names, results = list(map(str, outputs)), list(map(value_of, outputs.values()))
        else:
            results = flatten(tuple(outputs) if isinstance(outputs, list) else outputs)
            names = [f"output_{slot}" for slot in range(len(results))]
        if not results:
            raise GraphError("a model needs at least one output")
        main = ir.Function("main", list(self._parameters.values()), list(map(ir.set_label, results, names)))
        for value in control.free_values(main.nodes, main.results):
            if value not in main.params:
                raise GraphError(
                    f"an output depends on {value!r}, which belongs to another builder or to a loop's body"
                )
        return ir.Module(main, tuple(self._parameters), tuple(names))

    exp, log, sqrt = _unary("exp"), _unary("log"), _unary("sqrt")
    sin, cos, erf = _unary("sin"), _unary("cos"), _unary("erf")
    floor, ceil, round = _unary("floor"), _unary("ceil"), _unary("round")
    abs, sign = _unary("abs"), _unary("sign")
    minimum, maximum, atan2 = _binary("minimum"), _binary("maximum"), _binary("atan2")
    relu = _activation("relu", ir.RELU)
    sigmoid, tanh = _activation("sigmoid", ir.Activation("sigmoid")), _activation("tanh", ir.Activation("tanh"))
    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    min, max = _reduction("min"), _reduction("max")
    argmin, argmax = _search("min"), _search("max")

    @operation
    def all(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.min(self.cast(x, "bool"), axis, keepdims)

    @operation
    def any(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.max(self.cast(x, "bool"), axis, keepdims)

    @operation
    def clip(self, x: Operand, low: Operand, high: Operand) -> Tensor:
        value, floor, ceiling = values_of(x, low, high)
        return Tensor(b.minimum(b.maximum(value, floor), ceiling))

    @operation
    def where(self, condition: Operand, x: Operand, y: Operand) -> Tensor:
        return Tensor(b.where(value_of(condition), *values_of(x, y)))

    @operation
    def cast(self, x: Operand, dtype: DTypeLike) -> Tensor:
        return Tensor(b.cast(value_of(x), _dtype_name(dtype)))

    @operation
    def reshape(self, x: Operand, shape: Sequence[int]) -> Tensor:
        return Tensor(b.reshape(value_of(x), _shape(shape)))

    @operation
    def transpose(self, x: Operand, axes: Sequence[int] | None = None) -> Tensor:
        value = value_of(x)
        return Tensor(b.transpose(value, range(value.rank)[::-1] if axes is None else _shape(axes)))

    @operation
    def broadcast_to(self, x: Operand, shape: Sequence[int]) -> Tensor:
        return Tensor(b.broadcast(value_of(x), _shape(shape)))

    @operation
    def concatenate(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        return Tensor(b.concat(values_of(*parts), _whole("axis", axis)))

    @operation
    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        return Tensor(indexing.stack(values_of(*parts), _whole("axis", axis)))

    @operation
    def pad(self, x: Operand, widths: Sequence[Sequence[int]], value: float = 0) -> Tensor:
        """`widths` holds (before, after) for each axis."""
        padded, fill = values_of(x, value)
        if fill.size != 1:
            raise GraphError(f"pad: fills with one number, not {fill.type}")
        pairs = [_pair("a width", pair) for pair in np.array(widths, object, ndmin=1)]
        return Tensor(b.pad(padded, pairs, fill.array.item()))

    @operation
    def take(self, x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
        value, at = value_of(x), value_of(indices)
        value, along = (b.reshape(value, (value.size,)), 0) if axis is None else (value, _whole("axis", axis))
        if at.is_constant:  # folding a gather of the positions themselves checks them
            b.gather(iota(value.shape[b.axis_of(value, along)]), at)
        return Tensor(b.gather(value, at, along))

    @operation
    def softmax(self, x: Operand, axis: int = -1) -> Tensor:
        return Tensor(b.softmax(value_of(x), _whole("axis", axis)))

    @operation
    def top_k(self, x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
        """The k largest elements, in descending order, and their positions."""
        largest, positions = indexing.top_k(value_of(x), _whole("k", k), _whole("axis", axis))
        return Tensor(largest), Tensor(positions)

    @operation
    def dot(self, x: Operand, y: Operand) -> Tensor:
        """`x @ y`"""
        return Tensor(b.matmul(*values_of(x, y)))

    @operation
    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        strides: int | Sequence[int] = 1,
        padding: Padding = "valid",
        dilations: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor:
        """Correlates maps [N, H, W, C] with weights [filters, KH, KW, C / groups]."""
        maps, filters, *offsets = values_of(x, weights, *([] if bias is None else [bias]))
        if maps.rank != 4 or filters.rank != 4:
            raise GraphError(f"conv: takes maps [N, H, W, C] and 4-D weights, not {maps.shape} and {filters.shape}")
        window = _window(maps, filters.shape[1:3], strides, dilations, padding)
        return Tensor(b.conv2d(maps, filters, offsets[0] if offsets else None, window, _whole("groups", groups)))

    @operation
    def qr(self, x: Operand) -> tuple[Tensor, Tensor]:
        """The reduced factors of matrices [..., M, N], as `numpy.linalg.qr` gives them."""
        q, r = linalg.qr(value_of(x))
        return Tensor(q), Tensor(r)

    @operation
    def compute(self, define: Callable[..., Any], *operands: Operand) -> Any:
        """A tensor expression. `define` gets an `offramp.te` placeholder per operand, and returns `te.compute(...)`.

        If it returns several, so does this.
        """
        results = tuple(map(Tensor, apply_expression(define, *map(value_of, operands))))
        return results[0] if len(results) == 1 else results

    @operation
    def while_loop(self, condition: Callable[[Any], Operand], body: Callable[[Any], Any], initial: Any) -> Any:
        """`state = initial`, then `while condition(state): state = body(state)`.

        The state is a tensor or nested tuples of them, and keeps its shapes and dtypes. Each function is called once.
        """
        outline = outline_of(initial)

        def step(*state: ir.Value) -> list[ir.Value]:
            return _flatten_like(body(unflatten(outline, state)), outline, "the loop's body", "its initial state")

        def goes_on(*state: ir.Value) -> ir.Value:
            return _flag(condition(unflatten(outline, state)))

        return unflatten(outline, control.while_loop(goes_on, step, flatten(initial)))

    @operation
    def cond(self, condition: Operand, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`then() if condition else otherwise()`. Both return a tensor, or like tuples of them."""
        outlines = []

        def branch(function: Callable[[], Any]) -> list[ir.Value]:
            outlines.append(outline_of(returned := function()))
            return _flatten_like(returned, outlines[0], "the second branch", "the first")

        results = control.cond(_flag(condition), lambda: branch(then), lambda: branch(otherwise))
        return unflatten(outlines[0], results)

    @operation
    def call(self, model: str | os.PathLike[str] | ir.Module, inputs: Mapping[str, Operand]) -> list[Tensor]:
        """The outputs of a model, in its order. The model is anything that `offramp.compile` takes.

        A quantized input takes floats or its own codes. Quantized outputs come back as floats.
        """
        if not isinstance(inputs, Mapping):
            raise GraphError("call: give the model's inputs by name, as {name: tensor}")
        given = {name: value_of(operand) for name, operand in inputs.items()}
        module = import_source(
            as_source(model), ImportOptions(input_shapes={name: x.shape for name, x in given.items()})
        )
        if missing := [name for name in module.input_names if name not in given]:
            raise GraphError(f"call: the model also needs {', '.join(map(repr, missing))}")
        if module.state:
            raise GraphError("call: the model keeps state between runs, so it must be compiled by itself")
        arguments = [_as_input(name, given[name], port.type) for name, port in module.inputs.items()]
        return [Tensor(b.convert(output, None)) for output in inline(module.main, arguments)]


def _flag(condition: Operand) -> ir.Value:
    flag = value_of(condition)
    if flag.dtype != "bool" or flag.size != 1:
        raise GraphError(f"a condition is one bool, not {flag.type}; compare it, or reduce it with any or all")
    return flag


def _flatten_like(tree: Any, outline: Any, what: str, other: str) -> list[ir.Value]:
    if outline_of(tree) != outline:
        found, wanted = (repr(nesting).replace("None", "tensor") for nesting in (outline_of(tree), outline))
        raise GraphError(f"{what} returns {found}, but {other} is {wanted}")
    return flatten(tree)


def _as_input(name: str, x: ir.Value, port: ir.TensorType) -> ir.Value:
    if port.quant and x.dtype == port.storage:
        return b.bitcast(x, port.quant)
    if x.dtype != port.dtype:
        raise GraphError(f"call: the model's input {name!r} is {port.storage}, not {x.dtype}")
    return b.convert(x, port.quant)
