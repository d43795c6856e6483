"""Square roots by Newton's method: a while loop over a tuple, compiled to native code."""

import tempfile
from pathlib import Path

import numpy as np

import offramp

g = offramp.Builder()
a = g.parameter("a", (8,))


def unsettled(state):
    root, steps = state
    return g.any(abs(root * root - a) > 1e-6 * a) & (steps < 100)


def improve(state):
    root, steps = state
    return (root + a / root) / 2, steps + 1


root, steps = g.while_loop(unsettled, improve, (a, 0))

numbers = np.float32([1e-4, 0.25, 1, 2, 3, 10, 144, 1e6])
with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(scratch, "newton")
    offramp.compile(g.build({"root": root, "steps": steps}), bundle, offload=False)
    roots, count = offramp.load(bundle).run({"a": numbers})

np.testing.assert_allclose(roots, np.sqrt(numbers), rtol=1e-6)
assert 5 < count < 100
print(f"{roots} after {count} steps")
