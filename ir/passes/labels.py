"""Names the values that the other passes have left behind a reshape, so that layers can be compared with the source.

After: a value has a label if a labelled value is a reshape of it, and one transpose gives that label's order.
"""

from dataclasses import replace

from offramp.ir.graph import Function, set_label
from offramp.ir.passes.views import View


def label_through_reshapes(function: Function) -> Function:
    for node in reversed(function.nodes):
        if node.op != "reshape" or node.inputs[0].label or not (label := node.output.label) or label.gains:
            continue
        (source,) = node.inputs
        split, order = View.of(node.output.shape).transposed(label.axes).spelling(source.shape)
        if split == source.shape:
            set_label(source, replace(label, axes=order))
    return function
