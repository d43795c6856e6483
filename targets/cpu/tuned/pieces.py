"""Lets a convolution pack its input straight from the tensors that a concat or a slice of channels would copy."""

from dataclasses import replace

from offramp.ir import Node, Value
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned import views
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.shape import Fields, KernelPlan

_GRANULE = 4  # channels, so that no step of a product is packed in two parts


def _pixel_pitch(piece: views.Piece, value: Value) -> int | None:
    """How far apart the piece's pixels lie in its source, if it has some channels of every pixel, in order."""
    *pixels, channels = piece.shape
    if piece.source.is_constant or piece.strides[-1] != 1 or tuple(pixels) != value.shape[:-1] or channels % _GRANULE:
        return None
    axes = zip(pixels, piece.strides, views.dense_strides(tuple(pixels)), strict=False)
    pitches = {divmod(stride, dense) for extent, stride, dense in axes if extent > 1} or {(channels, 0)}
    pitch, rest = pitches.pop()
    return None if pitches or rest else pitch


def reading_pieces(context: Context, plan: KernelPlan, nodes: tuple[Node, ...], *others: Value) -> Kernel | None:
    """None unless the plan copies its input in any case, so that the rearrangement's own copy is saved."""
    value, conv = nodes[0].inputs[0], plan.shape.get("conv", plan.shape)
    if context.options.tap_all or "input" not in conv or conv["input"]["in_place"] or conv.get("groups", 1) > 1:
        return None
    reading = views.read(context.function, value, nodes[0])
    pieces = sorted(reading.pieces, key=lambda piece: piece.corner)
    pitches = [_pixel_pitch(piece, value) for piece in pieces]
    if not reading.absorbed or None in pitches:
        return None
    sources = list(dict.fromkeys(piece.source for piece in pieces))
    listed = [
        {"tensor": sources.index(piece.source), "offset": piece.offset, "pitch": pitch, "channels": piece.shape[-1]}
        for piece, pitch in zip(pieces, pitches, strict=True)
    ]
    changed: Fields = {
        **conv,
        "input": {**conv["input"], "piece_count": len(listed), "pieces": listed},
        "epilogue": {**conv["epilogue"], "more_inputs": len(sources) - 1},
    }
    shape = {**plan.shape, "conv": changed} if "conv" in plan.shape else changed
    kernel = kernel_of(replace(plan, shape=shape), nodes, [*sources, *others])
    return replace(kernel, nodes=(*nodes, *reading.absorbed))  # a profile names a step after its first node
