"""An outlier reaches only the outputs whose windows hold it, although Winograd's transforms mix a whole patch."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.targets.cpu.tuned import convolutions, winograd

SIZE, CHANNELS = (9, 11), 21  # so that patches hang over the map, and vectors over a pixel's channels


@pytest.mark.parametrize(("method", "pad"), [("winograd F4", 1), ("winograd F2", 2), ("winograd_in_registers F4", 0)])
def test_an_outlier_stays_in_its_windows(tmp_path, monkeypatch, method, pad):
    def candidates(context, layer, tail):
        return [one for one in winograd.candidates(layer, tail, context.target) if one.name.startswith(method)]

    monkeypatch.setattr(convolutions, "candidates", candidates)
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, *SIZE, CHANNELS)))
    weights, bias = (ir.constant(rng.normal(0, 0.07, shape), "float32") for shape in ((20, 3, 3, CHANNELS), 20))
    y = ir.apply("conv2d", x, weights, bias, window=ir.Window((3, 3), pads=((pad, pad),) * 2), groups=1)
    module = ir.Module(ir.Function("main", [x], [y]), ("x",), ("y",))
    offramp.compile(module, tmp_path, offload=False)
    model = offramp.load(tmp_path)
    for row, column in np.ndindex(SIZE):
        for value in (np.nan, np.inf, 1e20, -9999):
            data = rng.standard_normal(x.shape, "float32")
            data[0, row, column, rng.choice([0, CHANNELS - 1, slice(None)])] = value
            (wanted,), (got,) = ir.evaluate_module(module, {"x": data}), model.run({"x": data})
            reads = np.zeros(y.shape, bool)
            reads[0, max(row + pad - 2, 0) : row + pad + 1, max(column + pad - 2, 0) : column + pad + 1] = True
            np.testing.assert_allclose(got[~reads], wanted[~reads], atol=1e-4)
            if np.isfinite(value):
                np.testing.assert_allclose(got[reads], wanted[reads], atol=abs(value) * 1e-5)
            else:
                assert not np.isfinite(got[reads]).any()
