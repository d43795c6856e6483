import math

import numpy as np
import pytest

from offramp import ir
from offramp.errors import GraphError


@pytest.mark.parametrize(("rounding", "codes"), [("half_even", [8, 10, 10, 12, 12]), ("half_up", [9, 10, 11, 12, 13])])
def test_ties(rounding, codes):
    quant = ir.Quant.of("uint8", 2.0, 10, rounding=rounding)
    assert quant.encode(np.float32([-3, -1, 1, 3, 5])).tolist() == codes


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_encoding_saturates(dtype):
    low, high = ir.Quant.of(dtype, 1).limits
    codes = ir.Quant.of(dtype, 1e-3, 5).encode(np.float32([-math.inf, -1e38, 1e38, math.inf, math.nan]))
    assert (codes.dtype.name, codes.tolist()) == (dtype, [low, low, high, high, low])


def test_scales_along_an_axis():
    quant = ir.Quant.of("int8", [0.5, 2], [1, -1], axis=0)
    assert quant.decode(np.int8([[1, 3], [1, 3]])).tolist() == [[0, 1], [4, 8]]
    assert ir.Quant.of("int8", [0.5], axis=0).axis is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: ir.Quant.of("float32", 1),
        lambda: ir.Quant.of("int8", 0),
        lambda: ir.Quant.of("int8", math.nan),
        lambda: ir.Quant.of("uint8", 1, -1),
        lambda: ir.Quant.of("int8", [1, 2]),
        lambda: ir.TensorType((2, -1)),
        lambda: ir.TensorType((2,), "complex64"),
        lambda: ir.TensorType((2,), "int8", ir.Quant.of("int8", 1)),
        lambda: ir.TensorType((3,), quant=ir.Quant.of("int8", [1, 2], axis=0)),
        lambda: ir.parameter(ir.TensorType((2**20, 2**10))),
        lambda: ir.Window((0, 1)),
        lambda: ir.Activation("swirl"),
    ],
)
def test_impossible_types_are_refused(make):
    with pytest.raises(GraphError):
        make()
