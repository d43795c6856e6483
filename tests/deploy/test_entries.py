"""Several shapes in one bundle, state that is updated in place, and a decoder's tokens."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import offramp
from offramp.deploy.kit.build import build_runner
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.layers import read_dump
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.deploy.writer import write_bundle
from offramp.ir import Function, Module, Quant, TensorType, constant, control, evaluate, parameter
from offramp.ir import builder as b
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.target import find_target
from support.dlr import dlr_runs
from support.programs import assert_same
from support.tools import require

MATRIX = np.random.default_rng(0).integers(-3, 4, (64, 96)).astype(np.float32)
CHECKS = """
#include <assert.h>
#include <stdio.h>
#include "offramp.h"

int main(void) {
    offramp_model *model = offramp_open(".", 1);
    static float x[5 * 64] = {[4 * 64] = 1};
    assert(offramp_shape_count(model) == 2 && !offramp_inputs_of_shape(model, 2));
    offramp_tensor input = *offramp_inputs_of_shape(model, 1);
    offramp_tensor *outputs = offramp_new_outputs_for(model, &input, 1);
    input.data = x;
    assert(offramp_run(model, &input, 1, offramp_new_outputs(model), 1) && !offramp_run(model, &input, 1, outputs, 1));
    printf("%d %g\\n", (int)offramp_valid_length(model, outputs, 0), ((float *)outputs->data)[4 * 96 + 1]);
    input.shape = (int64_t[]){3, 64};
    assert(offramp_run(model, &input, 1, outputs, 1));
    puts(offramp_last_error());
    puts(offramp_build_id(model));
}
"""
LACKED = "the inputs have the shapes 'x' (3, 64), and the bundle was compiled for 'x' (2, 64); or 'x' (5, 64)"


def product(rows):
    x = parameter(TensorType((rows, 64)), "x")
    return Module(Function("main", [x], [b.dense(x, constant(MATRIX.T.copy()))]), ("x",), ("y",))


def rows_of(count):
    return np.random.default_rng(count).integers(-3, 4, (count, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped")
    write_bundle(generate(Module.join([product(2), product(5)]), find_target("host")), folder)
    return folder


def test_a_run_picks_its_entry_by_shape(shaped, tmp_path):
    model = offramp.load(shaped)
    assert model.shapes == [{"x": (2, 64)}, {"x": (5, 64)}]
    for x in map(rows_of, (5, 2, 5)):
        model.dump({"x": x}, dump := tmp_path / str(len(x)))
        found = model.run({"x": x}) + model.run({"x": np.asfortranarray(x)}) + model.submit({"x": x}).result()
        assert_same([*found, model.tap({"x": x})[-1].data, read_dump(dump)[-1].data], [x @ MATRIX] * 5)
    with pytest.raises(offramp.OfframpError) as caught:
        model.run({"x": rows_of(3)})
    assert str(caught.value) == LACKED


def test_c_picks_too_and_dlr_sees_the_first(shaped, tmp_path):
    require(shutil.which("cc"), "a C compiler")
    (tmp_path / "checks.c").write_text(CHECKS)
    link = [shaped / "deploy_lib.so", f"-Wl,-rpath,{shaped}"]
    subprocess.run(["cc", "-Wall", "-Werror", f"-I{RUNTIME_FOLDER}", "checks.c", *link], cwd=tmp_path, check=True)
    shown = subprocess.check_output([tmp_path / "a.out"], cwd=shaped, text=True).splitlines()
    assert shown == [f"5 {MATRIX[0, 1]:g}", LACKED, read_bundle(shaped).build_id]
    build_runner(read_bundle(shaped), tmp_path / "run")
    np.save(tmp_path / "x.npy", rows_of(5))
    subprocess.run(["./run", shaped, "x.npy", "-p", "-o", "."], cwd=tmp_path, check=True)
    assert_same([np.load(tmp_path / "output_0.npy")], [rows_of(5) @ MATRIX])
    assert_same(dlr_runs(shaped, [{"x": rows_of(2)}], read_bundle(shaped).outputs)[0], [rows_of(2) @ MATRIX])


def test_rows_of_a_state_change_in_place_and_a_failed_run_puts_them_back(tmp_path):
    types = {"at": TensorType((3,), "int64"), "rows": TensorType((3, 5)), "pick": TensorType((2,), "int64")}
    (at, rows, pick), cache = (parameter(type, name) for name, type in types.items()), parameter(TensorType((4096, 5)))
    updated = b.scatter(cache, at, rows)
    main = Function("main", [at, rows, pick, cache], [b.gather(updated, pick) * 2, updated])
    state = np.zeros(cache.shape, np.float32)
    program = generate(Module(main, tuple(types), ("picked",), (state,)), find_target("host"))
    assert [one.in_place for one in program.states] == [True] and len(program.weights) < 1000
    write_bundle(program, tmp_path)

    rng, model, good = np.random.default_rng(0), offramp.load(tmp_path), []
    for step in range(90):
        feed = {
            "at": rng.integers(-2, 3, 3),
            "rows": rng.normal(size=(3, 5)).astype("f4"),
            "pick": rng.integers(-2, 3, 2),
        }
        run = model.run if step % 2 else lambda feed: model.submit(feed).result()
        if step % 3 == 1:
            feed[rng.choice(["at", "pick", "pick"])][-1] = 4096
            with pytest.raises(offramp.OfframpError, match="out of range"):
                run(feed)
        else:
            wanted, state = evaluate(main, [*feed.values(), state])
            assert_same(run(feed), [wanted])
            good.append((feed, [wanted]))
    assert_same(dlr_runs(tmp_path, [feed for feed, _ in good], model.outputs)[-1], good[-1][1])


def keyed(rows):
    """Its subgraph rounds and transposes the keys, and multiplies by them. Its state counts the runs."""
    codes, types = Quant.of("int8", 1, 0), [TensorType((rows, 64)), TensorType((96, 64))]
    inner = [parameter(type) for type in types]
    sums = b.matmul(b.convert(inner[0], codes), b.convert(b.transpose(inner[1], (1, 0)), codes))
    x, keys, count = map(parameter, [*types, TensorType((1,))])
    (y,) = control.call(Function("tidl_0", inner, [sums]), [x, keys], "accelerator")
    return Module(
        Function("main", [x, keys, count], [y * 2 + count, count + 1]), ("x", "keys"), ("y",), (np.zeros(1, "f4"),)
    )


def test_a_held_input_is_converted_once_for_as_long_as_that_is_right(tmp_path):
    write_bundle(generate(Module.join([keyed(2), keyed(5)]), find_target("host")), tmp_path)
    model, keys, runs = offramp.load(tmp_path), MATRIX.T.copy(), itertools.count()

    def check(rows, wanted_keys, **given):
        x = rows_of(rows)
        assert_same(model.run({"x": x, **given}), [x @ wanted_keys.T * 2 + next(runs)])

    model.hold({"keys": keys})
    keys[:] = 1  # the model has its own copy
    for rows in (2, 2, 5, 5, 2):
        check(rows, MATRIX.T)
    check(2, keys, keys=keys)
    check(2, MATRIX.T)
    model._defaults["keys"][:] = np.nan  # a run that read them again would fail
    check(2, MATRIX.T)
    model.hold({"keys": -keys})
    check(2, -keys)
    model.hold({})
    with pytest.raises(offramp.OfframpError, match="'keys' is missing"):
        check(2, keys)


def decoder(width):
    """Its logits are a table's rows for all the tokens so far, so each token and its position show."""
    ids, held, cache = (parameter(TensorType(*type)) for type in (((1, width), "int64"), ((1,), "int32"), ((12, 1),)))
    rows = b.gather(constant(np.arange(10, 60, dtype=np.float32)[:, None]), b.reshape(ids, (width,)))
    updated = b.scatter(cache, held + constant(np.arange(width, dtype=np.int32)), rows)
    valid = constant(np.arange(12, dtype=np.int32)) < held + width
    logits = b.reshape(b.where(valid, b.reshape(updated, (12,)), 0.0), (1, 1, 12))
    state = (np.zeros(1, np.int32), np.zeros((12, 1), np.float32))
    return Module(Function("main", [ids, held, cache], [logits, held + width, updated]), ("ids",), ("logits",), state)


def test_a_decoder_takes_any_number_of_tokens_that_fit(tmp_path):
    write_bundle(generate(Module.join([decoder(4), decoder(1)]), find_target("host")), tmp_path, {"context": 12})
    model = offramp.load(tmp_path)

    def read(*ids):
        return [int(x) - 10 for x in model.run({"ids": np.int64([ids])})[0].ravel() if x]

    assert read(1, 2, 3, 4, 5, 6) == [1, 2, 3, 4, 5, 6]
    for ids, cause in (([7] * 7, "holds 6 of 12 tokens, and 7 more"), ([7, 7, 7, 7, 99], "range"), ([], r"\(1, n\)")):
        with pytest.raises(offramp.OfframpError, match=cause):
            read(*ids)
    assert read(8) == [1, 2, 3, 4, 5, 6, 8]
    model.reset()
    assert read(*range(12)) == list(range(12))

    build_runner(read_bundle(tmp_path), tmp_path / "run")
    np.save(tmp_path / "ids.npy", np.int64([[3, 1, 4, 1, 5]]))
    subprocess.run(["./run", ".", "ids.npy", "-o", "out"], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out" / "output_0.npy").ravel()[:6].tolist() == [13, 11, 14, 11, 15, 0]
