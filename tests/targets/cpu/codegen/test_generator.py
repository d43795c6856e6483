"""Whole functions: fusion, aliases, calls and control flow."""

import numpy as np
import pytest

from offramp import ir
from offramp.errors import OfframpError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.loops import scan
from offramp.targets.cpu.codegen import generate, generator
from offramp.targets.cpu.target import find_target
from support.native import compile_all, trace
from support.native_cases import Cases, sample
from support.random_graphs import random_feed, random_module

X = sample(np.random.default_rng(0), (4, 6))


@pytest.fixture(autouse=True)
def no_tuned_kernels(monkeypatch):
    monkeypatch.setattr(generator, "tuned_kernels", lambda *_: [])


def program_of(build, *arrays):
    function = trace(build, *arrays)
    names = [tuple(f"secret{n}" for n in range(len(values))) for values in (function.params, function.results)]
    return generate(ir.Module(function, *names), find_target("host"))


def rearrange(rng, x, earlier):
    """One random step that moves elements, or combines them exactly."""
    axis, size = int(rng.integers(x.rank)), x.size
    match rng.integers(9):
        case 0:
            return b.transpose(x, rng.permutation(x.rank))
        case 1 | 2:
            first = rng.choice([n for n in range(1, size + 1) if size % n == 0])
            second = rng.choice([n for n in range(1, size + 1) if size // first % n == 0])
            return b.reshape(x, (first, second, -1) if rng.integers(2) else (first, -1))
        case 3:
            return b.slice_axis(x, axis, int(rng.integers(x.shape[axis])), None, int(rng.choice([1, 2, -1, -3])))
        case 4 if size < 500:
            return b.pad(x, rng.integers(0, 2, (x.rank, 2)), 5)
        case 5 if size < 500:
            return b.concat([x * 3, b.slice_axis(x, axis, 0, 1), -x][: rng.integers(2, 4)], axis)
        case 6 if size > 20:
            return b.reduce(str(rng.choice(["sum", "max"])), x, axis, keepdims=True)
        case 7 if size < 500 and x.rank < 5:
            return b.broadcast(b.expand_dims(x, axis), (*x.shape[:axis], 3, *x.shape[axis:]))
    alike = [y for y in earlier if y.size == size]
    return x * sample(rng, x.shape[axis:], "int32") + b.reshape(alike[rng.integers(len(alike))], x.shape)


def random_chain(seed):
    rng = np.random.default_rng(seed)

    def build(x):
        values = [x]
        for _ in range(rng.integers(2, 10)):
            values.append(rearrange(rng, values[-1], values))
        return values[-1]

    return build, sample(rng, rng.choice([1, 2, 3, 4, 6, 10], 3), "int32")


def test_random_chains_of_movement():
    cases = Cases()
    for seed in range(80):
        cases.add(f"seed {seed}", *random_chain(seed))
    cases.check()


def test_random_networks():
    modules = [random_module(seed) for seed in range(8)]
    for seed, (module, native) in enumerate(zip(modules, compile_all(modules), strict=True)):
        feed = random_feed(module, seed)
        for got, wanted in zip(native(*feed.values()), ir.evaluate_module(module, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, err_msg=f"seed {seed}")


def test_large_tensors_are_shared_among_threads():
    cases, rng = Cases(), np.random.default_rng(1)
    builds = {
        "planes": lambda x: b.transpose(x, (1, 2, 0)) * 2,
        "transposed": lambda x: b.transpose(x, (0, 2, 1)),
        "flat": lambda x: x * x + 1,
        "per plane": lambda x: x * np.int32([[[1]], [[2]], [[3]]]),
        "joined": lambda x: b.concat([x, -x], 2) + 1,
        "rows": lambda x: b.reduce("sum", x, 2),
        "columns": lambda x: b.reduce("min", x, 1),
    }
    x = sample(rng, (3, 211, 173), "int32")
    for name, build in builds.items():
        cases.add(name, build, x)
        assert "ofr_share" in "".join(program_of(build, x).sources.values()), name
        assert "ofr_share" not in "".join(program_of(build, x[:, :9, :9]).sources.values()), name
    cases.check()


def test_a_chain_is_one_kernel_without_divisions_or_branches():
    def build(x):
        shuffled = b.reshape(b.transpose(b.reshape(x * b.activate(x, "sigmoid"), (4, 2, 3)), (0, 2, 1)), (24,))
        return b.reshape(b.pad(b.reshape(shuffled, (4, 6)), [(1, 1), (0, 2)]) + 1, (-1,))

    program = program_of(build, X)
    (routine,), text = program.entries[0].routines, "".join(program.sources.values())
    assert routine.scratch_bytes == 0
    assert not any(word in text for word in ("uint64_t", "floordiv", "ofr_mod", "if (", "secret"))


def test_every_result_has_memory_of_its_own():
    def build(x):
        y = x + 1
        return [b.reshape(y, (24,)), y, y, x, b.bitcast(x, "int32"), ir.constant(X), b.slice_axis(x, 0, 0, 0), y * y]

    program, cases = program_of(build, X), Cases()
    written = [value for routine in program.entries[0].routines for value in routine.outputs]
    assert set(program.entries[0].results) == set(written) and len(written) == 8
    assert [value.type for value in program.entries[0].results] == [
        value.type for value in program.entries[0].module.main.results
    ]
    assert not any(value.is_constant for routine in program.entries[0].routines for value in routine.inputs)
    cases.add("results", build, X, exact=True)
    cases.check()


def test_a_subgraph_is_one_routine_that_reports_its_steps_and_shares_its_code():
    def layers(x, weights):
        for _ in range(20):
            x = b.matmul(x, weights)
        return [x, weights]

    square = np.eye(6, dtype=np.float32)[::-1] * 2
    inner = trace(layers, X, square)
    inner.name = "tidl_3"
    function = trace(lambda x: control.call(inner, [-x, ir.constant(square)], "accelerator"), X)
    (native,), seen = compile_all([function]), []
    results = native(X, observe=lambda step, arrays: seen.append(arrays[0]))
    assert [(r.name, r.device, len(r.steps)) for r in native.routines] == [
        ("fused_neg_0", "cpu", 1),
        ("tidl_3", "accelerator", 21),
    ]
    assert native.routines[1].scratch_bytes == 2 * 128
    np.testing.assert_array_equal(seen[2], -X @ square @ square)
    np.testing.assert_array_equal(results[0], -X * 2**20)
    np.testing.assert_array_equal(results[1], square)
    assert "".join(program_of(layers, X, square).sources.values()).count("static int") == 1


def test_kernels_that_differ_only_in_their_weights_share_their_code():
    program = program_of(lambda x: [x * float(n) + X for n in range(2, 9)], X)
    assert (
        len(program.entries[0].routines) == 7 and len({routine.symbol for routine in program.entries[0].routines}) == 1
    )


def test_routines_with_equal_weights_read_them_from_one_place():
    big = np.arange(6 * 512, dtype=np.float32).reshape(6, 512)
    program = program_of(lambda x: [b.matmul(x, ir.constant(big)), b.matmul(-x, ir.constant(big.copy()))], X)
    readers = [routine for routine in program.entries[0].routines if routine.weight_bytes >= big.nbytes]
    assert len(readers) == 2 and len(program.weights) < 1.5 * big.nbytes


def test_a_long_concatenation_is_cut_into_its_parts():
    cases = Cases()
    cases.add("parts", lambda x: b.concat([b.slice_axis(x, 1, n % 6, None) for n in range(150)], 1), X, exact=True)
    cases.check()


def test_branches_and_loops():
    def build(x, trips):
        def body(i, a, c, kept):
            (a,) = control.cond(b.equal(i % 2, 0), lambda: [b.matmul(a, np_eye) + x], lambda: [a])
            (a,) = control.while_loop(lambda y: b.reduce("max", y) > 2, lambda y: [y / 2], [a])
            return [i + 1, c, a, kept]

        np_eye = ir.constant(np.eye(6, dtype=np.float32))
        return control.while_loop(lambda i, *_: i < trips, body, [ir.constant(0, "int64"), x, -x, x])

    function = trace(build, X, np.array(0))
    (native,) = compile_all([function])
    for trips in map(np.array, range(6)):
        for got, wanted in zip(native(X, trips), ir.evaluate(function, [X, trips]), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_a_scan_keeps_no_second_copy_of_its_stack():
    def build(x):
        state, stacks = scan(lambda i, state: ([state[0] + b.gather(x, i)], state), [b.gather(x, 0)], 200)
        return [*state, *stacks]

    x, cases = np.tile(X, (50, 1)), Cases()
    assert max(routine.scratch_bytes for routine in program_of(build, x).entries[0].routines) < x.nbytes / 4
    cases.add("scan", build, x, exact=True)
    cases.check()


def test_a_bad_index_ends_a_loop():
    def build(x):
        return control.while_loop(lambda i: b.gather(x, i) < 99, lambda i: [i + 1], [ir.constant(0, "int64")])

    with pytest.raises(OfframpError, match="out of range"):
        compile_all([trace(build, X[0])])[0](X[0])


def test_a_deep_graph_needs_no_deep_recursion():
    def build(x):
        for _ in range(1000):
            x = b.transpose(x + x * 3, (1, 0))
        return x

    cases = Cases()
    cases.add("deep", build, np.arange(9, dtype=np.int64).reshape(3, 3) % 2 * 2**3 + 1)
    cases.check()
