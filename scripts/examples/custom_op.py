"""An ONNX operator that no importer knows, run on the CPU between two offloaded convolutions.

This file is also a plugin: offramp compile model.onnx -o out --plugin custom_op.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import offramp
from offramp import te


@offramp.register_operator("com.example", "Snake")
def snake(g, x, frequency=1.0):
    """x + sin(frequency * x) ** 2 / frequency, as a tensor expression."""

    def define(x):
        def element(n, c, h, w):
            wave = te.sin(x[n, c, h, w] * frequency)
            return x[n, c, h, w] + wave * wave / frequency

        return te.compute(x.shape, element)

    return g.compute(define, x)


MODEL = """
<ir_version: 10, opset_import: ["" : 17, "com.example" : 1]>
snake_net (float[1, 3, 16, 16] image) => (float[1, 4, 12, 12] features) {
    before = Conv(image, first)
    after = com.example.Snake <frequency = 1.5> (before)
    features = Conv(after, second)
}
"""


def convolve(x, weights):
    return np.einsum("nchwij,fcij->nfhw", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3)), weights)


def main():
    rng = np.random.default_rng(0)
    first, second = (0.2 * rng.standard_normal(shape, np.float32) for shape in ((8, 3, 3, 3), (4, 8, 3, 3)))
    image, *samples = rng.standard_normal((17, 1, 3, 16, 16), np.float32)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend([numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")])

    with tempfile.TemporaryDirectory() as scratch:
        path, bundle = Path(scratch, "snake.onnx"), Path(scratch, "snake")
        onnx.save(model, path)
        offramp.compile(path, bundle, calibration=[{"image": sample} for sample in samples], policy="coverage")
        (features,) = offramp.load(bundle).run({"image": image})
        steps = [node["name"] for node in json.loads((bundle / "deploy_graph.json").read_text())["nodes"]]

    before = convolve(image, first)
    wanted = convolve(before + np.sin(1.5 * before) ** 2 / 1.5, second)
    decibels = 10 * np.log10(np.sum(wanted**2) / np.sum((features - wanted) ** 2))
    assert [name for name in steps if name.startswith("tidl_")] == ["tidl_0", "tidl_1"]
    assert decibels > 30
    print(f"two 8-bit subgraphs around Snake, within {decibels:.0f} dB of NumPy")


if __name__ == "__main__":
    main()
