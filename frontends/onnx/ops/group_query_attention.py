"""The attention and rotary embedding that ONNX Runtime's model builder writes, as its CPU kernels compute them."""

import math

from offramp.frontends.onnx.ops.contrib import contrib
from offramp.frontends.onnx.registry import integer
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, full, iota
from offramp.ir.compose.indexing import split, stack, unstack
from offramp.ir.refusals import Unsupported


def _rotated(x: Value, cos: Value, sin: Value, positions: Value, interleaved: int) -> Value:
    """Turns pairs of channels of [batch, tokens, heads, depth] by the angles of their token's position."""
    half = cos.shape[1]
    cos, sin = (b.expand_dims(b.gather(table, positions), 2) for table in (cos, sin))
    turning, rest = split(x, [2 * half, x.shape[3] - 2 * half], 3)
    axis = 4 if interleaved else 3
    real, imaginary = unstack(b.reshape(turning, (*x.shape[:3], *((half, 2) if interleaved else (2, half)))), axis)
    turned = stack([real * cos - imaginary * sin, imaginary * cos + real * sin], axis)
    return b.concat([b.reshape(turned, turning.shape), rest], 3)


@contrib("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """One position is that of the first token. ONNX Runtime reads `scale` and does not apply it."""
    if is_packed_batching:
        raise Unsupported("packed batches are not supported")
    if rotary_embedding_dim:
        cos, sin = (b.slice_axis(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = (
        b.transpose(x, (0, 2, 1, 3))
        if x.rank == 4
        else b.reshape(x, (*x.shape[:2], num_heads or x.shape[2] // (2 * cos.shape[1]), -1))
    )
    if positions.size == 1:
        positions = b.reshape(positions, (1, 1)) + iota(heads.shape[1])
    turned = _rotated(heads, cos, sin, positions, interleaved)
    return b.transpose(turned, (0, 2, 1, 3)) if x.rank == 4 else b.reshape(turned, x.shape)


def _appended(past: Value | None, new: Value, positions: Value, total: int) -> Value:
    """A cache [batch, heads, rows, depth] of at least `total` rows, with the `new` ones at their positions."""
    batch, heads, _, depth = new.shape
    if past is None or not past.size:
        past = full((batch, heads, total, depth), 0, new.dtype)
    rows = max(past.shape[2], total)
    roomy = b.pad(past, [(0, 0), (0, 0), (0, rows - past.shape[2]), (0, 0)])
    checked = b.gather(iota(rows), positions)  # a row past the end would land in the next head
    places = b.reshape(iota(batch * heads) * rows, (batch, heads, 1)) + b.expand_dims(checked, 1)
    flat = b.scatter(b.reshape(roomy, (-1, depth)), b.reshape(places, (-1,)), b.reshape(new, (-1, depth)))
    return b.reshape(flat, roomy.shape)


def _for_each_head(cache: Value, heads: int) -> Value:
    batch, groups, *rest = cache.shape
    return b.reshape(
        b.broadcast(b.expand_dims(cache, 2), (batch, groups, heads // groups, *rest)), (batch, heads, *rest)
    )


@contrib("GroupQueryAttention", note="a float cache, and no sinks")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    score_bias: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[Value]:
    """The past may be longer than what it holds. New rows follow the valid ones, unless they are the whole sequence."""
    if smooth_softmax == 1 or any(other is not None for other in others):
        raise Unsupported("attention sinks, a smooth softmax, a quantized cache and built-in norms are not supported")
    (batch, tokens), total = query.shape[:2], integer(total_length, "total sequence length")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split(b.reshape(query, (batch, tokens, sum(counts), -1)), counts, 2)
    query = b.reshape(query, (batch, tokens, num_heads, -1))
    key, value = (b.reshape(x, (batch, tokens, kv_num_heads, -1)) for x in (key, value))
    last = b.reshape(b.cast(last_positions, "int64"), (batch, 1))
    positions = (full((batch, 1), 0, "int64") if tokens == total else last + (1 - tokens)) + iota(tokens)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the tables of cosines and sines")
        angles = positions if position_ids is None else position_ids
        query, key = (_rotated(x, cos, sin, angles, rotary_interleaved) for x in (query, key))
    query, key, value = (b.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    keys, values = _appended(past_key, key, positions, total), _appended(past_value, value, positions, total)

    scores = b.matmul(query, b.transpose(_for_each_head(keys, num_heads), (0, 1, 3, 2))) * (
        scale or query.shape[3] ** -0.5
    )
    if softcap > 0:
        scores = b.activate(scores / softcap, "tanh") * softcap
    if score_bias is not None:
        scores = scores + b.pad(score_bias, [(0, 0)] * 3 + [(0, keys.shape[2] - score_bias.shape[3])])
    distances = b.reshape(positions, (batch, 1, tokens, 1)) - along(iota(keys.shape[2]), 3, 4)
    seen = (distances >= 0) & (distances < local_window_size) if local_window_size >= 0 else distances >= 0
    shares = b.softmax(scores + b.where(seen, constant(0, scores.dtype), -math.inf))
    blended = b.transpose(b.matmul(shares, _for_each_head(values, num_heads)), (0, 2, 1, 3))
    return [b.reshape(blended, (batch, tokens, -1)), keys, values]
