"""The `[limits]` table: which layers an accelerator takes. A key that is left out sets no limit.

partitioner/allowlist/ has the constraint that each key turns on, and docs/socs.md explains the keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from offramp.targets.soc.operators import ACTIVATIONS, SIMULATED_OPERATORS, ActivationName, LayerName, OperatorName

Extents = Mapping[int, tuple[int, ...]]  # by stride, the lengths that a kernel's sides may have
Kernels = Mapping[int, tuple[tuple[int, int], ...]]  # by stride, kernels as (height, width)
Axes = Literal["C", "H", "W", "HW"]  # as a channels-first model names its last three
ResizeMode = Literal["nearest", "shifted_nearest", "half_pixel_linear", "asymmetric_linear", "align_corners_linear"]


@dataclass(frozen=True)
class Limits:
    operators: tuple[OperatorName, ...] = SIMULATED_OPERATORS
    activations: tuple[ActivationName, ...] = ACTIVATIONS
    source_operators: tuple[str, ...] | None = None
    only_8_bit: tuple[LayerName, ...] | None = None
    clip_spans_zero: bool = False
    unit_elu: bool = False

    equal_strides: bool = False
    conv_kernels: Extents | None = None
    refused_conv_kernels: Kernels | None = None
    conv_stride: int | None = None
    pads_within_map: bool = False
    depthwise_kernels: Kernels | None = None
    transposed_kernels: Extents | None = None
    undilated: tuple[OperatorName, ...] | None = None

    pool_kernel: int | None = None
    pool_stride: int | None = None
    refused_pool_kernels: Kernels | None = None
    padded_average_kernel: int | None = None
    global_pool_cells: int | None = None

    matmul_rank: int | None = None
    movement_rank: int | None = None
    axes: Mapping[OperatorName, tuple[Axes, ...]] | None = None
    innermost_axis: tuple[OperatorName, ...] | None = None
    axis_length: Mapping[OperatorName, int] | None = None

    final_indices: bool = False
    simple_gathers: bool = False
    simple_scatters: bool = False
    whole_batch: bool = False
    unit_steps: bool = False
    slices_are_4d: bool = False
    concat_axes: int | None = None
    free_transpose_rank: int | None = None
    zero_padding: bool = False
    power_of_two_resize: bool = False
    resize_modes: tuple[ResizeMode, ...] | None = None
    resize_factors: Mapping[ResizeMode, int] | None = None

    subgraph_ports: int | None = None
    subgraphs: int | None = None
