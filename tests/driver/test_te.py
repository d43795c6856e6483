import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from offramp import OfframpError, te
from offramp.targets.cpu import standalone

N = te.size("n")


def vector_add(length=N):
    a, b = te.placeholder(length, name="a"), te.placeholder(length, name="b")
    return a, b, te.compute(length, lambda i: a[i] + b[i], name="c")


def matmul(rows, depth, columns):
    a, b, k = te.placeholder((rows, depth), "int32"), te.placeholder((depth, columns), "int32"), te.reduce_axis(depth)
    return a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k) + 1), k


@pytest.fixture(scope="module")
def add():
    return te.build(vector_add(), name="add")


def vectors(length=5):
    return np.arange(length, dtype=np.float32), np.ones(length, np.float32), np.zeros(length, np.float32)


def schedule_at_random(loops, spatial, rng):
    spatial = set(spatial)
    for _ in range(rng.integers(1, 4)):
        axis = loops.axes[rng.integers(len(loops.axes))]
        parts = loops.split(axis, rng.integers(1, 7))
        spatial |= set(parts) if axis in spatial else set()
    loops.reorder(*(loops.axes[position] for position in rng.permutation(len(loops.axes))))
    first, second, *_, before_last, last = loops.axes
    if first in spatial:
        loops.parallel(*[first, second][: 1 + (second in spatial)])
    if before_last.length < 7:
        loops.unroll(before_last)
    if last.length < 7:
        loops.vectorize(last)


@pytest.mark.parametrize("symbolic", [False, True])
def test_any_legal_schedule_gives_the_same_result(symbolic):
    rng, schedule = np.random.default_rng(int(symbolic)), te.Schedule()
    rows, depth, columns = (N, te.size("k"), te.size("m")) if symbolic else (7, 13, 10)
    a, b = te.placeholder((rows, depth), "int32"), te.placeholder((depth, columns), "int32")
    k, products = te.reduce_axis(depth), []
    while len(products) < 24:
        c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k) + 1)
        trial = te.Schedule()
        seed = rng.integers(2**32)
        schedule_at_random(trial[c], c.axes, np.random.default_rng(seed))
        try:
            trial[c].lower()
        except OfframpError:
            continue
        schedule_at_random(schedule[c], c.axes, np.random.default_rng(seed))
        products.append(c)
    products.append(te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k) + 1))
    function = te.build([a, b, *products], schedule)
    for n, inner, m in [(7, 13, 10), *[(1, 1, 1), (3, 0, 2), (0, 4, 4), (12, 60, 41)] * symbolic]:
        x, y = rng.integers(-99, 99, (n, inner), np.int32), rng.integers(-99, 99, (inner, m), np.int32)
        results = np.full((len(products), n, m), 77, np.int32)
        function(x, y, *results, threads=3)
        np.testing.assert_array_equal(results, np.broadcast_to(x @ y + 1, results.shape))


def test_stages_reductions_and_guarded_indices_with_a_symbolic_length():
    x, k = te.placeholder((N, 6), name="x"), te.reduce_axis(6)
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - te.max(x[i, k], axis=k)))
    softmax = te.compute(x.shape, lambda i, j: powers[i, j] / te.sum(powers[i, k], k))
    steps = te.compute(N - 1, lambda i: x[i + 1, 0] - x[i, 0], name="steps")
    shifted = te.compute(N, lambda i: te.where(i == 0, N.astype("float32"), x[i - 1, 5]))
    function = te.build([x, softmax, steps, shifted])
    data = np.random.default_rng(0).standard_normal((9, 6), np.float32)
    results = np.empty_like(data), np.empty(8, np.float32), np.empty(9, np.float32)
    function(data, *results)
    np.testing.assert_allclose(results[0], np.exp(data) / np.exp(data).sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(results[1], np.diff(data[:, 0]))
    np.testing.assert_array_equal(results[2], [9, *data[:-1, 5]])
    assert [argument.shape for argument in function.arguments] == [("n", 6), ("n", 6), ("n - 1",), ("n",)]


def test_an_index_out_of_range_is_an_error():
    table, at = te.placeholder(N), te.placeholder(2, "int32")
    function, out = te.build([table, at, te.compute(2, lambda i: table[at[i]])]), np.zeros(2, np.float32)
    function(np.float32([5, 6, 7]), np.int32([2, 0]), out)
    assert out.tolist() == [7, 5]
    for length, index in ((3, 3), (3, -1), (3, 2**31 - 1), (0, 0)):
        with pytest.raises(OfframpError, match="out of range"):
            function(np.zeros(length, np.float32), np.int32([0, index]), out)


def read_only(array):
    array.flags.writeable = False
    return array


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a, b, c: (a, b), r"takes 3 tensors \(a, b, c\), not 2"),
        (lambda a, b, c: (a, b.astype(float), c), "b must be float32, not float64"),
        (lambda a, b, c: (a[None], b, c), "a must have rank 1, not 2"),
        (lambda a, b, c: (a, b, c[:4]), "axis 0 of c must have length 5, not 4"),
        (lambda a, b, c: (a.tolist(), b, c), "a must be a NumPy array or a DLPack tensor"),
        (lambda a, b, c: (a, b, read_only(c)), "must be writable"),
        (lambda a, b, c: (a, b, Foreign(read_only(c))), "must be writable"),
        (lambda a, b, c: (a, b, a), "a and c overlap"),
    ],
)
def test_arguments_are_checked(add, change, said):
    with pytest.raises(OfframpError, match=said):
        add(*change(*vectors()))


