"""ONNX Runtime's operators on weights of a few bits with a scale for each block. The weights stay as codes."""

from offramp.frontends.onnx.ops.quantized import dequantize
from offramp.frontends.onnx.registry import MICROSOFT, NodeInfo, converts
from offramp.frontends.onnx.tensors import NARROW_INTEGERS
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.passes.small_weights import as_dynamic
from offramp.ir.refusals import Unsupported

_ALLOWS_INT8 = 4  # the `accuracy_level` at which the input may be rounded


def _unpacked(packed: Value, bits: int, count: int) -> Value:
    """The first `count` codes of each row of bytes. The lowest bits come first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"codes of {bits} bits are not supported, only of 2, 4 and 8")
    codes = b.elementwise("shift_right", b.expand_dims(packed, -1), range(0, 8, bits)) & (2**bits - 1)
    return b.slice_axis(b.reshape(codes, (*packed.shape[:-1], -1)), -1, 0, count)


@converts("MatMulNBits", domain=MICROSOFT, note="no `g_idx`")
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise Unsupported("its weights are packed for a GPU's kernels; quantize the model again without prepacking")
    if groups is not None:
        raise Unsupported("g_idx is not supported; quantize the model again without reordering its channels")
    blocks, codes = -(-K // block_size), _unpacked(b.reshape(packed, (N, -1)), bits, K)
    if zeros is None:
        zeros = constant(2 ** (bits - 1))
    else:
        zeros = b.reshape(zeros, (N, -1))
        zeros = _unpacked(zeros, bits, blocks) if zeros.dtype == "uint8" else zeros
    weights = dequantize(codes, b.reshape(scales, (N, blocks)), zeros, 1, block_size)
    return b.dense(x, as_dynamic(weights) if accuracy_level == _ALLOWS_INT8 else weights, bias)


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    codes: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    node: NodeInfo,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Bytes hold several codes each, and have their zero point in the middle. The 4-bit types have it at 0."""
    if codes.dtype == "uint8" and node.stored_types.get(codes) not in NARROW_INTEGERS:
        codes = _unpacked(codes, bits, codes.shape[-1] * 8 // max(bits, 1))
        zeros = constant(2 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
    return b.gather(dequantize(codes, scales, zeros, quantize_axis, block_size), indices, gather_axis)
