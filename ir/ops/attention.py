"""Attention over a cache of keys and values, of which only the first rows are valid."""

import numpy as np

from offramp.ir.ops.registry import define, require
from offramp.ir.types import Array, TensorType


def _evaluate(queries: Array, keys: Array, values: Array, visible: Array, *, scale: float) -> Array:
    result = np.empty((*queries.shape[:2], values.shape[2]), queries.dtype)
    for token, count in enumerate(visible.clip(1, keys.shape[1])):
        scores = queries[token].reshape(len(keys), -1, keys.shape[2]) @ keys[:, :count].swapaxes(1, 2) * scale
        powers = np.exp(scores - scores.max(2, keepdims=True))
        result[token] = (powers / powers.sum(2, keepdims=True) @ values[:, :count]).reshape(result.shape[1:])
    return result


@define("cached_attention", "layer", _evaluate)
def _cached_attention(
    queries: TensorType, keys: TensorType, values: TensorType, visible: TensorType, *, scale: float
) -> TensorType:
    """Queries are [tokens, heads, depth]; keys and values [groups, rows, depth], each group for neighbouring heads.

    A token attends to the first `visible[token]` rows: at least one, and at most all. The others are never read.
    """
    tensors = (queries, keys, values)
    require(all(x == TensorType(x.shape) and x.rank == 3 and x.size for x in tensors), "takes floats with three axes")
    tokens, heads, depth = queries.shape
    fits = keys.shape[:2] == values.shape[:2] and keys.shape[2] == depth and heads % keys.shape[0] == 0
    require(fits, f"keys {keys.shape} and values {values.shape} do not fit queries {queries.shape}")
    require(visible == TensorType((tokens,), "int32"), f"needs an int32 count for each token, not {visible}")
    require(0 < scale < np.inf, f"the scale must be positive, not {scale}")
    return TensorType((tokens, heads, values.shape[2]))
