"""Places the operands of a kernel that takes live tensors and constants alike: see `kernels/operands.h`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from offramp.ir import Node, Shape, Value
from offramp.targets.cpu.kernel import Kernel, Weights
from offramp.targets.cpu.tuned.context import kernel_of
from offramp.targets.cpu.tuned.shape import Fields, KernelPlan, encoding, item_size
from offramp.targets.cpu.tuned.views import Piece


class Operands:
    """Gives each live source a slot, and each constant a place among the weights. The result takes the last slot."""

    def __init__(self, sources: Iterable[Value], result: Value) -> None:
        self.live = tuple(dict.fromkeys(value for value in sources if not value.is_constant))
        self.weights = Weights()
        self._slots = {value: slot for slot, value in enumerate([*self.live, result])}

    def place(self, value: Value, offset: int = 0) -> Fields:
        """`struct operand`, from element `offset` on."""
        if value.data is not None:
            offset += self.weights.add(value.data.tobytes()) // item_size(value.type)
        return {"tensor": self._slots.get(value, -1), "offset": offset, "encoding": encoding(value.type)}

    def matrices(self, piece: Piece, batch: Shape) -> Fields:
        """`struct matrices`: the last two axes of the piece, for each index of `batch`, to which the rest broadcast."""
        *outer, row_stride, column_stride = piece.strides
        starts = np.tensordot(outer, np.indices(piece.shape[:-2]), 1) if outer else np.zeros(())
        return {
            "operand": self.place(piece.source, piece.offset),
            "starts": self.weights.add(np.broadcast_to(starts, batch).astype(np.int32).tobytes()),
            "row_stride": row_stride,
            "column_stride": column_stride,
        }

    def kernel(self, plan: KernelPlan, nodes: Iterable[Node]) -> Kernel:
        """`plan` gets the weights that have been placed."""
        ordered = sorted(nodes, key=lambda node: node.serial)
        return kernel_of(replace(plan, weights=self.weights.pack()), ordered, self.live)
