"""The fused layers that ONNX Runtime's transformer optimizer writes, as its CPU kernels compute them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.frontends.onnx.ops.contrib import contrib, matmul_integer_to_float
from offramp.frontends.onnx.ops.normalization import layer_norm
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota
from offramp.ir.compose.indexing import split, stack, unstack
from offramp.ir.refusals import Unsupported

_MASKED = -10000.0  # the default of `mask_filter_value`
_NO_ROTATION = "no `do_rotary` or `past_present_share_buffer`"


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    word_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """Gives the embeddings, each sequence's length without its padding, and the embeddings before their norm."""
    batch, length = word_ids.shape
    total = b.gather(words, word_ids) + b.gather(positions, iota(length) if position_ids is None else position_ids)
    if segment_ids is not None and segments is not None:
        total = total + b.gather(segments, segment_ids)
    lengths = constant(np.zeros(batch, np.int32))
    if mask is not None:
        lengths = b.reduce("sum", b.cast(b.equal(mask, 1), "int32"), 1)
    return [layer_norm(total, gamma, beta, epsilon=epsilon)[0], lengths, total]


@contrib("Attention", note=_NO_ROTATION)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[Value]:
    """Queries, keys and values are three dense layers, so that each can have a scale of its own."""
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    biases = [None] * 3 if bias is None else split(bias, sizes, 0)
    filters = split(b.transpose(weights, (1, 0)), sizes, 0)
    projected = [b.dense(x, own, own_bias) for own, own_bias in zip(filters, biases, strict=True)]
    return _self_attention(projected, mask, past, score_bias, **attributes)


@contrib("QAttention", note=_NO_ROTATION)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    merged = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    projected = split(merged, [weights.shape[1] // 3] * 3, 2)
    return _self_attention(projected, mask, past, None, **attributes)


@contrib("MultiHeadAttention", note="separate queries, keys and values; no shared buffer for the past")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> list[Value]:
    """Keys and values that are split into heads already, as in cross-attention, hold their bias too."""
    if key is None or value is None or past_length is not None or beams is not None:
        raise Unsupported("packed operands and shared buffers, which the optimizer writes for GPUs, are not supported")
    operands = [query, key, value]
    if bias is not None:
        biases = split(bias, [query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]], 0)
        operands = [x + own if x.rank == 3 else x for x, own in zip(operands, biases, strict=True)]
    query, key, value = (_heads(x, num_heads) if x.rank == 3 else x for x in operands)
    new_keys = key.shape[2]
    if past_key is not None and past_value is not None:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    past = key.shape[2] - new_keys if unidirectional else None
    return [_attend(query, key, value, mask, score_bias, scale, past, mask_filter_value), key, value]


def _self_attention(
    projected: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    """The result, and the keys and values so far, stacked, if they have one width."""
    if do_rotary or past_present_share_buffer:
        raise Unsupported(f"it is supported with {_NO_ROTATION}; export the model without ONNX Runtime's optimizer")
    query, key, value = (_heads(x, num_heads) for x in projected)
    if past is not None:
        key, value = (b.concat(pair, 2) for pair in zip(unstack(past, 0), (key, value), strict=True))
    before = key.shape[2] - query.shape[2] if unidirectional else None
    result = _attend(query, key, value, mask, score_bias, scale, before, mask_filter_value)
    return [result, stack([key, value], 0)] if key.shape == value.shape else [result]


def _heads(x: Value, count: int) -> Value:
    """[batch, tokens, width] as [batch, heads, tokens, depth]."""
    return b.transpose(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    score_bias: Value | None,
    scale: float,
    past: int | None,
    masked: float,
) -> Value:
    """With `past`, it is causal: the first query sees that many keys and one more, and the last sees them all."""
    (batch, heads, queries, depth), keys = query.shape, key.shape[2]
    scores = b.matmul(query, b.transpose(key, (0, 1, 3, 2))) * (scale or depth**-0.5)
    if score_bias is not None:
        scores = scores + score_bias
    if mask is not None:
        scores = scores + b.where(_kept(mask, batch, keys), constant(0, "float32"), masked)
    if past is not None and queries > 1:
        future = np.triu(np.full((queries, keys), np.finfo(np.float32).min), 1 + past)
        future[-1] = 0
        scores = scores + constant(future, "float32")
    blended = b.transpose(b.matmul(b.softmax(scores), value), (0, 2, 1, 3))
    return b.reshape(blended, (batch, queries, heads * value.shape[3]))


def _kept(mask: Value, batch: int, keys: int) -> Value:
    """Which keys count, in a shape that broadcasts over the scores.

    A mask of one axis holds each sequence's end, and perhaps then each one's start. Any other holds a flag per key.
    """
    if mask.rank in (2, 3):
        return b.reshape(mask > 0, (batch, 1, -1, keys))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported(f"its mask {list(mask.shape)} is in a form that ONNX Runtime takes only on GPUs")
    position, (ends, *starts) = iota(keys, mask.dtype), unstack(b.reshape(mask, (-1, batch, 1, 1, 1)), 0)
    return (position < ends) & (position >= starts[0]) if starts else position < ends
