"""Lets a convolution read its input straight from the tensors that a concat or a slice of channels would copy."""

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


def _multiplies_in_place(context: Context, plan: KernelPlan, pieces: list[views.Piece]) -> bool:
    """Whether the layer is pointwise, with plain sums, and each piece is whole turns of its loop."""
    conv = plan.shape
    if plan.kernel != "conv" or conv["halves"] or conv["chunk"] or conv["weight_offset"]:
        return False
    product = next(product for product in context.target.products if product.name == conv["input"]["product"])
    turn = product.depth * context.target.products[product].block_steps
    is_column = conv["batch"] == conv["input"]["width"] == 1 and conv["strides"] == conv["segments"] == (1, 1)
    return is_column and all(piece.shape[-1] % turn == 0 for piece in pieces)


def reading_pieces(context: Context, plan: KernelPlan, nodes: tuple[Node, ...], *others: Value) -> Kernel | None:
    """None unless the rearrangement's copy is saved: the plan packs its input in any case, or needs no packing."""
    value, conv = nodes[0].inputs[0], plan.shape.get("conv", plan.shape)
    if context.options.tap_all or "input" not in conv or conv.get("groups", 1) > 1:
        return None
    reading = views.read(context.function, value, nodes[0])
    pieces = sorted(reading.pieces, key=lambda piece: piece.corner)
    pitches = [_pixel_pitch(piece, value) for piece in pieces]
    if not reading.absorbed or None in pitches:
        return None
    if conv["input"]["in_place"] and not _multiplies_in_place(context, plan, pieces):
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
