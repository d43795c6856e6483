"""Plans kernels/resample_frame.h."""

import numpy as np

from offramp.ir import Node
from offramp.ir.ops.camera import WEIGHT_BITS, Components
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.shape import Fields, KernelPlan, round_up

_CYCLES_PER_PIXEL = 6
_WORKSPACE_BYTES_PER_COLUMN = 4 * (1 + 3 * 3) + 3  # a mask, three taps for each component, and three channels


def resample_frame(context: Context, node: Node) -> Kernel:
    attrs = node.attrs
    (height, width), components = attrs["canvas"], attrs["components"]
    padded_width = round_up(width, 4 * context.target.lanes)
    shape = {
        "frame_height": attrs["size"][0],
        "frame_width": attrs["size"][1],
        "height": height,
        "width": width,
        "padded_width": padded_width,
        "channels": len(attrs["colours"]),
        "planar": attrs["planar"],
        "fill": attrs["fill"],
        "weight_bits": WEIGHT_BITS,
        "component_count": len(components),
        "components": [_component_fields(components, index) for index in range(len(components))],
        "colours": np.array(attrs["colours"], np.float32).tolist(),
    }
    cycles, workspace = _CYCLES_PER_PIXEL * height * width, _WORKSPACE_BYTES_PER_COLUMN * padded_width
    return kernel_of(KernelPlan("resample_frame", shape, height, cycles, b"", workspace), [node], node.inputs)


def _component_fields(components: Components, index: int) -> Fields:
    """Components that are interleaved at one step share their taps, and the words that are loaded for them."""
    plane, offset, step, x_shift, y_shift = components[index]
    group = [at for at, other in enumerate(components) if (other[0], other[2]) == (plane, step)]
    last_byte = step + max(components[at][1] for at in group)
    return {
        "plane": plane,
        "offset": offset,
        "step": step,
        "x_shift": x_shift,
        "y_shift": y_shift,
        "taps": group[0],
        "second_word": max(last_byte - 3, 0),
        "reads_halves": step == 1 and (plane > 0 or len(components) == 1),
    }
