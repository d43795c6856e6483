"""Moves reshapes after elementwise operators, so that these meet the layer before them, as around a 1-D convolution.

After: no elementwise operator reads only reshapes that change the rank of one shape and keep its channels.
"""

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.passes.matching import moving_producer, unwrapping
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.rewrite import clone
from offramp.ir.traits import WEIGHTED


def sink_reshapes(function: Function) -> Function:
    return apply_patterns(function, _sink)


def _sink(node: Node, uses: Uses) -> Value | None:
    if OPS[node.op].kind != "elementwise" or unwrapping(node.output):
        return None
    shape = node.output.shape
    live = [value for value in node.inputs if not value.is_constant]
    reshapes = [found for value in live if value.shape == shape and (found := moving_producer(value, "reshape"))]
    if len(reshapes) < len(live) or len({reshape.inputs[0].shape for reshape in reshapes}) > 1:
        return None
    source = reshapes[0].inputs[0]
    if not source.node or source.rank == len(shape):
        return None
    keeps_channels = source.shape[-1:] == shape[-1:]
    if not keeps_channels and not uses.sole_producer(source, *WEIGHTED):
        return None
    constants = [value for value in node.inputs if value.is_constant and value.size > 1]
    if any(not keeps_channels or value.size != value.shape[-1] for value in constants):
        return None
    sources = {reshape.output: reshape.inputs[0] for reshape in reshapes}
    (result,) = clone(node, [sources.get(x) or b.reshape(x, (x.size,) if x.size > 1 else ()) for x in node.inputs])
    with merging(*reshapes):
        return b.reshape(result, shape)
