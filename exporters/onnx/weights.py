"""A layer's weights and bias, in the form that integer kernels take."""

import numpy as np

from offramp import ir
from offramp.ir import Array, Node, Quant, Value

_LARGEST_BIAS = 2**31 - 2**8  # the last int32 that float32 holds
_LEAST_MULTIPLIER = 2.0**-21  # from sums to codes. Below 2 ** -23, a Hexagon v68 loses the filter's whole result.


def integer_operands(node: Node) -> tuple[Value, Value]:
    """The weights, and the bias as int32 in the units of the sum.

    A filter of tiny weights can have so fine a scale that integer kernels lose its bias. It gets a coarser one, and
    what its weights lose by that is far less than a step of its result.
    """
    x, weights, bias = node.inputs
    if not (x.quant and weights.quant and weights.is_constant and bias.is_constant) or weights.quant.axis:
        return weights, bias
    quant, scales = weights.quant, np.array(weights.quant.scales)
    least = _least_units(bias.array, x.quant, node.output.quant) / x.quant.scale
    least = least if quant.axis == 0 else least.max(keepdims=True)
    if (scales < least).any():
        quant = Quant.of(quant.dtype, np.where(scales < least, 1.001 * least, scales), quant.zero_points, 0)
        weights = ir.constant(quant.encode(weights.array), quant=quant)
    units = np.float32(x.quant.scale) * np.array(quant.scales, np.float32)
    return weights, ir.constant(np.rint(bias.array / units.astype(np.float64)), quant=Quant.of("int32", units, 0, 0))


def _least_units(bias: Array, source: Quant, result: Quant | None) -> Array:
    """For each filter, the least real value that one count of its sum may have."""
    step = result.scale * 2.0 ** (result.bits - source.bits) if result and result.bits <= 16 else 0.0
    floor = max(step * _LEAST_MULTIPLIER, float(np.finfo(np.float32).tiny))
    return np.asarray(np.maximum(np.abs(bias, dtype=np.float64) / _LARGEST_BIAS, floor))
