"""Walks a graph or function body, node by node, going on past the nodes that it refuses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from offramp.errors import OfframpError, UnsupportedError
from offramp.frontends import custom
from offramp.frontends.bounded import Bounds, follow
from offramp.frontends.limits import check_nesting, check_node_count
from offramp.frontends.onnx import schemas
from offramp.frontends.onnx.model import domain_of, needed_nodes, opsets_of, origin_of, subgraphs
from offramp.frontends.onnx.registry import (
    CONVERTERS,
    LIVE_FORMS,
    REFUSED,
    Converter,
    Item,
    NodeInfo,
    TensorSequence,
    why_unknown,
)
from offramp.frontends.onnx.tensors import TensorReader, computed
from offramp.ir import Origin, Value, originating_from, set_label
from offramp.ir.compose.loops import plain
from offramp.ir.refusals import Refusals, Unsupported

Operands = Sequence[Item | None]
Build = Callable[[Operands], Operands]


@dataclass
class Importer:
    """What all the scopes of one model share."""

    reader: TensorReader
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    notify: Callable[[str], None]
    bounds: Bounds
    visited: int = 0

    def count_node(self) -> None:
        """Functions and unrolled loops can make far more nodes than the file holds."""
        self.visited += 1
        check_node_count(self.visited)


@dataclass(frozen=True)
class Call:
    """The function call that a scope's nodes belong to."""

    origins: tuple[Origin, ...] = ()  # the calling nodes, innermost first
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    opaque: bool = False  # a body from the standard, whose nodes the model's author has never seen

    @property
    def prefix(self) -> str:
        return f"{self.origins[0].name}/" if self.origins else ""


