"""What the ONNX standard says about an operator: its signature, and for many a definition in simpler operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from offramp.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, Item
from offramp.ir import Value
from offramp.ir.refusals import Unsupported


@functools.cache
def find_schema(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, min(max(opset, 0), defs.onnx_opset_version()))
    except defs.SchemaError:
        return None


def check_version(schema: defs.OpSchema, opset: int) -> None:
    """A model outside the supported opsets is still taken where its operators mean the same as inside them."""
    nearest = find_schema(schema.name, min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
    if opset > defs.onnx_opset_version() or nearest is None or nearest.since_version != schema.since_version:
        raise Unsupported(
            f"its opset {opset} is outside {OLDEST_OPSET} to {NEWEST_OPSET}; "
            "export the model again, or convert it with onnx.version_converter"
        )


def check_signature(schema: defs.OpSchema, node: onnx.NodeProto) -> None:
    declared = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in declared:
            raise Unsupported(f"its attribute {attribute.name!r} is not one that this opset defines")
        wanted: Any = declared[attribute.name].type
        if attribute.type != wanted.value:
            raise ValueError(f"its attribute {attribute.name!r} must be of type {wanted.name}")
    given = {attribute.name for attribute in node.attribute}
    if missing := [name for name, attribute in declared.items() if attribute.required and name not in given]:
        raise ValueError(f"it lacks the attribute {missing[0]!r}")
    for formal, name in zip(schema.inputs, [*node.input, *[""] * len(schema.inputs)], strict=False):
        if formal.option == formal.option.Single and not name:
            raise ValueError(f"it lacks the input {formal.name}")
    for what, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise ValueError(f"it cannot have {count} {what}")


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def function_body(schema: defs.OpSchema, node: onnx.NodeProto, operands: Sequence[Item | None]) -> onnx.FunctionProto:
    """The standard's definition of this node, with the defaults of its attributes."""
    native: Any = schema  # the binding's type stubs lack these members
    if native.has_context_dependent_function:
        types = [_type_of(operand).SerializeToString() for operand in operands]
        version = max(native.context_dependent_function_opset_versions)
        try:
            serialized = native.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(str(error)) from error
    else:
        serialized = native.get_function_with_opset_version(max(native.function_opset_versions))
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(serialized)
    if not body.node:
        raise ValueError("its attributes and operands do not fit together")
    body.attribute_proto.extend(item.default_value for item in schema.attributes.values() if item.default_value.type)
    return body


def _type_of(operand: Item | None) -> onnx.TypeProto:
    if not isinstance(operand, Value):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype)), operand.shape)
