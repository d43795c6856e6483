"""Operators that pick or place elements by index."""

import math

import numpy as np

from offramp.frontends.onnx.registry import REFUSED, Integers, choice, converts, integer
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import along, full, iota
from offramp.ir.refusals import DATA_DEPENDENT_SHAPE

REFUSED |= dict.fromkeys(["ImageDecoder", "Unique"], DATA_DEPENDENT_SHAPE)

converts("Gather")(lambda x, indices, *, axis=0: b.gather(x, indices, axis))
converts("GatherElements")(lambda x, indices, *, axis=0: b.gather_elements(x, indices, axis))
converts("GatherND")(lambda x, indices, *, batch_dims=0: indexing.gather_nd(x, indices, batch_dims))


def _reduction(name: str) -> str:
    return "replace" if name == "none" else name


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return indexing.scatter_elements(x, indices, updates, axis, _reduction(reduction))


@converts("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return indexing.scatter_nd(x, indices, updates, _reduction(reduction))


@converts("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, mode: str = "linear", axis: int = -2
) -> Value:
    axis = b.axis_of(cache, axis)
    at = along(iota(update.shape[axis]), axis, cache.rank)
    if starts is not None:
        at = at + along(starts, 0, cache.rank)
    if choice("mode", mode, "linear", "circular") == "circular":
        at = at % cache.shape[axis]
    return indexing.scatter_elements(cache, b.broadcast(at, update.shape), update, axis)


@converts("OneHot", note="constant depth")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, at, (off, on) = integer(depth, "depth"), b.cast(indices, "int64"), indexing.unstack(values, 0)
    return indexing.one_hot(b.where(at < 0, at + count, at), count, on, off, axis)


@converts("TopK", note="with a live k, the results are bounded")
def top_k(x: Value, k: Integers, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """Without `sorted`, any order will do."""
    return indexing.top_k(x, integer(k, "k"), axis, bool(largest))


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return indexing.reverse_sequence(x, lengths, time_axis, batch_axis)


@converts("TfIdfVectorizer", note="integer tokens")
def tf_idf(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> Value:
    tokens, length = b.reshape(b.cast(x, "int64"), (math.prod(x.shape[:-1]), -1)), x.shape[-1]
    counts = []
    for n, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:], start=1):
        grams = constant(pool.reshape(-1, n))
        count = full((tokens.shape[0], grams.shape[0]), 0, "float32")
        widest_gap = 1 if n == 1 else min(max_skip_count + 1, (length - 1) // (n - 1))
        for gap in range(1, widest_gap + 1) if min_gram_length <= n <= max_gram_length else ():
            windows = np.arange(length - gap * (n - 1))[:, None] + gap * np.arange(n)
            found = b.equal(b.gather(tokens, windows[:, None], 1), grams)
            count += b.reduce("sum", b.reduce("min", b.cast(found, "float32"), 3), 1)
        counts.append(count)
    scores = b.concat(counts, 1)
    if choice("mode", mode, "TF", "IDF", "TFIDF") != "TF":
        scores = (b.minimum(scores, 1) if mode == "IDF" else scores) * (weights or 1)
    table = full((max(ngram_indexes) + 1, scores.shape[0]), 0, "float32")
    return b.reshape(
        b.transpose(b.scatter(table, ngram_indexes, b.transpose(scores, (1, 0))), (1, 0)), (*x.shape[:-1], -1)
    )
