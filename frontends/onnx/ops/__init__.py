"""The converters, by family. Importing this package registers them all.

An operator that is not here is imported through the function body that the ONNX standard gives it, if it has one.
"""

from offramp.frontends.onnx.ops import (  # noqa: F401
    bounded,
    contrib,
    contrib_attention,
    control,
    creation,
    elementwise,
    group_query_attention,
    indexing,
    layers,
    normalization,
    quantized,
    recurrent,
    reduction,
    resize,
    sequences,
    shapes,
    signal,
    small_weights,
)
