"""Plans `kernels/attention.h`."""

import itertools
import math

from offramp.ir import Node, TensorType
from offramp.ir.attention import find_attention
from offramp.targets.cpu.kernel import Kernel, aligned
from offramp.targets.cpu.tuned import softmax
from offramp.targets.cpu.tuned.context import Context
from offramp.targets.cpu.tuned.matmul import Multiplication, batch_of, count_parts, read_matrices, written_through
from offramp.targets.cpu.tuned.operands import Operands
from offramp.targets.cpu.tuned.shape import KernelPlan, ceil_div, encoding, item_size, round_up
from offramp.targets.cpu.tuned.views import Piece
from offramp.targets.layers.arithmetic import scale_of
from offramp.targets.layers.definitions import MatMul, Softmax
from offramp.targets.layers.lowering import lower

_LARGEST_BAND = 32


def _total_steps(probabilities: TensorType) -> float:
    """A row adds up to one, but for its rounding, so the blend's sums are far smaller than any two matrices'."""
    return 1.001 / scale_of(probabilities) + probabilities.shape[-1]


def _tiled(score: Multiplication, blend: Multiplication) -> tuple[float, int, Multiplication, Multiplication]:
    """The cheapest band, with a tile for each product. Every band reads all the keys and values again."""
    queries, target = score.layer.left.shape[-2], score.target
    vectors = ceil_div(score.columns, target.lanes)
    reloads = (score.steps * vectors + blend.steps * ceil_div(blend.columns, target.lanes)) * target.core.load
    tilings = [list(product.tiled(queries)) for product in (score, blend)]

    def with_band(band: int) -> tuple[float, int, Multiplication, Multiplication]:
        first, second = (min((t for t in tiles if t.mr <= band), key=lambda t: t.cycles(band)) for tiles in tilings)
        cycles = first.cycles(band) + second.cycles(band) + band * vectors * softmax.CYCLES_PER_VECTOR + reloads
        return ceil_div(queries, band) * cycles, band, first, second

    return min(map(with_band, range(1, min(queries, _LARGEST_BAND) + 1)), key=lambda choice: choice[0])


def in_bands(context: Context, last: Node) -> Kernel | None:
    function, target = context.function, context.target
    written = written_through(function, last)
    found = find_attention(function, written[0]) if written else None
    if not written or not found or (found.score.output.quant and context.options.tap_all):
        return None
    first, middle, second = map(lower, (found.score, found.softmax, found.blend))
    if not (isinstance(first, MatMul) and isinstance(middle, Softmax) and isinstance(second, MatMul)):
        return None
    batch, score_parts, blend_parts = (
        batch_of(first),
        count_parts(first),
        count_parts(second, _total_steps(second.left)),
    )
    if not score_parts or not blend_parts or batch_of(second) != batch:
        return None
    readers = ((found.query, found.score), (found.key, found.score), (found.value, found.blend))
    readings = [read_matrices(function, value, reader) for value, reader in readers]
    query, key, value = (reading.pieces[0] for reading in readings)
    cycles, band, score, blend = _tiled(
        Multiplication(first, target, query, key, score_parts),
        Multiplication(second, target, Piece.whole(found.softmax.output), value, blend_parts),
    )

    keys = round_up(score.columns, target.lanes)
    scores_pitch = keys * item_size(middle.input)
    sizes = {
        "keys": score.panels * score.panel_size,
        "values": blend.panels * blend.panel_size,
        "packed_queries": band * score.row_size,
        "scores": band * scores_pitch,
        "powers": softmax.powers_bytes(middle, target),
        "probabilities": band * keys * item_size(second.left),
        "packed_probabilities": band * blend.row_size,
    }
    *starts, workspace = itertools.accumulate(map(aligned, sizes.values()), initial=0)
    operands = Operands([query.source, key.source, value.source, *found.softmax.inputs[1:]], last.output)
    probabilities = {"operand": {"encoding": encoding(second.left)}, "row_stride": keys, "column_stride": 1}
    shape = {
        "score": score.fields(operands.matrices(query, batch), operands.matrices(key, batch)),
        "blend": blend.fields(probabilities, operands.matrices(value, batch)),
        "softmax": softmax.row_fields(found.softmax, middle, operands),
        "result": operands.matrices(written[1], batch),
        "queries": first.left.shape[-2],
        "band": band,
        "scores_pitch": scores_pitch,
        **dict(zip(sizes, starts, strict=True)),
    }
    heads, absorbed = math.prod(batch), [node for reading in readings for node in reading.absorbed]
    items = heads * ceil_div(first.left.shape[-2], band)
    plan = KernelPlan("attention", shape, items, heads * cycles, workspace=workspace)
    return operands.kernel(plan, {found.score, found.softmax, found.blend, last, *absorbed})
