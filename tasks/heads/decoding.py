"""What heads are decoded with."""

from collections.abc import Sequence

from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.indexing import gather_elements, unstack
from offramp.tasks.heads.head import Candidates, Canvas


def real(x: Value) -> Value:
    return b.cast(b.convert(x, None), "float32")


def matrix(x: Value) -> Value:
    return b.reshape(x, x.shape[-2:])


def columns(table: Value, start: int, stop: int, axis: int = 1) -> list[Value]:
    return [real(column) for column in unstack(b.slice_axis(table, axis, start, stop), axis)]


def corners_of(x: Value, y: Value, width: Value, height: Value) -> list[Value]:
    return [x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5]


def scaled(corners: Sequence[Value], across: b.Operand, down: b.Operand) -> list[Value]:
    return [corner * factor for corner, factor in zip(corners, (across, down) * 2, strict=True)]


def in_pixels(corners: Sequence[Value], canvas: Canvas) -> list[Value]:
    """One head comes in pixels from one exporter, and in fractions of the input from another.

    A model that suppresses for itself shows neither until it finds something, so the run decides: they are fractions
    unless most centres lie beyond 2. Rows of zeros have no vote.
    """
    x0, y0, x1, y1 = corners
    centres = b.maximum(x0 + x1, y0 + y1) * 0.5
    pixels = b.reduce("sum", b.where(centres > 2, 1, -b.cast(centres > 0, "int32"))) > 0
    across, down = (b.where(pixels, constant(1.0), float(side)) for side in (canvas.width, canvas.height))
    return scaled(corners, across, down)


def best_class(table: Value, start: int, stop: int, axis: int = 1) -> tuple[Value, Value]:
    """The highest of each row's probabilities from `start` to `stop`, and its class.

    This reads nearly all of a detector's output, so it makes one pass where an argmax makes two. Positive floats
    order as their bits do, and the class takes the place of the lowest bits; or it goes below a quantized code.
    """
    mask = 2 ** (stop - start - 1).bit_length() - 1
    if table.quant and table.quant.bits <= 16:
        bits = b.cast(b.slice_axis(b.bitcast(table, table.quant.dtype), axis, start, stop), "int32") * (mask + 1)
    else:
        bits = b.slice_axis(b.bitcast(real(table), "int32"), axis, start, stop)
    keys = (bits | mask) - along(iota(stop - start, "int32"), axis, 2)
    classes = mask - (b.reduce("max", keys, axis) & mask)
    scores = gather_elements(table, b.expand_dims(classes + start, axis), axis)
    return real(b.squeeze(scores, axis)), classes


def coefficients_of(table: Value, canvas: Canvas, axis: int = 1) -> dict[str, Value]:
    if not canvas.coefficients:
        return {}
    return {"coefficients": b.move_axis(real(b.slice_axis(table, axis, -canvas.coefficients, None)), axis, 1)}


def whole(classes: Value) -> Value:
    return b.cast(b.elementwise("round", real(classes)), "int32")


def vector(x: Value) -> Value:
    return real(b.reshape(x, (x.size,)))


def with_objectness(table: Value, corners: Sequence[Value], canvas: Canvas) -> Candidates:
    scores, classes = best_class(table, 5, table.shape[1] - canvas.coefficients)
    return Candidates(corners, scores * columns(table, 4, 5)[0], classes, coefficients_of(table, canvas))