@pytest.mark.parametrize("wrap", [Foreign, OldForeign, lambda x: x[::-1]])
def test_dlpack_and_strided_tensors(add, wrap):
    a, b, c = vectors()
    add(wrap(a), wrap(b), wrap(c))
    assert c.tolist() == [1, 2, 3, 4, 5]


def test_many_threads_call_one_function(add):
    def call(length):
        a, b, c = vectors(length)
        add(a, b, c, threads=2)
        return np.array_equal(c, a + b)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(1, 90_000, 997)))


def test_a_path_that_is_exported_again_loads_as_the_new_function(add, tmp_path):
    x = te.placeholder(5)
    for factor, function in enumerate(
        [add, te.build([x, te.placeholder(5), te.compute(5, lambda i: x[i] * 2 + 1)])], 1
    ):
        function.export_library(tmp_path / "é f.so")
        loaded, (a, b, c) = te.load(tmp_path / "é f.so"), vectors()
        loaded(a, b, c)
        np.testing.assert_array_equal(c, a * factor + 1)
        assert loaded.get_source() == function.get_source()


def test_bad_files_are_refused(add, tmp_path, monkeypatch):
    path = tmp_path / "add.so"
    with pytest.raises(OfframpError, match="cannot read"):
        te.load(path)
    with pytest.raises(OfframpError, match="cannot write"):
        add.export_library(tmp_path / "missing" / "add.so")
    add.export_library(path)
    whole = path.read_bytes()
    for data, said in ((whole[:2000], "cut short"), (b"x" + whole[1:], "checksum"), (whole, "upgrade")):
        path.write_bytes(data)
        monkeypatch.setattr(standalone, "VERSION", 0)
        with pytest.raises(OfframpError, match=said):
            te.load(path)


def test_a_function_for_another_cpu_builds_but_does_not_run():
    function = te.build(vector_add(), target="aarch64" if platform.machine() == "x86_64" else "x86-64-avx2")
    with pytest.raises(OfframpError, match="was built for the target"):
        function(*vectors())


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (lambda s, i, j, k: s.parallel(k), "cannot share the reduction axis k"),
        (lambda s, i, j, k: s.parallel(j), "must be the outermost"),
        (lambda s, i, j, k: s.vectorize(i), "must be the innermost"),
        (lambda s, i, j, k: s.vectorize(k), "split the reduction axis"),
        (lambda s, i, j, k: s.unroll(i), "split i0 by at most"),
        (lambda s, i, j, k: s.split(i, 0), "a factor must be"),
        (lambda s, i, j, k: (s.split(i, 4), s.split(i, 2)), "is not a loop"),
        (lambda s, i, j, k: s.reorder(i, i), "twice"),
        (lambda s, i, j, k: (s.unroll(j), s.vectorize(j)), "both vectorized and unrolled"),
        (lambda s, i, j, k: (s.unroll(j), s.split(j, 2)), "before marking"),
    ],
)
def test_illegal_schedules_are_refused(steps, said):
    (*arguments, k), schedule = matmul(N, 100, 8), te.Schedule()
    with pytest.raises(OfframpError, match=said):
        steps(schedule[arguments[2]], *arguments[2].axes, k)
        te.build(arguments, schedule)


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda x, k: te.compute(4, lambda i: x[i, i]), "takes 1 indices, not 2"),
        (lambda x, k: te.compute(4, lambda i, j: x[i]), "a function of 1 indices"),
        (lambda x, k: te.compute(4, lambda i: x[i] * i), "convert with astype"),
        (lambda x, k: te.compute(4, lambda i: x[i] if i < 2 else 0), "use te.where"),
        (lambda x, k: te.compute(4, lambda i: x[x[i]]), "must be integers"),
        (lambda x, k: te.compute(4, lambda i: x[k]), "outside any reduction"),
        (lambda x, k: te.compute(4, lambda i: x), "needs its indices"),
        (lambda x, k: te.compute(4, lambda i: te.sum(x[i], i)), "two nested loops"),
        (lambda x, k: te.placeholder(N * N), "a symbolic extent"),
        (lambda x, k: te.placeholder(-1), "must lie between"),
        (lambda x, k: te.placeholder(4, "complex64"), "not supported"),
        (lambda x, k: te.placeholder(4, name='"'), "ASCII letters"),
        (lambda x, k: te.build([te.compute(4, lambda i: x[i])]), "must be among the arguments"),
        (lambda x, k: te.build([x]), "no argument is computed"),
        (lambda x, k: te.build([x, te.compute(4, lambda i: i + N)]), "could not decide"),
        (lambda x, k: te.Schedule()[x], "has loops to schedule"),
    ],
)
def test_mistakes_are_named(mistake, said):
    with pytest.raises(OfframpError, match=said):
        mistake(te.placeholder(4), te.reduce_axis(4))