@dataclass
class Scope:
    """The names of one graph. None in `tensors` is an omitted operand; `refused` could not be computed."""

    importer: Importer
    opsets: Mapping[str, int]
    refusals: Refusals
    call: Call = field(default_factory=Call)
    parent: Scope | None = None
    depth: int = 0
    tensors: dict[str, Item | None] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    initializers: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = field(default_factory=dict)

    def add_initializers(self, graph: onnx.GraphProto) -> None:
        self.initializers |= {tensor.name: tensor for tensor in graph.initializer}
        self.initializers |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Item | None]:
        """The named tensors, with None for each that lies behind a refusal."""
        check_nesting(self.depth)
        for node in needed_nodes(nodes, outputs):
            self.importer.count_node()
            self._convert(node)
        results: dict[str, Item | None] = {}
        for name in filter(None, outputs):
            with self.refusals.converting(Origin(name, "output")):
                results[name] = self._lookup(name)
        return [results.get(name) for name in outputs]

    def _lookup(self, name: str) -> Item | None:
        if name in self.refused:
            raise UnsupportedError([])  # the cause is listed already
        if name in self.tensors or not name:
            return self.tensors.get(name)
        if name in self.initializers:
            self.tensors[name] = set_label(self.importer.reader.read(self.initializers[name]), name)
            return self.tensors[name]
        if self.parent is None:
            raise OfframpError(f"the model is not valid: nothing produces the tensor {name!r}")
        return self.parent._lookup(name)

    def _origins(self, node: onnx.NodeProto) -> tuple[Origin, ...]:
        return self.call.origins if self.call.opaque else (origin_of(node, self.call.prefix), *self.call.origins)

    def _convert(self, node: onnx.NodeProto) -> None:
        origins, names = self._origins(node), list(filter(None, node.output))
        if taken := [name for name in names if name in self.tensors or name in self.initializers]:
            raise OfframpError(f"the model is not valid: the tensor {taken[0]!r} is defined twice")
        self.refused.update(names)
        with self.refusals.converting(origins[0]), originating_from(*origins):
            build = self._resolve(node)
            results = build([self._lookup(name) for name in node.input])
            for slot, name in enumerate(node.output):
                if not name:
                    continue
                if slot >= len(results) or (result := results[slot]) is None:
                    raise Unsupported(f"its output {name!r} is not supported")
                if isinstance(result, Value) and not self.call.opaque:
                    set_label(result, self.call.prefix + name)
                self.tensors[name] = result
            self.refused.difference_update(names)
            return
        self._survey_bodies(node)

    def _survey_bodies(self, node: onnx.NodeProto) -> None:
        """Lists what can be told without operands about the nodes inside one that could not be converted."""
        bodies = [
            (self._inner(self.refusals), needed_nodes(graph.node, [port.name for port in graph.output]))
            for graph in subgraphs(node)
        ]
        if function := self._local_function(node):
            bodies.append((self._callee(node, function, self.refusals), needed_nodes(function.node, function.output)))
        for scope, nodes in bodies:
            check_nesting(scope.depth)
            for inner in nodes:
                self.importer.count_node()
                with self.refusals.converting(scope._origins(inner)[0]):
                    scope._resolve(inner)
                scope._survey_bodies(inner)

    def _local_function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        overridden = self.call.opaque or custom.find(domain_of(node.domain), node.op_type)
        return None if overridden else self.importer.functions.get((node.domain, node.op_type, node.overload))

    def _resolve(self, node: onnx.NodeProto) -> Build:
        """How to build a node, found without looking at its operands."""
        node, domain = self._with_call_attributes(node), domain_of(node.domain)
        if not self.call.opaque and (convert := custom.find(domain, node.op_type)):
            return partial(self._apply_custom, convert, node)
        if function := self._local_function(node):
            return partial(self._inline, node, function, False)
        opset = self.opsets.get(domain, 1)
        schema = None if domain else schemas.find_schema(node.op_type, opset)
        if schema:
            if node.op_type in REFUSED:
                raise Unsupported(REFUSED[node.op_type])
            schemas.check_version(schema, opset)
            schemas.check_signature(schema, node)
        if converter := CONVERTERS.get((domain, node.op_type)):
            names = [attribute.name for attribute in node.attribute]
            unread = [name for name in names if name == "node" or name not in converter.signature.parameters]
            if unread and not converter.takes_any_attribute:
                raise Unsupported(f"its attribute {unread[0]!r} is not supported")
            return partial(self._apply, converter, node, opset)
        if schema and schemas.has_body(schema):
            return lambda operands: self._inline(node, schemas.function_body(schema, node, operands), True, operands)
        raise Unsupported(why_unknown(domain, node.op_type))

    def _with_call_attributes(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """Inside a function, an attribute may refer to one of the caller's, and is absent if that one is."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        resolved = onnx.NodeProto()
        resolved.CopyFrom(node)
        del resolved.attribute[:]
        for attribute in node.attribute:
            if source := self.call.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                resolved.attribute.append(source)
                resolved.attribute[-1].name = attribute.name
        return resolved

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return [decoded(item) for item in value]
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self.importer.reader.read(value)
            if isinstance(value, onnx.GraphProto):
                return partial(self._import_subgraph, value, node.op_type != "If")
            return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

        return {attribute.name: decoded(helper.get_attribute_value(attribute)) for attribute in node.attribute}

    def _apply(self, converter: Converter, node: onnx.NodeProto, opset: int, operands: Operands) -> Operands:
        attributes, importer, bounds = self._attributes(node), self.importer, self.importer.bounds
        live_form, has_bodies = LIVE_FORMS.get((domain_of(node.domain), node.op_type)), any(subgraphs(node))
        if "node" in converter.signature.parameters:
            name, types = self._origins(node)[0].name, importer.reader.stored_types
            attributes["node"] = NodeInfo(name, opset, len(node.output), types, importer.notify, bounds)
        if has_bodies:
            bounds.require_fixed(operands, "it cannot take")

        def convert() -> Operands:
            built = live_form and live_form(bounds, *operands, **attributes)
            is_settled = built is not None or has_bodies
            built = converter.convert(*operands, **attributes) if built is None else built
            if is_settled:
                bounds.settle()
            return [built] if isinstance(built, Value | TensorSequence) else list(built)

        with np.errstate(all="ignore"):
            return follow(bounds, convert, operands)

    def _apply_custom(self, convert: custom.Converter, node: onnx.NodeProto, operands: Operands) -> Operands:
        if any(isinstance(operand, TensorSequence) for operand in operands):
            raise Unsupported("a user-defined operator takes tensors, not sequences")
        self.importer.bounds.require_fixed(operands, "a user-defined operator cannot take")
        values = [plain(operand) if isinstance(operand, Value) else None for operand in operands]
        attributes = {name: v.array if isinstance(v, Value) else v for name, v in self._attributes(node).items()}
        results = custom.run(convert, values, attributes)
        if len(results) < len(node.output):
            raise Unsupported(f"it has {len(node.output)} outputs, but its registered converter gave {len(results)}")
        return [computed(result) for result in results]

    def _inner(self, refusals: Refusals) -> Scope:
        return Scope(self.importer, self.opsets, refusals, self.call, self, self.depth + 1)

    def _callee(
        self, node: onnx.NodeProto, function: onnx.FunctionProto, refusals: Refusals, opaque: bool = False
    ) -> Scope:
        given = [*function.attribute_proto, *self._with_call_attributes(node).attribute]
        call = Call(self._origins(node), {attribute.name: attribute for attribute in given}, opaque)
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        return replace(self._inner(refusals), opsets=opsets, call=call, parent=None)

    def _inline(self, node: onnx.NodeProto, function: onnx.FunctionProto, opaque: bool, operands: Operands) -> Operands:
        if len(operands) > len(function.input):
            raise ValueError(f"it has {len(operands)} inputs, but its function takes {len(function.input)}")
        scope = self._callee(node, function, Refusals(), opaque)
        scope.tensors |= dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output, strict=False)]
        results = scope.run(function.node, wanted)
        scope.refusals.raise_if_any()
        return results

    def _import_subgraph(self, graph: onnx.GraphProto, repeats: bool, *arguments: Item) -> list[Item]:
        scope = self._inner(Refusals())
        scope.add_initializers(graph)
        names = [port.name for port in graph.input]
        if not all(port.name for port in graph.output):
            raise ValueError("an output of its body has no name")
        if len(names) < len(arguments) or not set(names[len(arguments) :]) <= set(scope.initializers):
            raise ValueError(f"its body takes {len(names)} inputs, not {len(arguments)}")
        scope.tensors |= dict(zip(names, arguments, strict=False))
        with self.importer.bounds.inside_body():
            results = scope.run(graph.node, [port.name for port in graph.output])
        if repeats:
            self.importer.bounds.require_fixed(results, "its body gives")
        if None in results:  # with nothing listed here, the cause lies in a graph around this one
            raise UnsupportedError(scope.refusals)
        return [result for result in results if result is not None]
