"""Walks a model's subgraphs, converting each operator and keeping track of the variables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flatbuffers import flexbuffers

from offramp import ir
from offramp.errors import GraphError, OfframpError
from offramp.frontends import custom, limits
from offramp.frontends.bounded import Bounds, follow
from offramp.frontends.tflite import tensors
from offramp.frontends.tflite.activations import activate
from offramp.frontends.tflite.reader import Operator, Subgraph, Tensor, damaged
from offramp.frontends.tflite.table import CONVERTERS, LIVE_FORMS, Converter, Operand, Virtual
from offramp.ir import Origin, Value, refusals
from offramp.ir.refusals import Refusals, Unsupported
from offramp.ir.rewrite import clone
from offramp.ir.traits import sums_codes

_DATA_DEPENDENT = {"UNIQUE", "SKIP_GRAM"}
_RANDOM = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}
_FUSED_ACTIVATION = "fused_activation_function"
_SUBGRAPH_OPTION = "subgraph_index"


@dataclass(frozen=True)
class Complex(Virtual):
    objection = "complex tensors can only be rearranged, and end in COMPLEX_ABS, REAL or IMAG"
    real: Value
    imaginary: Value


class _Unknown(Virtual):
    """The result of a refused operator, where the file does not say what it would have been."""

    objection = ""  # it has been made already


class _Skipped(Exception):
    """The operator cannot be judged, because of one that is already refused."""


@dataclass(frozen=True)
class Context:
    """What a converter gets for the keyword `op`."""

    importer: Importer
    operator: Operator

    def flexible_options(self) -> dict[str, Any]:
        """A custom operator's options. Those that are not a FlexBuffer map come as the bytes `custom_options`."""
        raw = self.operator.custom_options
        try:
            root = flexbuffers.GetRoot(raw)
            return dict(root.Value) if root.IsMap else {"custom_options": raw}
        except (*refusals.MALFORMED, AssertionError, RecursionError):
            return {"custom_options": raw} if raw else {}


class Importer:
    def __init__(self, subgraphs: Sequence[Subgraph], bounds: Bounds) -> None:
        self.subgraphs, self.bounds = subgraphs, bounds
        self.refusals = Refusals()
        self.variables: dict[Hashable, Value] = {}  # what each one holds at this point of the run
        self.state: dict[Hashable, tuple[Value, Value]] = {}  # its parameter, and its contents before the first run
        self._constants: dict[Tensor, Value] = {}
        self._guesses: set[Value] = set()  # values that depend on a refused operator
        self._depth = self._converted = 0

    def declare(self, key: Hashable, initial: Value) -> None:
        self.variables[key] = ir.parameter(initial.type)
        self.state[key] = self.variables[key], initial

    def subgraph(self, index: int) -> Subgraph:
        if not 0 < index < len(self.subgraphs):
            raise GraphError(f"the model has no subgraph {index} to call")
        return self.subgraphs[index]

    def within(self, operators: Iterable[Operator]) -> Iterator[Operator]:
        """The operators, and those of every subgraph that they reach."""
        pending, seen = list(operators), set()
        while pending:
            yield (operator := pending.pop())
            for name, index in operator.options.items():
                if name.endswith(_SUBGRAPH_OPTION) and index not in seen and 0 < index < len(self.subgraphs):
                    seen.add(index)
                    pending += self.subgraphs[index].operators

    def call(self, index: int, arguments: Sequence[Operand]) -> list[Operand]:
        graph = self.subgraph(index)
        if len(arguments) != len(graph.inputs):
            raise GraphError(f"subgraph {index} takes {len(graph.inputs)} inputs, not {len(arguments)}")
        limits.check_nesting(self._depth + 1)
        self._depth += 1
        try:
            with self.bounds.inside_body():
                results = self.run(graph.operators, dict(zip(graph.inputs, arguments, strict=True)), graph.outputs)
        finally:
            self._depth -= 1
        if any(isinstance(result, _Unknown) for result in results):
            raise _Skipped
        self.bounds.require_fixed([*arguments, *results], "its body takes or gives")
        return results

    def run(
        self, operators: Sequence[Operator], live: dict[Tensor, Operand], outputs: Sequence[Tensor]
    ) -> list[Operand]:
        self._converted += len(operators)
        limits.check_node_count(self._converted)
        for operator in operators:
            results = None
            with self.refusals.converting(Origin(operator.name, operator.type)):
                results = self._attempt(operator, live)
            live.update(zip(operator.outputs, results or map(self.guess, operator.outputs), strict=True))
        found: list[Operand] = [_Unknown()] * len(outputs)
        for slot, tensor in enumerate(outputs):
            with self.refusals.converting(Origin(tensor.name, "output")):
                found[slot] = self._read(tensor, live)
        return found

    def _read(self, tensor: Tensor, live: dict[Tensor, Operand]) -> Operand:
        if tensor in live:
            return live[tensor]
        if tensor.is_variable:
            return self.variables[tensor]
        if tensor.data is None and not tensor.sparsity and 0 not in tensor.shape:
            raise damaged(f"{tensor.name!r} is read before anything writes it, as happens in a cyclic graph")
        if tensor not in self._constants:
            self._constants[tensor] = tensors.constant(tensor)
        return self._constants[tensor]

    def guess(self, tensor: Tensor) -> Operand:
        """Stands for a refused operator's result, so that the operators after it are judged too."""
        try:
            guess = ir.parameter(tensors.type_of(tensor, tensor.shape))
        except (Unsupported, OfframpError):
            return _Unknown()
        self._guesses.add(guess)
        return guess

    def _attempt(self, operator: Operator, live: dict[Tensor, Operand]) -> list[Operand] | None:
        converter = _converter_for(operator)
        operands = [self._read(tensor, live) if tensor else None for tensor in operator.inputs]
        if any(isinstance(operand, _Unknown) for operand in operands):
            return None
        earlier = len(self._guesses)

        def guessed() -> bool:
            return len(self._guesses) > earlier or not self._guesses.isdisjoint(operands)

        try:
            results = follow(self.bounds, lambda: self._convert(converter, operator, operands), operands)
        except _Skipped:
            return None
        except (GraphError, *refusals.MALFORMED):
            if guessed():  # the declared shapes that guesses rest on may be stale
                return None
            raise
        if guessed():
            self._guesses.update(result for result in results if isinstance(result, Value))
        return results

    def _live_form(self, operator: Operator, operands: list[Operand | None], keywords: dict[str, Any]) -> list[Operand]:
        if operator.type not in LIVE_FORMS or operator.is_custom or any(isinstance(x, Virtual) for x in operands):
            return []
        built = LIVE_FORMS[operator.type](self.bounds, *operands, **keywords)
        return [] if built is None else self.bounds.done([built] if isinstance(built, Value) else built)

    def _convert(self, converter: Converter, operator: Operator, operands: list[Operand | None]) -> list[Operand]:
        while operands and operands[-1] is None:
            operands = operands[:-1]
        given = {**operator.options, "op": Context(self, operator)}
        keywords = {name: given.get(name, default) for name, default in converter.keywords.items()}
        try:
            converter.signature.bind(*operands, **keywords)
        except TypeError:
            raise GraphError(f"it cannot have {len(operands)} inputs") from None
        results = self._live_form(operator, operands, keywords) or _build(converter, operands, keywords)
        if len(results) != len(operator.outputs):
            raise GraphError(f"it has {len(operator.outputs)} outputs, but computes {len(results)}")
        fused = 0 if _FUSED_ACTIVATION in keywords else operator.options.get(_FUSED_ACTIVATION, 0)
        return [
            ir.set_label(tensors.store(activate(result, fused), tensor, converter.copies_codes), tensor.name)
            if isinstance(result, Value)
            else result
            for result, tensor in zip(results, operator.outputs, strict=True)
        ]


