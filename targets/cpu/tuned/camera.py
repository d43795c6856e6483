"""Plans kernels/resample_frame.h."""

import numpy as np

from offramp.ir import Array, Node
from offramp.ir.ops.camera import PACKINGS, WEIGHT_STEPS, visible_taps
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.shape import KernelPlan, round_up

_CYCLES_PER_PIXEL = 6


def resample_frame(context: Context, node: Node) -> Kernel:
    (frame,), attrs = node.inputs, node.attrs
    (height, width), canvas, packing = attrs["size"], attrs["canvas"], attrs["packing"]
    (rows, y, down), (columns, x, across) = map(visible_taps, attrs["size"], attrs["resized"], attrs["corner"], canvas)
    padded_columns = round_up(len(x), 4 * context.target.lanes)
    shape = {
        "packing": f"PACKED_{packing.upper()}",
        "frame_height": height,
        "stride": frame.size // frame.shape[0],
        "height": canvas[0],
        "width": canvas[1],
        "channels": len(attrs["colours"]),
        "planar": attrs["planar"],
        "fill": attrs["fill"],
        "top": rows.start,
        "rows": len(y),
        "left": columns.start,
        "columns": len(x),
        "padded_columns": padded_columns,
        "weight_steps": WEIGHT_STEPS,
        "colours": np.array(attrs["colours"], np.float32).tolist(),
    }
    pairs, pair_weights = _chroma_taps(x, across, width)
    arrays = (x * PACKINGS[packing], across, pairs * 2 * PACKINGS[packing], pair_weights)
    column_taps = b"".join(np.pad(array, (0, padded_columns - len(x))).tobytes() for array in arrays)
    row_taps = np.stack([y, down * WEIGHT_STEPS], axis=1).astype(np.int32).tobytes()
    cycles = _CYCLES_PER_PIXEL * len(y) * len(x)
    plan = KernelPlan("resample_frame", shape, len(y), cycles, column_taps + row_taps, 3 * padded_columns)
    return kernel_of(plan, [node], [frame])


def _chroma_taps(x: Array, weights: Array, width: int) -> tuple[Array, Array]:
    """The same for the colour that each pair of pixels shares. The last pair is read as the second of two."""
    first = np.minimum(x // 2, width // 2 - 2)
    return first, np.where(x % 2, weights, x // 2 - first).astype(np.float32)
