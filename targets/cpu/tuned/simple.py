"""Gives each layer but the matrix products its kernel, and plans the kernels that have little to choose."""

import math

import numpy as np

from offramp.ir import Node, TensorType
from offramp.ir.ops.layers import grid_to_pixels, neighbours
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.maps import plan_byte_table, plan_map
from offramp.targets.cpu.tuned.operands import Operands
from offramp.targets.cpu.tuned.shape import (
    Fields,
    KernelPlan,
    ceil_div,
    element,
    encoding,
    even_block,
    item_size,
    output_fields,
    round_up,
    window_fields,
)
from offramp.targets.cpu.tuned.softmax import plan_softmax
from offramp.targets.layers import definitions as layers
from offramp.targets.layers.arithmetic import OutputStage, largest_step, scale_of
from offramp.targets.layers.lowering import layer_operands, lower
from offramp.targets.layers.runtimes import Mean
from offramp.targets.layers.tables import find_table

_REDUCTIONS = {"sum": "REDUCE_SUM", "mean": "REDUCE_SUM", "min": "REDUCE_MIN", "max": "REDUCE_MAX"}


def _rescaling(source: TensorType, output: OutputStage) -> Fields:
    """`struct output` for results that lie among the input's values, and so are bounded if those are codes."""
    largest = largest_step(source.quant) * float(output.multiplier(source.quant.scale)) if source.quant else math.inf
    return output_fields(output, largest)


def _mean_fields(mean: Mean, count: int | None) -> dict[str, object]:
    """For an average pool. Every window has `count` cells, if that is given."""
    output = _rescaling(mean.input, mean.output)
    return {
        "averages": True,
        "is_global": count is not None,
        "multiplier": float(mean.multiplier(count)) if count else mean.ratio,
        "rounds_first": mean.rounding == "rounds_first",
        "keeps_zero_point": mean.rounding == "ties_away",
        "output": {**output, "offset": 0} if mean.rounding == "ties_away" else output,
    }


def plan_pool(layer: layers.Pool, target: Target) -> KernelPlan:
    window, source, output = layer.window, layer.input, layer.output
    (batch, height, width, channels), out_height = source.shape, output.type.shape[1]
    picks_bytes = not layer.mean and item_size(source) == 1 and source.quant == output.type.quant
    lanes = target.lanes * (4 if picks_bytes else 1)
    shape = {
        "input": encoding(source),
        "output": _rescaling(source, output),
        "multiplier": float(output.multiplier(scale_of(source))),
        "picks_bytes": picks_bytes,
        **window_fields(window, source.shape),
        "columns": even_block(channels, lanes, 8 if window.taps > 9 else 4),
    }
    counts = b""
    if mean := layer.mean:
        shape |= _mean_fields(mean, window.taps if window.covers(height, width) else None)
        sizes = [window.counts(axis, extent, layer.counted_pads) for axis, extent in enumerate((height, width))]
        counts = np.concatenate(sizes).astype("i4").tobytes()
    return KernelPlan("pool", shape, batch * out_height, output.type.size * (window.taps + 3) / lanes, counts)


def plan_resize(layer: layers.Resize, target: Target) -> KernelPlan:
    (batch, height, width, channels), output = layer.input.shape, layer.output
    line = round_up(len(layer.columns) * channels + target.lanes, target.lanes)
    shape = {
        "input": encoding(layer.input),
        "output": _rescaling(layer.input, output),
        "multiplier": float(output.multiplier(scale_of(layer.input))),
        "blends": layer.blends,
        "copies": not layer.blends and layer.input.quant == output.type.quant,
        "height": height,
        "width": width,
        "channels": channels,
        "out_height": len(layer.rows),
        "out_width": len(layer.columns),
        "line": line,
    }
    samples = np.rec.fromarrays(neighbours((*layer.rows, *layer.columns)), formats=["i4", "i4", "f4"])
    cycles = output.type.nbytes / target.lanes
    return KernelPlan("resize", shape, batch * len(layer.rows), cycles, samples.tobytes(), 2 * 4 * line)


def plan_table(layer: layers.Table) -> KernelPlan:
    lowest = np.iinfo(layer.input.storage).min
    shape = {"input": element(layer.input), "output": layer.entries.dtype.name.upper(), "lowest": lowest}
    return KernelPlan("table", shape, layer.input.size, layer.input.size, layer.entries.tobytes())