def _build(converter: Converter, operands: Sequence[Operand | None], keywords: dict[str, Any]) -> list[Operand]:
    if converter.copies_codes and any(isinstance(operand, Complex) for operand in operands):
        parts: list[Any] = [
            _build(converter, [getattr(x, part) if isinstance(x, Complex) else x for x in operands], keywords)
            for part in ("real", "imaginary")
        ]
        return list(map(Complex, *parts))
    for operand in operands:
        if isinstance(operand, Virtual) and not isinstance(operand, converter.takes):
            raise Unsupported(operand.objection)
    built = converter.build(*operands, **keywords)
    if converter.rounding:
        built = _with_rounding(built, converter.rounding, operands)
    return [built] if isinstance(built, Operand) else list(built)


def _with_rounding(value: Value, rounding: str, operands: Sequence[Operand | None]) -> Value:
    """Sets the attribute on the sum of codes that a converter made, which a reshape may follow."""
    node = value.node
    if not node or value in operands:
        return value
    if node.op == "reshape":
        return clone(node, [_with_rounding(node.inputs[0], rounding, operands)])[0]
    return clone(node, node.inputs, rounding=rounding)[0] if sums_codes(node.op, node.inputs) else value


def _converter_for(operator: Operator) -> Converter:
    if operator.is_custom and (registered := custom.find("tflite", operator.type)):

        def build(*operands: Value | None, op: Context) -> list[Value]:
            return custom.run(registered, operands, op.flexible_options())

        return Converter(build)
    converter = CONVERTERS.get(operator.type)
    if converter is None:
        raise Unsupported(_why_not(operator))
    if unread := operator.changed_options - {*converter.keywords, *converter.ignores, _FUSED_ACTIVATION}:
        raise Unsupported(f"Offramp does not act on its option {' and '.join(sorted(unread))}")
    return converter


def _why_not(operator: Operator) -> str:
    if operator.type in _DATA_DEPENDENT:
        return refusals.DATA_DEPENDENT_SHAPE
    if operator.type in _RANDOM:
        return "a bundle is deterministic; make the random numbers an input of the model"
    if not operator.is_custom:
        return f"Offramp does not convert this builtin operator; {refusals.CUT_HINT}"
    if operator.type == "edgetpu-custom-op":
        return "the model was compiled for the Edge TPU; give the .tflite file that went into that compiler"
    if operator.type.startswith("Flex"):
        return f"this is a TensorFlow operator; convert the model without SELECT_TF_OPS, or {refusals.PLUGIN_HINT}"
    return refusals.UNKNOWN_OPERATOR
