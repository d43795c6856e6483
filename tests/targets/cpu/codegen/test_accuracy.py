"""Our own float32 functions: how close they are, and that every target gives the same bits."""

import numpy as np
import pytest

from offramp.ir import builder as b
from offramp.ir.activation import erf
from support.native import compile_all, trace

# The exact function, and the largest error allowed in units of the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "erf": (erf, 1.5),
    "tanh": (np.tanh, 3),
}
EVERY_EXPONENT = np.arange(0, 2**32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
X = np.concatenate([EVERY_EXPONENT, np.linspace(-110, 110, 50_001), np.linspace(-5, 5, 100_001)], dtype=np.float32)


def build(x):
    rows = b.reshape(b.slice_axis(x, 0, -100_000, None), (100, -1))
    functions = [b.activate(x, name) if name == "tanh" else b.elementwise(name, x) for name in FUNCTIONS]
    return [*functions, b.reduce("sum", rows * rows, 1), b.reduce("mean", rows, 0), b.softmax(rows, 0)]


@pytest.fixture(scope="module")
def results():
    return compile_all([trace(build, X)])[0](X)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bounds(results, name):
    (exact, allowed), got = FUNCTIONS[name], results[list(FUNCTIONS).index(name)]
    with np.errstate(all="ignore"):
        wanted = exact(X.astype(np.float64))
        rounded = wanted.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(abs(got[finite] - wanted[finite]) / np.spacing(abs(rounded[finite]))) <= allowed


def test_the_portable_target_gives_the_same_bits(results):
    for got, wanted in zip(compile_all([trace(build, X)], "portable")[0](X, threads=2), results, strict=True):
        np.testing.assert_array_equal(got, wanted)
