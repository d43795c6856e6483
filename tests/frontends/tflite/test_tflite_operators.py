"""Each stateless builtin on plain tensors, against LiteRT."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import offramp
from support.tflite_models import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Graph, litert, options
from support.tflite_oracle import assert_matches_litert

rng = np.random.default_rng(0)


class Live:
    """An operand that is an input of the model. Any other is a constant."""

    def __init__(self, array):
        self.array = array


def floats(*shape):
    return rng.normal(0, 2, shape).astype(np.float32)


def x(*shape):
    return Live(floats(*shape))


def positive(*shape):
    return Live(np.abs(floats(*shape)) + np.float32(0.1))


def ints(*shape, low=-9, high=10):
    return Live(rng.integers(low, high, shape, np.int32))


def flags(*shape):
    return Live(rng.random(shape) < 0.5)


def steps(kind, padding, strides, dilations=None, **more):
    axes = "dhw"[-len(strides) :]
    fields = {f"stride_{axis}": stride for axis, stride in zip(axes, strides, strict=True)}
    fields |= {f"dilation_{axis}_factor": step for axis, step in zip(axes, dilations or (), strict=False)}
    return options(kind, padding=padding, **fields, **more)


def elementwise_cases():
    signed = "ABS CEIL COS EXP FLOOR NEG ROUND SIGN SIN SQUARE RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LOGISTIC TANH"
    for name in f"{signed} HARD_SWISH ELU ZEROS_LIKE LOG_SOFTMAX".split():
        yield name, [x(3, 7)]
    for name in ("LOG", "SQRT", "RSQRT"):
        yield name, [positive(3, 7)]
    yield "ROUND", [Live([0.5, 1.5, 2.5, -0.5, -1.5])]
    for name in ("ADD", "SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
        yield name, [x(2, 1, 5), x(3, 1)]
        yield name, [ints(4, 5), Live([-4, -1, 2, 3, 7])]
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield name, [ints(6, 4, low=0, high=3), ints(4, low=0, high=3)], None, "bool"
    for activation in (RELU, RELU6, RELU_N1_TO_1):
        yield "ADD", [x(9), x(9)], options("Add", fused_activation_function=activation)
        yield "MUL", [ints(9), ints(9)], options("Mul", fused_activation_function=activation)
    yield "POW", [positive(5), x(5)]
    yield "ATAN2", [x(9), x(9)]
    yield "PRELU", [x(1, 3, 3, 4), floats(1, 1, 4)]
    yield "ADD_N", [x(4), x(4), x(4)]
    yield "LOGICAL_AND", [flags(9), flags(9)]
    yield "LOGICAL_OR", [flags(9), flags(9)]
    yield "LOGICAL_NOT", [flags(9)]
    yield "BITWISE_XOR", [ints(9), ints(9)]
    yield "RIGHT_SHIFT", [ints(9), ints(9, low=0, high=3)]
    yield "LEAKY_RELU", [x(9)], options("LeakyRelu", alpha=0.3)
    yield "GELU", [x(20)], options("Gelu")
    yield "GELU", [x(20)], options("Gelu", approximate=True)
    yield "SELECT", [Live([True, False, True]), x(3, 3), x(3, 3)], None, "float32"
    yield "SELECT_V2", [Live([True, False, True]), x(3, 3), x(3, 1)], None, "float32"
    yield "CAST", [x(9)], None, "int32"
    yield "CAST", [ints(9, low=-1, high=2)], None, "bool"
    yield "BITCAST", [x(9)], None, "int32"
    yield "BUCKETIZE", [Live([-5.0, 0.0, 0.5, 1.0, 9.0])], options("Bucketize", boundaries=[0.0, 1.0]), "int32"
    yield "FAKE_QUANT", [x(40)], options("FakeQuant", min=-1.3, max=2.1, num_bits=5)


def layer_cases():
    for padding, size in itertools.product((SAME, VALID), ((7, 8), (8, 9))):
        conv = steps("Conv2D", padding, (2, 1), (1, 2), fused_activation_function=RELU6)
        yield "CONV_2D", [x(2, *size, 3), floats(4, 3, 2, 3), floats(4)], conv
        depthwise = steps("DepthwiseConv2D", padding, (2, 2), (1, 1), depth_multiplier=2)
        yield "DEPTHWISE_CONV_2D", [x(1, *size, 3), floats(1, 3, 3, 6), floats(6)], depthwise
        pool = steps("Pool2D", padding, (2, 3), filter_height=3, filter_width=4, fused_activation_function=RELU)
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
            yield name, [x(1, *size, 2)], pool
        for kernel in (1, 2, 3, 4):
            small = [-(-(extent - (kernel - 1) * padding) // 2) for extent in size]
            operands = [[1, *size, 2], floats(2, kernel, kernel, 3), x(1, *small, 3), floats(2)]
            yield "TRANSPOSE_CONV", operands, steps("TransposeConv", padding, (2, 2)), "float32", 3
        volume = steps("Conv3D", padding, (2, 1, 2), (1, 2, 1))
        yield "CONV_3D", [x(1, 5, *size, 2), floats(2, 3, 2, 2, 3), floats(3)], volume
        small = [-(-(extent - 2 * padding) // 2) for extent in (5, *size)]
        operands = [[1, 5, *size, 3], floats(3, 3, 3, 3, 2), x(1, *small, 2)]
        yield "CONV_3D_TRANSPOSE", operands, steps("Conv3D", padding, (2, 2, 2), (1, 1, 1)), "float32"
    yield "CONV_2D", [x(1, 4, 4, 6), floats(4, 1, 1, 3), floats(4)], steps("Conv2D", SAME, (1, 1))
    yield "CONV_2D", [x(1, 4, 4, 3), x(4, 2, 2, 3), x(4)], steps("Conv2D", SAME, (1, 1))
    yield "FULLY_CONNECTED", [x(1, 2, 3, 4), floats(5, 12), floats(5)], options("FullyConnected")
    yield "FULLY_CONNECTED", [x(2, 3, 4), floats(5, 4), None], options("FullyConnected", keep_num_dims=True)
    for left, right in itertools.product((False, True), repeat=2):
        yield "BATCH_MATMUL", [x(2, 1, 4, 4), x(3, 4, 4)], options("BatchMatMul", adj_x=left, adj_y=right)
    for mode, size in itertools.product(
        ({}, {"align_corners": True}, {"half_pixel_centers": True}), ((10, 1), (3, 15))
    ):
        yield "RESIZE_BILINEAR", [x(1, 5, 6, 2), size], options("ResizeBilinear", **mode)
        yield "RESIZE_NEAREST_NEIGHBOR", [x(1, 5, 6, 2), size], options("ResizeNearestNeighbor", **mode)


def reduction_cases():
    for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MIN", "REDUCE_MAX"):
        yield name, [x(2, 3, 4), [0, -1, 2]], options("Reducer")
        yield name, [ints(2, 3, 4), 1], options("Reducer", keep_dims=True)
    yield "REDUCE_ANY", [flags(9, 2), [1]], options("Reducer")
    yield "REDUCE_ALL", [flags(9, 2), [1]], options("Reducer")
    yield "ARG_MAX", [ints(5, 9, high=0), -1], options("ArgMax", output_type=2), "int32"
    yield "ARG_MIN", [x(5, 4), [0]], options("ArgMin", output_type=4), "int64"
    yield "TOPK_V2", [ints(3, 12, low=0, high=5), 4], None, ["int32", "int32"]
    yield "SOFTMAX", [x(2, 3, 5)], options("Softmax", beta=0.4)
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        yield "CUMSUM", [x(3, 4), 1], options("Cumsum", exclusive=exclusive, reverse=reverse)
    yield "L2_NORMALIZATION", [Live([[3.0, 4.0], [0.0, 0.0]])], options("L2Norm")
    normalization = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
    yield "LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 7)], normalization


def movement_cases():
    yield "SHAPE", [x(2, 3)], options("Shape", out_type=2), "int32"
    yield "RANK", [x(2, 3)], None, "int32"
    yield "BROADCAST_ARGS", [[3, 1], [2, 1, 4]]
    yield "RANGE", [7, -2, -2]
    yield "RANGE", [0.5, 2.0, 0.25]
    yield "FILL", [[2, 3], x()], None, "float32"
    yield "BROADCAST_TO", [x(3, 1), [2, 3, 4]], None, None, 2
    yield "EXPAND_DIMS", [x(2, 3), -1]
    yield "TRANSPOSE", [x(2, 3, 4), [2, 0, 1]]
    yield "TILE", [x(2, 3), [3, 2]]
    yield "PACK", [x(2, 3), x(2, 3)], options("Pack", values_count=2, axis=-1)
    yield "UNPACK", [x(3, 2, 4)], options("Unpack", num=2, axis=1), ["float32"] * 2
    yield "RESHAPE", [x(2, 6), [-1, 4]]
    yield "RESHAPE", [x(2, 6)], options("Reshape", new_shape=[3, -1])
    yield "RESHAPE", [x(1)], options("Reshape", new_shape=[0])
    yield "SQUEEZE", [x(1, 2, 1)], options("Squeeze")
    yield "SQUEEZE", [x(1, 2, 1)], options("Squeeze", squeeze_dims=[-1])
    yield "CONCATENATION", [x(2, 1), floats(2, 3), x(2, 2)], options("Concatenation", axis=-1)
    yield "SPLIT", [-1, x(2, 6)], options("Split", num_splits=3), ["float32"] * 3
    yield "SPLIT_V", [x(7, 2), [1, -1, 2], 0], options("SplitV", num_splits=3), ["float32"] * 3
    yield "REVERSE_V2", [x(2, 3, 4), [1, 2]]
    yield "PAD", [x(2, 3), [[1, 0], [2, 3]]]
    yield "PADV2", [x(2, 3), [[1, 0], [2, 3]], 1.5]
    yield "PADV2", [x(2, 3), [[1, 0], [2, 3]], x()]
    for mode in (0, 1):
        yield "MIRROR_PAD", [x(3, 4), [[1, 2], [3, 0]]], options("MirrorPad", mode=mode)
    yield "SPACE_TO_DEPTH", [x(2, 4, 6, 3)], options("SpaceToDepth", block_size=2)
    yield "DEPTH_TO_SPACE", [x(2, 2, 3, 8)], options("DepthToSpace", block_size=2)
    yield "SPACE_TO_BATCH_ND", [x(2, 5, 4, 2), [2, 3], [[1, 0], [0, 2]]]
    yield "SPACE_TO_BATCH_ND", [x(1, 5, 2), [3], [[1, 0]]]
    yield "BATCH_TO_SPACE_ND", [x(12, 3, 2, 2), [2, 3], [[1, 0], [0, 2]]]
    yield "DILATE", [x(3, 4), [1, 3], 0.5]
    yield "MATRIX_DIAG", [x(2, 3)]
    yield "MATRIX_SET_DIAG", [x(2, 3, 4), x(2, 3)]
    yield "MATRIX_SET_DIAG", [x(2, 4, 3), x(2, 3)]
    yield "SLICE", [x(4, 5), [1, 2], [2, -1]]
    yield "SLICE", [x(4, 5), Live([1, 2]), [2, 3]]
    yield "STRIDED_SLICE", [x(9, 5), [2, -4], [3, 2], [1, 1]], options("StridedSlice", offset=True)
    yield "STRIDED_SLICE", [x(4, 5), Live([-2]), [0], [1]], options("StridedSlice", shrink_axis_mask=1)
    for start in ([1, 0, 2], [9, 9, -1]):
        yield "DYNAMIC_UPDATE_SLICE", [x(4, 3, 5), x(2, 3, 2), Live(start)]
    yield "DYNAMIC_UPDATE_SLICE", [x(4, 3, 5), x(4, 1, 5), Live([0, 2, 0])]


def indexing_cases():
    yield "GATHER", [x(3, 4, 2), ints(2, 2, low=0, high=4)], options("Gather", axis=-2)
    for axis in (1, 2):
        yield "GATHER", [x(2, 3, 4, 2), ints(2, 5, low=0, high=3)], options("Gather", axis=axis, batch_dims=-1)
    yield "GATHER_ND", [x(3, 4, 2), ints(5, 2, low=0, high=3)]
    yield "EMBEDDING_LOOKUP", [ints(4, low=0, high=6), floats(6, 3)], None, "float32"
    yield "REVERSE_SEQUENCE", [x(4, 2, 3), Live([3, 1])], options("ReverseSequence", seq_dim=0, batch_dim=1)
    for axis in (-1, 0):
        yield "ONE_HOT", [Live([0, 2, -1, 7]), 3, 2.0, -1.0], options("OneHot", axis=axis), "float32"
    yield "SCATTER_ND", [Live([[1], [3], [1]]), x(3, 2), [4, 2]], None, "float32"
    yield "SPARSE_TO_DENSE", [Live([[0, 1], [2, 0]]), [3, 2], x(2), 7.0], options("SparseToDense"), "float32"
    yield "SEGMENT_SUM", [x(4, 2), [0, 0, 1, 2]]
    for kind in ("SUM", "PROD", "MIN", "MAX"):
        yield f"UNSORTED_SEGMENT_{kind}", [x(4, 2), Live([2, -1, 0, 2]), 4]


CASES = [*elementwise_cases(), *layer_cases(), *reduction_cases(), *movement_cases(), *indexing_cases()]
KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


def add(graph, type, operands, table=None, out=None, version=1):
    operands = [graph.input(operand.array) if isinstance(operand, Live) else operand for operand in operands]
    outputs = graph.op(type, operands, table, out, version)
    return outputs if isinstance(outputs, list) else [outputs]


def check(*case):
    graph = Graph()
    assert_matches_litert(graph.finish(*add(graph, *case)), [graph.feed], resolver=KERNELS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_operator(case):
    check(*case)


def test_one_case_of_each_operator_in_a_bundle(tmp_path):
    graph = Graph()
    data = graph.finish(*(y for case in {case[0]: case for case in CASES}.values() for y in add(graph, *case)))
    (tmp_path / "model.tflite").write_bytes(data)
    offramp.compile(tmp_path / "model.tflite", tmp_path / "bundle", offload=False)
    (expected,) = litert(data, [graph.feed], KERNELS)
    for actual, wanted in zip(offramp.load(tmp_path / "bundle").run(graph.feed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([..., None, 0, -1, 2]) | st.slices(4), min_size=1, max_size=4))
def test_strided_slice_follows_its_masks(index):
    source = floats(4, 3, 5, 4)
    assume(index.count(...) <= 1 and index.count(None) <= 1 and source[tuple(index)].size)
    parts = [
        part if isinstance(part, slice) else slice(part, 0) if isinstance(part, int) else slice(0, 0) for part in index
    ]
    masks = {
        "begin_mask": [part.start is None for part in parts],
        "end_mask": [part.stop is None for part in parts],
        "ellipsis_mask": [part is ... for part in index],
        "new_axis_mask": [part is None for part in index],
        "shrink_axis_mask": [isinstance(part, int) for part in index],
    }
    table = options(
        "StridedSlice", **{name: sum(bit << at for at, bit in enumerate(bits)) for name, bits in masks.items()}
    )
    bounds = zip(*((part.start or 0, part.stop or 0, part.step or 1) for part in parts), strict=True)
    check("STRIDED_SLICE", [Live(source), *bounds], table)


@pytest.mark.parametrize("lengths", [(1, 16), (4, 8), (2, 32)])
def test_a_spectrum_is_rearranged_and_then_made_real(lengths):
    graph = Graph()
    spectrum = graph.op("RFFT2D", [graph.input(floats(2, 3, 12)), lengths], out="complex64")
    flat = graph.op("RESHAPE", [spectrum, [2, -1]])
    outputs = [graph.op(name, [flat], out="float32") for name in ("COMPLEX_ABS", "REAL", "IMAG")]
    assert_matches_litert(graph.finish(*outputs), [graph.feed])


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, (10, 8)), (1, 3, (10, 8)), (2, 3, (11, 9))])
def test_mediapipes_transposed_convolution(padding, kernel, size):
    graph = Graph()
    operands = [graph.input(floats(1, 5, 4, 3)), floats(2, kernel, kernel, 3), floats(2)]
    result = graph.tensor("float32", (1, *size, 2))
    graph.op("Convolution2DTransposeBias", operands, struct.pack("<3i", padding, 2, 2), result)
    assert_matches_litert(graph.finish(result), [graph.feed], resolver="AUTO")
