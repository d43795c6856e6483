"""Plans the kernels that have little to choose: sums, tables, pools and softmax. None leaves a layer to the others."""

import numpy as np

from offramp.ir import TensorType
from offramp.targets.cpu.cortex_m.assembly import Primitive
from offramp.targets.cpu.cortex_m.primitives import Codes, Primitives, is_bytes
from offramp.targets.cpu.cortex_m.streams import Spans, Stream, lead_of, window_reads, window_shape
from offramp.targets.layers.arithmetic import exp2_factors, f32
from offramp.targets.layers.definitions import Elementwise, Pool, Softmax, Table

_ELEMENTS = 16  # in an item of mcu_elementwise.h


def _elementwise(type: TensorType, apply: Primitive, table: bytes = b"") -> Stream:
    shape, spans = {"count": type.size, "has_table": bool(table), "apply": apply}, Spans.even(type.size, _ELEMENTS)
    return Stream("elementwise", shape, spans, spans, 0, table, 2 * _ELEMENTS if type.size % _ELEMENTS else 0)


def plan_sum(layer: Elementwise, primitives: Primitives) -> Stream | None:
    output, affine = layer.output, layer.affine
    if not affine or not all(is_bytes(type) and type.size == output.type.size for type in layer.inputs):
        return None
    codes = Codes.of(output, 0, 255 * (abs(affine[0]) + abs(affine[1])) + abs(affine[2]))
    left, right = (type.storage == "int8" for type in layer.inputs)
    return _elementwise(output.type, primitives.add((left, right), affine, codes)) if codes else None


def plan_table(layer: Table, primitives: Primitives) -> Stream | None:
    fits = is_bytes(layer.input) and layer.entries.itemsize == 1
    return _elementwise(layer.input, primitives.look_up(), layer.by_byte.tobytes()) if fits else None


def plan_pool(layer: Pool) -> Stream | None:
    source, output, window, mean = layer.input, layer.output, layer.window, layer.mean
    if not source.quant or not is_bytes(source) or not output.rounds_first:
        return None
    shape, weights = {"window": window_shape(window, source), "is_signed": source.storage == "int8"}, b""
    if mean:
        rows, columns = (window.counts(axis, source.shape[1 + axis], layer.counted_pads) for axis in (0, 1))
        fewest, (low, high) = int(rows.min() * columns.min()), output.bounds
        if not fewest:
            return None
        after = output.zero_point * (mean.rounding == "rounds_first")
        shape |= {"averages": True, "fewest": fewest, "zero_point": source.quant.zero_point, "added_after": after}
        shape |= {"added_per_cell": output.zero_point * (mean.rounding == "ties_away"), "low": low - after}
        shape |= {"added_before": output.offset * (mean.rounding == "plain"), "high": high - after}
        multipliers = mean.multiplier(np.arange(fewest, rows.max() * columns.max() + 1))
        weights = np.concatenate([rows, columns]).astype("<i4").tobytes() + multipliers.astype("<f4").tobytes()
    elif source.quant != output.type.quant or output.bounds != source.quant.limits:
        return None
    reads, writes = window_reads(window, source.shape), Spans.even(output.type.size, source.shape[3])
    return Stream("pool", shape, reads, writes, lead_of(reads, writes), weights)


def plan_softmax(layer: Softmax) -> Stream | None:
    source, output, bits = layer.input, layer.output, layer.half_bits
    stores_floats = not output.type.quant and not output.activation
    if layer.mask or not is_bytes(source) or not (stores_floats or output.rounds_first):
        return None
    exponents = np.maximum(-np.arange(256, dtype=f32) * layer.factor, -127 - 2 * bits)
    powers, count = np.multiply(*exp2_factors(exponents, 2 * bits)), source.shape[-1]
    shape = {
        "count": count,
        "is_signed": source.storage == "int8",
        "half_bits": bits,
        "multiplier": float(output.multiplier(1)),
        "stores_floats": stores_floats,
        "offset": output.offset,
        "low": output.bounds[0],
        "high": output.bounds[1],
    }
    reads, writes = Spans.even(source.size, count), Spans.even(output.type.nbytes, count * (4 if stores_floats else 1))
    return Stream("softmax", shape, reads, writes, lead_of(reads, writes), powers.astype("<f4").tobytes())
