"""Index simplification against Python's own integers."""

import random

import numpy as np
import pytest

from offramp.ir.te import affine, language
from offramp.ir.te.algebra import axes_over
from offramp.ir.te.interpreter import interpret
from support.random_expressions import formula


@pytest.mark.parametrize("seed", range(8))
def test_simplified_indices_keep_their_values_and_stay_in_their_bounds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        shape, at = [rng.choice([1, 2, 3, 4, 6]) for _ in range(3)], formula(rng, rng.randrange(1, 5))
        tensor, wanted = language.compute(shape, lambda *axes, at=at: at(axes)), at(np.indices(shape))
        np.testing.assert_array_equal(interpret(tensor), wanted)
        assert tensor.assignments[0].value.low <= wanted.min() <= wanted.max() <= tensor.assignments[0].value.high


@pytest.mark.parametrize("other", [(120,), (6, 20), (5, 3, 8), (2, 1, 2, 30), (3, 2, 5, 4)])
def test_a_reshape_and_its_inverse_cancel(other):
    offset = affine.ravel(axes_over((4, 5, 6)), (4, 5, 6))
    assert affine.ravel(affine.unravel(offset, other), other) is offset
