"""Writes a module as text: one line per node, with values named after the source model's tensors."""

import base64
import re
from collections import Counter

import numpy as np

from offramp.ir.graph import Function, Label, Module, Node, Value
from offramp.ir.text.literals import ELIDED, MAGIC, VERSION, format_literal
from offramp.ir.types import Array, TensorType

_INLINE_ELEMENTS = 8
_NAME_LENGTH = 48


def format_module(module: Module, constants: bool = True) -> str:
    """Without `constants`, weights and other long lists are left out, and the text is for reading only."""
    return _Printer(constants).module(module)


class _Names:
    """Short unique names. Those that are only digits are for things that have no name of their own."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def new(self, wish: str | None) -> str:
        stem = "" if wish is None else re.sub(r"[^\w.]+", "_", wish, flags=re.ASCII).strip("_")
        if len(stem) > _NAME_LENGTH:
            stem = re.sub(r"^[^_.]*[_.]", "", stem[-_NAME_LENGTH:])
        if wish is not None and not stem[:1].isalpha():
            stem = f"t{stem}"
        while True:
            count = self._tries[stem]
            self._tries[stem] += 1
            name = str(count) if not stem else f"{stem}.{count}" if count else stem
            if name not in self._taken:
                self._taken.add(name)
                return name


def _number(element: np.generic) -> str:
    """The shortest digits that give the element back."""
    if element.dtype.kind == "f" and element.dtype.type(float(str(element))) == element:
        return str(element)
    return repr(element.item())


class _Printer:
    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self.lines = [f"{MAGIC} {VERSION}", ""]
        self.function_names = _Names()
        self.functions: dict[Function, str] = {}
        self.blobs: dict[bytes, str] = {}

    def literal(self, value: object) -> str:
        return format_literal(value, self.functions, self.whole)

    def module(self, module: Module) -> str:
        for entry in module.entries:
            self.function(entry.main)
        self.lines.append(f"module {', '.join(self.functions[entry.main] for entry in module.entries)}")
        self.lines += [self.input(module, name) for name in module.input_names]
        self.lines += [self.output(module, name) for name in module.output_names]
        self.lines += [f"state {TensorType(a.shape, a.dtype.name)} = {self.data(a)}" for a in module.state]
        self.lines += [f"context {module.context}"] if module.context else []
        if self.blobs:
            self.lines += ["", *(f"{name} {base64.b64encode(blob).decode()}" for blob, name in self.blobs.items())]
        return "\n".join([*self.lines, ""])

    def input(self, module: Module, name: str) -> str:
        line = f"input {self.literal(name)}"
        if (default := module.defaults.get(name)) is None:
            return line
        return f"{line} default {TensorType(default.shape, default.dtype.name)} = {self.data(default)}"

    def output(self, module: Module, name: str) -> str:
        line = f"output {self.literal(name)}"
        if length := module.lengths.get(name):
            return f"{line} axis {length.axis} length {self.literal(length.output)}"
        return f"{line} overflow" if name == module.overflow else line

    def data(self, array: Array) -> str:
        if array.size <= _INLINE_ELEMENTS:
            return f"[{', '.join(map(_number, array.ravel()))}]"
        return self.blobs.setdefault(array.tobytes(), f"#{len(self.blobs)}") if self.whole else ELIDED

    def function(self, function: Function) -> None:
        for body in (body for node in function.nodes for body in node.bodies):
            if body not in self.functions:
                self.function(body)
        name = self.function_names.new(function.name)
        self.functions[function] = f"@{name}"
        alias = "" if name == function.name else f" as {self.literal(function.name)}"
        scope = _Scope(self)
        self.lines.append(f"function @{name}{alias}({', '.join(map(scope.define, function.params))}) {{")
        for node in function.nodes:
            self.lines.append(scope.statement(node))
        results = ", ".join(map(scope.read, function.results))
        self.lines += [f"  return {results}".rstrip(), "}", ""]


class _Scope:
    """The values of one function."""

    def __init__(self, printer: _Printer) -> None:
        self.printer = printer
        self.names = _Names()
        self.values: dict[Value, str] = {}

    def define(self, value: Value) -> str:
        label, literal = value.label, self.printer.literal
        name = self.names.new(label.name if label else None)
        self.values[value] = f"%{name}"
        words = [f"%{name}: {value.type}", *([literal(value.quant)] if value.quant else [])]
        if label and label != Label(label.name, tuple(range(value.rank)), value.shape):
            words += ["as", literal(label)]
        elif label and label.name != name:
            words += ["as", literal(label.name)]
        return " ".join(words)

    def read(self, value: Value) -> str:
        """A constant is written out before its first reader."""
        if value not in self.values and value.data is not None:
            self.printer.lines.append(f"  {self.define(value)} = {self.printer.data(value.data)}")
        return self.values[value]

    def statement(self, node: Node) -> str:
        literal = self.printer.literal
        arguments = [*map(self.read, node.inputs), *(f"{name}={literal(attr)}" for name, attr in node.attrs.items())]
        line = f"  {', '.join(map(self.define, node.outputs))} = {node.op}({', '.join(arguments)})"
        origins = ", ".join(f"{literal(origin.op_type)} {literal(origin.name)}" for origin in node.origins)
        return f"{line} from {origins}" if origins else line