def plan_statistics(layer: layers.Statistic, target: Target) -> KernelPlan:
    source = layer.input
    fields: dict[str, object]
    if isinstance(layer, layers.ArgReduce):
        kernel, extents = "arg_reduce", layers.split_at(source, layer.axis, layer.axis)
        fields, workspace = {"reduction": _REDUCTIONS["min" if layer.smallest else "max"]}, 0
    elif isinstance(layer, layers.Reduce):
        kernel, extents, workspace = "reduce", layer.extents, 4 * layer.extents[2]
        fields = {"reduction": _REDUCTIONS[layer.kind], "output": output_fields(layer.output)}
        fields |= {
            "multiplier": float(layer.mean.multiplier(layer.divisor)),
            "rounds_first": layer.mean.rounding == "rounds_first",
        }
    else:
        kernel, extents, workspace = "normalize", layer.extents, 24 * layer.extents[2]
        fields = {"epsilon": layer.epsilon, "output": output_fields(layer.output)}
        fields["multiplier"] = float(layer.output.multiplier(1))
    items, count, inner = extents
    shape = {"input": encoding(source), "count": count, "inner": inner, **fields}
    return KernelPlan(kernel, shape, items, 8 * source.size / target.lanes, b"", workspace, header="statistics")


def plan_grid_sample(node: Node, layer: layers.GridSample, target: Target) -> Kernel:
    operands, (batch, *size, channels) = Operands(node.inputs, node.output), layer.input.shape
    rows, columns = ([extent, *grid_to_pixels(extent, layer.align_corners)] for extent in size)
    points = layer.grid.size // 2
    shape = {
        "input": operands.place(node.inputs[0]),
        "grid": operands.place(node.inputs[1]),
        "result": operands.place(node.output),
        "output": output_fields(layer.output),
        "multiplier": float(layer.output.multiplier(scale_of(layer.input))),
        "rows": rows,
        "columns": columns,
        "channels": channels,
        "points": points // batch,
    }
    cycles = points * (30 + 10 * ceil_div(channels, target.lanes))
    return operands.kernel(KernelPlan("grid_sample", shape, points, cycles), [node])


def table_chain(context: Context, node: Node) -> Kernel | None:
    """Several layers that are one table of bytes."""
    chain = find_table(context.function, node)
    return plan_byte_table(context.function, chain, context.target) if chain and len(chain.nodes) > 1 else None


def float_gelu(context: Context, node: Node) -> Kernel | None:
    """The kernels' own formula is several times faster than a tensor expression's erf."""
    (x,), activation = node.inputs, node.attrs["activation"]
    if activation.kind != "gelu" or not x.type.storage == node.output.type.storage == "float32":
        return None
    layer = layers.Elementwise(None, (x.type,), OutputStage(node.output.type, activation))
    return plan_map(context.function, node, layer, context.target)


def alone(context: Context, node: Node) -> Kernel | None:
    """One layer, with the rearrangements that it can read through."""
    function, target, layer = context.function, context.target, lower(node)
    chain = find_table(function, node, most_nodes=1) if node.op != "convert" else None
    if chain and (looked_up := plan_byte_table(function, chain, target)):
        return looked_up
    match layer:
        case layers.Elementwise() | layers.Rearrangement():
            return plan_map(function, node, layer, target) if _is_worth_a_map(node) else None
        case layers.Softmax():
            return plan_softmax(node, layer, target)
        case layers.GridSample():
            return plan_grid_sample(node, layer, target)
        case layers.Pool():
            plan = plan_pool(layer, target)
        case layers.Resize():
            plan = plan_resize(layer, target)
        case layers.Table():
            plan = plan_table(layer)
        case layers.Convolution() | layers.MatMul() | None:
            return None
        case _:
            plan = plan_statistics(layer, target)
    return kernel_of(plan, [node], [value for value in layer_operands(node) if not value.is_constant])


def _is_worth_a_map(node: Node) -> bool:
    """Reshapes are free, and arithmetic on floats alone fuses better as tensor expressions."""
    quants = {value.quant for value in (*node.inputs, node.output)}
    if node.op == "reshape":
        return len(quants) > 1
    return quants != {None} or node.op in ("concat", "pad", "transpose")
