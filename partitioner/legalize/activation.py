"""Rewrites of activations."""

import math

from offramp.ir import Node, Value, apply_all, constant
from offramp.ir.activation import Activation
from offramp.ir.rewrite import clone
from offramp.targets.soc import Limits


def clip_by_arithmetic(node: Node, limits: Limits) -> Value:
    """A clip keeps the bound that the accelerator takes, and the other becomes a maximum or minimum after it."""
    clip = node.attrs["activation"]
    if clip.alpha > 0:
        kept, op, bound = Activation("clip", 0, max(clip.alpha, clip.beta)), "maximum", clip.alpha
    else:
        kept, op, bound = Activation("clip", clip.alpha, math.inf), "minimum", clip.beta
    (clipped,) = clone(node, node.inputs, activation=kept)
    return apply_all(op, [clipped, constant(min(bound, clip.beta), "float32")], {}, node.output.quant)[0]
