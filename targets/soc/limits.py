"""The `[limits]` table: which layers an accelerator takes. A key that is left out sets no limit.

partitioner/allowlist/ has the constraint that each key turns on, and docs/socs.md explains the keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from offramp.targets.soc.operators import ACTIVATIONS, SIMULATED_OPERATORS, ActivationName, LayerName, OperatorName
from offramp.targets.soc.schema import Count, Name, one_of

Extents = Mapping[Count, tuple[Count, ...]]  # by stride, the lengths that a kernel's sides may have
Kernels = Mapping[Count, tuple[tuple[Count, Count], ...]]  # by stride, kernels as (height, width)
Axes = Annotated[str, one_of("C", "H", "W", "HW")]  # as a channels-first model names its last three
ResizeMode = Annotated[
    str, one_of("nearest", "shifted_nearest", "half_pixel_linear", "asymmetric_linear", "align_corners_linear")
]


@dataclass(frozen=True)
class Limits:
    operators: tuple[OperatorName, ...] = SIMULATED_OPERATORS
    activations: tuple[ActivationName, ...] = ACTIVATIONS
    source_operators: tuple[Name, ...] | None = None
    only_8_bit: tuple[LayerName, ...] | None = None
    clip_spans_zero: bool = False
    unit_elu: bool = False
    codes_only: bool = False

    equal_strides: bool = False
    conv_kernels: Extents | None = None
    refused_conv_kernels: Kernels | None = None
    conv_stride: Count | None = None
    pads_within_map: bool = False
    depthwise_kernels: Kernels | None = None
    transposed_kernels: Extents | None = None
    undilated: tuple[OperatorName, ...] | None = None

    pool_kernel: Count | None = None
    pool_stride: Count | None = None
    refused_pool_kernels: Kernels | None = None
    padded_average_kernel: Count | None = None
    global_pool_cells: Count | None = None

    matmul_rank: Count | None = None
    movement_rank: Count | None = None
    product_depth: Count | None = None
    weight_sum: Count | None = None
    softmax_rows: Count | None = None
    axes: Mapping[OperatorName, tuple[Axes, ...]] | None = None
    innermost_axis: tuple[OperatorName, ...] | None = None
    axis_length: Mapping[OperatorName, Count] | None = None

    final_indices: bool = False
    simple_gathers: bool = False
    simple_scatters: bool = False
    whole_batch: bool = False
    unit_steps: bool = False
    slices_are_4d: bool = False
    concat_axes: Count | None = None
    free_transpose_rank: Count | None = None
    transpose_extent: Count | None = None
    zero_padding: bool = False
    power_of_two_resize: bool = False
    resize_modes: tuple[ResizeMode, ...] | None = None
    resize_factors: Mapping[ResizeMode, Count] | None = None

    subgraph_ports: Count | None = None
    subgraphs: Count | None = None


NO_LIMITS = Limits()
