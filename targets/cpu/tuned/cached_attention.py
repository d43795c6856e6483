"""Plans kernels/cached_attention.h."""

import math

from offramp.ir import Node
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.shape import KernelPlan, round_up

_MOST_TOGETHER = header_constant("cached_attention.h", "MOST_HEADS_TOGETHER")
_BLOCK_VECTORS = header_constant("elements.h", "BLOCK_VECTORS")


def over_valid_rows(context: Context, node: Node) -> Kernel:
    (tokens, heads, depth), (groups, rows, value_depth) = node.inputs[0].shape, node.inputs[2].shape
    together = max(count for count in range(1, _MOST_TOGETHER + 1) if heads // groups % count == 0)
    shape = {
        "softmax": {"factor": node.attrs["scale"] * math.log2(math.e)},
        "tokens": tokens,
        "heads": heads,
        "groups": groups,
        "rows": rows,
        "depth": depth,
        "value_depth": value_depth,
        "together": together,
    }
    lanes = context.target.lanes
    cycles = tokens * heads * (depth + value_depth) * rows / 2 / lanes  # for a cache that is half full
    workspace = 4 * together * (round_up(rows, lanes) + _BLOCK_VECTORS * lanes)
    plan = KernelPlan("cached_attention", shape, tokens * heads // together, cycles, workspace=workspace)
    return kernel_of(plan, [node], node.inputs)
