"""Fuses activations and conversions into the nodes that compute their operands.

Both may pass rearrangements and max pools on the way there. A value that anything else needs is left as it is.

After: no fusable activation follows a layer or arithmetic that could evaluate it, and no `convert` rounds a float
result that its producer could have stored as codes.
"""

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value, set_label
from offramp.ir.make import apply, apply_all
from offramp.ir.ops import OPS
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.passes.matching import keeps_storage
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import REARRANGING
from offramp.ir.traits import WEIGHTED

_MAX_STEPS = 8  # how many rearrangements are passed, which keeps the time linear


def fuse_into_producers(function: Function) -> Function:
    return apply_patterns(function, _fuse_activation, _fuse_convert)


def _climb(value: Value, uses: Uses, monotonic: bool) -> tuple[Value, list[Node]]:
    """The value that an elementwise function of `value` can be applied to instead, and the nodes from it to `value`."""
    passable = (*REARRANGING, "max_pool2d") if monotonic else REARRANGING
    steps: list[Node] = []
    while len(steps) < _MAX_STEPS and (step := uses.sole_producer(value, *passable)) and keeps_storage(step):
        if step.op == "max_pool2d" and not _always_reads(step):
            break
        steps.insert(0, step)
        value = step.inputs[0]
    return value, steps


def _always_reads(pool: Node) -> bool:
    return all(pool.attrs["window"].counts(axis, pool.inputs[0].shape[1 + axis]).all() for axis in (0, 1))


def _descend(value: Value, steps: list[Node]) -> Value:
    for step in steps:
        with merging(step):
            value = apply(step.op, value, **step.attrs)
    return value


def _fuse_activation(node: Node, uses: Uses) -> Value | None:
    if node.op != "activation" or not node.attrs["activation"].fusable or node.output.dtype != "float32":
        return None
    activation = node.attrs["activation"]
    source, steps = _climb(node.inputs[0], uses, monotonic=activation.kind == "clip")
    layer = uses.sole_producer(source, *WEIGHTED, *ARITHMETIC)
    if not layer or source.quant or "activation" in layer.attrs:
        return None
    with merging(layer, node):
        (fused,) = apply_all(layer.op, layer.inputs, {**layer.attrs, "activation": activation}, node.output.quant)
    return _descend(fused, steps)


def _fuse_convert(node: Node, uses: Uses) -> Value | None:
    if node.op != "convert" or node.inputs[0].quant or not node.output.quant:
        return None
    source, steps = _climb(node.inputs[0], uses, monotonic=True)
    producer = uses.sole_producer(source)
    if producer and OPS[producer.op].kind != "control" and producer.op != "bitcast":
        with merging(producer, node):
            (stored,) = apply_all(producer.op, producer.inputs, producer.attrs, node.output.quant)
    elif steps:
        stored = b.convert(source, node.output.quant)
    else:
        return None
    return _descend(set_label(stored, source.label) if steps and source.label else stored, steps)
