import shutil

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.deploy.writer import write_bundle
from offramp.ir.types import DTYPES
from support.dlr import dlr_runs
from support.programs import FACTORS, SIZE, Assembler, assert_same, split_feed, split_result


def test_dlr_gives_the_same_outputs(bundle):
    model, tiny = offramp.load(bundle), np.full(SIZE, 1e-40, np.float32)
    feeds = [split_feed(1), split_feed(2), {"x": tiny, "y": tiny}]
    for feed, found in zip(feeds, dlr_runs(bundle, feeds, model.outputs), strict=True):
        assert_same(found, model.run(feed))
    assert_same(model.run(feeds[0]), split_result(feeds[0]))


def test_dlr_keeps_state(summing_bundle):
    feeds = [{"x": np.ones(SIZE, np.float32)}] * 3
    runs = dlr_runs(summing_bundle, feeds, offramp.load(summing_bundle).outputs)
    assert_same([before for (before,) in runs], [FACTORS, FACTORS + 1, FACTORS + 1 + 1])


def test_odd_names_and_every_kind_of_tensor(tmp_path):
    rng, assembler = np.random.default_rng(0), Assembler()
    names = ["a:0", "a/0", "1", "int", "图像 é🙂", 'q"\\n\n\t', "*/ ??/ %s", "n" * 300, "metadata", "cpu_0", "x=y", " "]
    shapes = [(), (3,), (2, 0), (1, 2, 1, 3, 1, 2)] * 3
    feed = {n: rng.integers(0, 2, s).astype(d) for n, s, d in zip(names, shapes, reversed(DTYPES), strict=True)}
    inputs = [assembler.input(name, array.shape, array.dtype.name) for name, array in feed.items()]
    codes = assembler.input("codes", (2,), quant=ir.Quant.of("int8", 0.1, -3))
    assembler.input("unused", (1,))
    feed |= {"codes": np.int8([-128, 127]), "unused": np.float32([1])}
    outputs = dict(zip([*names, "bell\a"], map(assembler.copy, [*inputs, codes]), strict=True))
    write_bundle(assembler.program(outputs), tmp_path)

    model, expected = offramp.load(tmp_path), list(map(np.asarray, feed.values()))[:-1]
    assert [port.name for port in model.outputs] == list(outputs)
    assert (model.outputs[-1].scale, model.outputs[-1].zero_point) == (np.float32(0.1), -3)
    assert_same(model.run(feed), expected)
    assert_same(dlr_runs(tmp_path, [{name: np.asarray(a) for name, a in feed.items()}], model.outputs)[0], expected)


def test_dlr_hears_of_bad_data_and_of_another_compiles_library(bundle, bundle_copy, other_bundle):
    ports, feed = offramp.load(bundle).outputs, split_feed()
    with pytest.raises(RuntimeError, match="the sum is not a number"):
        dlr_runs(bundle, [feed | {"x": feed["x"] * np.nan}], ports)
    shutil.copy(other_bundle / "deploy_lib.so", bundle_copy)
    with pytest.raises(RuntimeError, match="different compiles"):
        dlr_runs(bundle_copy, [feed], ports)
