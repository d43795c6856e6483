"""The eigenvalues of a symmetric matrix, by 200 steps of the QR algorithm in one bundle."""

import tempfile
from pathlib import Path

import numpy as np

import offramp

SIZE, STEPS = 10, 200

g = offramp.Builder()


def step(state):
    done, matrix = state
    q, r = g.qr(matrix)
    return done + 1, r @ q


_, settled = g.while_loop(lambda state: state[0] < STEPS, step, (0, g.parameter("matrix", (SIZE, SIZE))))
diagonal = g.sum(settled * np.eye(SIZE), axis=1)

# Without shifts, the algorithm converges as fast as the eigenvalues differ in size. Those of X X' differ well.
x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
matrix = x @ x.T
with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(scratch, "eigenvalues")
    offramp.compile(g.build({"eigenvalues": diagonal}), bundle, offload=False)
    (eigenvalues,) = offramp.load(bundle).run({"matrix": matrix})

np.testing.assert_allclose(np.sort(eigenvalues), np.linalg.eigvalsh(matrix), atol=1e-3)
print(np.sort(eigenvalues))
