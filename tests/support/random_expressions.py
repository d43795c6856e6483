"""Seeded random tensor expressions."""

import operator

from offramp import te


def formula(rng, depth):
    """Index arithmetic over three indices, which may be expressions or integers."""
    if depth == 0:
        return operator.itemgetter(rng.randrange(3))
    left, right, n = formula(rng, depth - 1), formula(rng, depth - 1), rng.choice([1, 2, 3, 4, 6, 8, 12, 24])
    k, shift = rng.choice([-4, -1, 1, 2, 3, 4, 6, 12]), rng.randrange(-9, 10)
    return rng.choice(
        [
            lambda at: left(at) * k + right(at) + shift,
            lambda at: left(at) // n,
            lambda at: left(at) % n,
            lambda at: left(at) // n * n * k + left(at) % n * k,
            lambda at: left(at) * 2**61 + right(at),
        ]
    )


def random_tensor(rng, inputs):
    """Over matrices of small whole numbers, so that every result is exact in any order of summing."""

    def element(at, depth):
        if depth == 0:
            x, row, column = rng.choice(inputs), formula(rng, 2)(at), formula(rng, 1)(at)
            inside = (row >= 0) & (row < x.shape[0])
            return te.where(inside, x[row, column % x.shape[1]], 1).astype("float32")
        kind = rng.choice([operator.add, operator.sub, operator.mul, te.maximum, te.where, te.sum, te.min])
        if kind in (te.sum, te.min):
            k = te.reduce_axis(rng.randrange(1, 5))
            return kind(element((at[1], k, at[0]), depth - 1), k)
        a, b = element(at, depth - 1), element(at, depth - 1)
        return te.where(a < b, a, -b) if kind is te.where else kind(a, b)

    return te.compute([rng.choice([2, 3, 5, 17]) for _ in range(3)], lambda *at: element(at, rng.randrange(1, 3)))
