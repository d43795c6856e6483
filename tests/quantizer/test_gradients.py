"""Each gradient against a finite difference of the operator itself."""

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.ops import OPS
from offramp.quantizer.graph.network import compute
from offramp.quantizer.statistics.gradients import _RULES, gradient_rule
from offramp.targets.soc.operators import SIMULATED_OPERATORS

WINDOW = ir.Window((3, 2), (2, 1), (1, 2), ((1, 0), (1, 1)))
POOL = ir.Window((3, 3), (2, 2), pads=((1, 1), (0, 1)))


def numbers(*shape):
    return ir.constant(np.random.default_rng(1).standard_normal(shape), "float32")


def live(*shape):
    return ir.parameter(ir.TensorType(shape))


OPERATORS = {
    "conv": lambda x, _: b.conv2d(x, numbers(3, 3, 2, 4), None, WINDOW),
    "grouped conv": lambda x, _: b.conv2d(x, numbers(6, 3, 2, 2), None, WINDOW, 2),
    "depthwise": lambda x, _: b.conv2d(x, numbers(4, 3, 2, 1), None, WINDOW, 4),
    "dense": lambda x, _: b.dense(x, numbers(3, 4)),
    "matmul": lambda x, y: b.matmul(y, b.transpose(x, (0, 1, 3, 2))),
    "max pool": lambda x, _: b.max_pool2d(x, POOL),
    "average pool": lambda x, _: b.avg_pool2d(x, POOL),
    "global pool": lambda x, _: b.avg_pool2d(x, ir.Window((5, 6))),
    "resize": lambda x, _: b.resize2d(x, [0, 0.25, 3.5, 4], [1, 1, 4.75]),
    "softmax": lambda x, _: b.softmax(x),
    "normalize": lambda x, _: b.normalize(x, (1, 2), 0.1),
    "mean": lambda x, _: b.reduce("mean", x, 1, keepdims=True),
    "product": lambda x, y: x * y,
    "silu": lambda x, _: b.activate(x, "silu"),
    "concat": lambda x, y: b.concat([x, b.broadcast(y, x.shape)], 2),
    "sum": lambda x, y: x + y,
    "quotient": lambda x, y: x / (y * y),
    "transpose": lambda x, _: b.transpose(x, (3, 0, 2, 1)),
    "gather": lambda x, _: b.gather(x, ir.constant([[4, 0], [0, -1]], "int64"), 1),
    "masked softmax": lambda x, y: ir.apply("masked_softmax", x, y, axis=3, zeroes_empty_rows=False),
    "grid sample": lambda x, _: ir.apply(
        "grid_sample", x, ir.parameter(ir.TensorType((2, 3, 4, 2))), align_corners=False
    ),
    "scatter": lambda x, _: ir.apply("scatter", x, ir.constant([1], "int64"), live(1, 5, 6, 4), reduction="replace"),
    "scatter add": lambda x, y: ir.apply(
        "scatter_elements", x, ir.constant([[[[3]], [[3]]]], "int64"), live(1, 2, 1, 1), axis=1, reduction="add"
    ),
    "rms": lambda x, _: ir.apply("rms_normalize", x, axes=(3,), epsilon=0.1),
    "pad": lambda x, _: b.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], 3),
    "slice": lambda x, _: b.slice_axis(x, 2, 5, 0, -2),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_gradient(name):
    rng = np.random.default_rng(0)
    node = OPERATORS[name](ir.parameter(ir.TensorType((2, 5, 6, 4))), ir.parameter(ir.TensorType((1, 6, 4)))).node
    operands = [value.array if value.is_constant else rng.standard_normal(value.shape) for value in node.inputs]
    result = compute(node, operands)
    probe = rng.standard_normal(result.shape)
    for slot in (slot for slot, value in enumerate(node.inputs) if not value.is_constant):
        nudge = 1e-6 * rng.standard_normal(operands[slot].shape)
        moved = compute(node, [*operands[:slot], operands[slot] + nudge, *operands[slot + 1 :]])
        predicted = np.sum(gradient_rule(node)(node, operands, result, probe, slot) * nudge)
        assert predicted == pytest.approx(np.sum((moved - result) * probe), rel=2e-3)


def test_every_smooth_operator_of_an_accelerator_has_a_gradient():
    """Without one, the layers before it would be judged at its operands, and not by what they do to the outputs."""
    smooth = {name: OPS[name] for name in OPS.keys() & {*SIMULATED_OPERATORS, "reduce"} if not OPS[name].traits.stepped}
    general = {name for name, op in smooth.items() if op.kind == "elementwise" or op.traits.gains == "moved"}
    assert smooth.keys() - general - _RULES.keys() == {"conv2d_transpose"}  # which is expanded before calibration
