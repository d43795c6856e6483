"""Rewrites of arithmetic and activations."""

import math

import numpy as np

from offramp.ir import Node, Value, apply, apply_all, constant
from offramp.ir import builder as b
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


def multiply_by_reciprocal(node: Node, limits: Limits) -> Value | None:
    """A division by a constant is a multiplication."""
    if node.op != "div" or node.output.dtype != "float32" or not node.inputs[1].is_constant:
        return None
    with np.errstate(divide="ignore", over="ignore"):
        factors = constant(1 / node.inputs[1].array, "float32")
    return apply_all("mul", [node.inputs[0], factors], node.attrs, node.output.quant)[0]


def rms_as_layer_norm(node: Node, limits: Limits) -> Value | None:
    """Beside its own negative a tensor has a mean of zero, so a layer norm of the two is its RMS norm."""
    if node.op != "rms_normalize" or "normalize" not in (limits.operators or ()):
        return None
    (x,), axis = node.inputs, node.attrs["axes"][-1]
    return b.slice_axis(apply("normalize", b.concat([x, -x], axis), **node.attrs), axis, 0, x.shape[axis])
