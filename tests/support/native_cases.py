"""Checks generated code against the evaluator, for many small graphs at once."""

import numpy as np

from offramp import ir
from support.native import compile_all, trace

_RELATIVE = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
TRAP_UNDEFINED = ("-fsanitize=undefined", "-fsanitize-trap=undefined")
_ODD_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.0, 100.0, -300.0, 6e4, 1e-4, np.inf, -np.inf, np.nan]


def sample(rng, shape, dtype="float32"):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def edges(dtype):
    """The values of a dtype at which operations tend to go wrong."""
    if dtype == "bool":
        return np.array([False, True])
    if np.dtype(dtype).kind == "f":
        return np.array(_ODD_FLOATS, dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    return np.array([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, high) if n >= low], dtype)


class Cases:
    def __init__(self):
        self._cases = []

    def add(self, name, build, *arrays, exact=False):
        """Integers must always be equal. Unless `exact`, floats may differ by rounding and codes by one."""
        arguments = [array[0] if isinstance(array, tuple) else array for array in arrays]
        self._cases.append((name, trace(build, *arrays), arguments, exact))

    def check(self, target="host", flags=()):
        natives = compile_all([function for _, function, _, _ in self._cases], target, flags)
        failures = []
        for native, (name, function, arguments, exact) in zip(natives, self._cases, strict=True):
            results = zip(
                function.results, native(*arguments, threads=3), ir.evaluate(function, arguments), strict=True
            )
            for slot, (value, got, wanted) in enumerate(results):
                try:
                    _compare(value, got, wanted, exact)
                except AssertionError as error:
                    failures.append(f"{name}, result {slot} ({value.node}): {error}")
        assert not failures, f"{len(failures)} results differ:\n" + "\n".join(failures[:8])


def _compare(value, got, wanted, exact):
    if exact or value.dtype not in _RELATIVE:
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif value.quant:
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), atol=1, rtol=0, strict=True)
    else:
        tolerance = _RELATIVE[value.dtype]
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
