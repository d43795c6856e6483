import math

import numpy as np

from offramp.ir.activation import erf


def test_erf_of_float32_matches_the_c_library():
    x = np.concatenate([np.linspace(-6, 6, 20001), np.geomspace(1e-30, 1e30, 601), [np.inf, -np.inf, np.nan]])
    x = x.astype(np.float32)
    np.testing.assert_allclose(erf(x), [math.erf(number) for number in x.tolist()], rtol=3e-7)
    assert erf(np.array(0.5, np.float32)).dtype == np.float32
