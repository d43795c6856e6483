"""The order of the passes. Each maps a function to an equivalent one, and returns the same object if it has no work."""

from collections.abc import Callable
from dataclasses import replace

from offramp.ir.graph import Function, Module
from offramp.ir.passes.activations import recognize_activations
from offramp.ir.passes.affine import fold_affine_backward, fold_affine_forward, make_lone_affine_depthwise
from offramp.ir.passes.attention import recognize_attention
from offramp.ir.passes.broadcasts import hoist_broadcast_channels
from offramp.ir.passes.control_flow import resolve_control_flow
from offramp.ir.passes.dilations import recover_dilations
from offramp.ir.passes.focus import fold_focus_stems
from offramp.ir.passes.fusion import fuse_into_producers
from offramp.ir.passes.identities import remove_identities
from offramp.ir.passes.labels import label_through_reshapes
from offramp.ir.passes.layout import choose_layouts
from offramp.ir.passes.normalizations import recognize_normalizations
from offramp.ir.passes.pools import make_global_pools
from offramp.ir.passes.rearrangements import merge_rearrangements
from offramp.ir.passes.reshapes import sink_reshapes
from offramp.ir.passes.storage import keep_values_quantized
from offramp.ir.passes.subexpressions import merge_subexpressions
from offramp.ir.passes.transposed_convolutions import expand_into_convolutions
from offramp.ir.passes.unrolled import merge_unrolled
from offramp.ir.passes.window_pads import fold_pads
from offramp.ir.rewrite import map_bodies

Pass = Callable[[Function], Function]

# Repeated until nothing changes. Patterns come before the folds, which would take their constants away.
CANONICALIZE: tuple[Pass, ...] = (
    keep_values_quantized,
    remove_identities,
    merge_rearrangements,
    merge_subexpressions,
    recover_dilations,
    merge_unrolled,
    recognize_normalizations,
    recognize_attention,
    recognize_activations,
    choose_layouts,
    merge_rearrangements,
    merge_subexpressions,
    sink_reshapes,
    fold_affine_backward,
    fold_affine_forward,
    fold_pads,
    fold_focus_stems,
)
# Run once, last: what these make is fixed to a layout, or hides the operators that the passes above look for.
FINISH: tuple[Pass, ...] = (
    make_global_pools,
    make_lone_affine_depthwise,
    fold_affine_backward,
    hoist_broadcast_channels,
    fuse_into_producers,
    merge_unrolled,  # a pre-quantized layer stands next to its concat only once it has its rounding
    merge_rearrangements,
    recognize_attention,
    merge_rearrangements,
    merge_subexpressions,
    label_through_reshapes,
)
MAX_ROUNDS = 8  # real models settle in three; the bound keeps the time linear whatever the graph


def simplify(module: Module) -> Module:
    """The canonical form: channels-last, constants folded into layers, activations and conversions fused."""
    return replace(module, main=_simplify(resolve_control_flow(module.main)))


def _simplify(function: Function) -> Function:
    function = map_bodies(function, _simplify)
    for _ in range(MAX_ROUNDS):
        before, function = function, _run(CANONICALIZE, function)
        if function is before:
            break
    return _run(FINISH, function)


def _run(passes: tuple[Pass, ...], function: Function) -> Function:
    for transform in passes:
        function = transform(function)
    return function


def expand_transposed_convolutions(module: Module) -> Module:
    """Leaves no conv2d_transpose, in `main` or in any function that it holds."""

    def expand(function: Function) -> Function:
        return expand_into_convolutions(map_bodies(function, expand))

    return replace(module, main=expand(module.main))
