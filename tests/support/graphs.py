"""Small hand-built modules, and a check that a pass keeps their meaning."""

import numpy as np

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.passes import simplify


def tensor(*shape, dtype="float32", quant=None):
    return ir.parameter(ir.TensorType(shape, dtype, quant))


def numbers(*shape):
    """A constant that depends only on its shape."""
    return ir.constant(np.random.default_rng(shape or 0).standard_normal(shape).astype(np.float32))


def conv(x, filters=4, kernel=3, pad=0, groups=1):
    weights = numbers(filters, kernel, kernel, x.shape[3] // groups) * 0.3
    return b.conv2d(x, weights, numbers(filters), ir.Window((kernel, kernel), pads=((pad, pad),) * 2), groups)


def channels_first(layer, x, *arguments, **keywords):
    """`layer` on a map [N, C, H, W], as the ONNX importer spells it."""
    return b.transpose(layer(b.transpose(x, (0, 2, 3, 1)), *arguments, **keywords), (0, 3, 1, 2))


def module_of(params, *results):
    params = params if isinstance(params, list) else [params]
    inputs, outputs = (tuple(f"{stem}{n}" for n in range(len(v))) for stem, v in (("x", params), ("y", results)))
    return ir.Module(ir.Function("main", params, results), inputs, outputs)


def feed_for(module):
    rng = np.random.default_rng(0)

    def sample(type):
        if type.storage.startswith("float"):
            return np.asarray(2 * rng.standard_normal(type.shape), type.storage)
        return np.asarray(rng.integers(0, 100, type.shape), type.storage)

    return {name: sample(value.type) for name, value in module.inputs.items()}


def assert_same_meaning(before, after, feed=None, tolerance=2e-4):
    ir.verify(after)
    assert [value.type for value in after.main.results] == [value.type for value in before.main.results]
    feed = feed or feed_for(before)
    for wanted, found in zip(ir.evaluate_module(before, feed), ir.evaluate_module(after, feed), strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)


def simplified(params, *results):
    """The simplified function, which is checked to compute the same."""
    before = module_of(params, *results)
    after = simplify(before)
    assert_same_meaning(before, after)
    return after.main


def ops(function):
    """Such as "transpose conv2d:clip add"."""
    kinds = (node.attrs.get("activation") for node in function.nodes)
    return " ".join(node.op + (f":{a.kind}" if a else "") for node, a in zip(function.nodes, kinds, strict=True))
