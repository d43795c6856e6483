"""An operator that a description can offload says all that the quantizer and the timing model need of it."""

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.ops import OPS
from offramp.ir.ops.registry import UNSTATED
from offramp.ir.traits import copies
from offramp.targets.soc.operators import SIMULATED_OPERATORS

_SPELLINGS = {"argmax": "arg_reduce", "argmin": "arg_reduce", "top_k": "argsort"}
SIMULATED = sorted(
    {"reduce" if name.startswith("reduce_") else _SPELLINGS.get(name, name) for name in SIMULATED_OPERATORS}
)
X = ir.parameter(ir.TensorType((1, 4, 4, 2)))


@pytest.mark.parametrize("name", SIMULATED)
def test_each_simulated_operator_states_its_traits(name):
    assert OPS[name].traits is not UNSTATED


@pytest.mark.parametrize("name", [name for name in SIMULATED if OPS[name].traits.gains == "shared"])
def test_a_shared_gain_passes_through(name):
    attrs = {
        "activation": {"activation": ir.RELU},
        "max_pool2d": {"window": ir.Window((2, 2))},
        "avg_pool2d": {"window": ir.Window((2, 2)), "counted_pads": ((0, 0), (0, 0))},
        "resize2d": {"rows": (0.5,), "columns": (1.0, 2.25)},
    }.get(name, {})
    operands, gains = np.random.default_rng(0).normal(size=(1 if attrs else 2, *X.shape)), np.array([2.0, 0.3])
    formula = OPS[name].evaluate
    np.testing.assert_allclose(formula(*operands * gains, **attrs), formula(*operands, **attrs) * gains)


def test_only_what_keeps_its_operands_elements_copies():
    pads = [(0, 0), (1, 1), (0, 0), (0, 0)]
    assert all(copies(y.node) for y in (b.pad(X, pads), b.resize2d(X, [0, 0], [1]), b.gather(X, [0], 1)))
    assert not any(copies(y.node) for y in (b.pad(X, pads, 1), b.resize2d(X, [0.5], [1]), b.concat([X, X], 1), -X))
