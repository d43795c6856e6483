import numpy as np

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.types import DTYPES
from support.native import compile_all, trace
from support.native_cases import edges


def test_short_and_long_lines_of_every_dtype_sort_as_numpy_does():
    rng, cases = np.random.default_rng(0), []
    for dtype in DTYPES:
        keys = np.concatenate([edges(dtype), (rng.normal(size=40) * 100).astype(int).astype(dtype)]).astype(dtype)
        x = rng.choice(keys, (40, 300))
        cases.append(
            (trace(lambda x: [b.argsort(x, 0, len(cases) % 2 == 0), b.argsort(x, 1, len(cases) % 3 == 0)], x), x)
        )
    for native, (function, x) in zip(compile_all([function for function, _ in cases]), cases, strict=True):
        for got, wanted in zip(native(x), ir.evaluate(function, [x]), strict=True):
            np.testing.assert_array_equal(got, wanted, str(x.dtype))
