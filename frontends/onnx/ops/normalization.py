"""Normalization layers."""

from offramp.frontends.onnx.registry import NodeInfo, converts
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import local_response_norm
from offramp.ir.refusals import Unsupported


def _per_channel(vector: Value, x: Value) -> Value:
    return b.reshape(b.cast(vector, x.dtype), (*vector.shape, *[1] * (x.rank - 1 - vector.rank)))


@converts("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: NodeInfo,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    """`spatial` shows in the shape of the statistics."""
    if node.outputs > 1 and not training_mode:
        raise Unsupported("it is in training mode; export the model in evaluation mode")
    running = []
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centred = x - b.reduce("mean", x, axes, keepdims=True)
        batch = b.reduce("mean", x, axes), b.reduce("mean", centred * centred, axes)
        pairs = zip((mean, variance), batch, strict=True)
        running = [old * momentum + b.cast(new, old.dtype) * (1 - momentum) for old, new in pairs]
        mean, variance = batch
    scale, bias, mean, variance = (_per_channel(vector, x) for vector in (scale, bias, mean, variance))
    gain = scale / b.elementwise("sqrt", variance + epsilon)
    return [x * gain + (bias - mean * gain), *running]


@converts("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return b.normalize(x, range(2, x.rank), epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


@converts("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Opset 18 has a scale and bias per group, and later ones per channel."""
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} groups")
    normal = b.normalize(b.reshape(x, (x.shape[0], num_groups, -1)), 2, epsilon)
    if scale.size == x.shape[1]:
        normal = b.reshape(normal, x.shape)
    return b.reshape(normal * _per_channel(scale, normal) + _per_channel(bias, normal), x.shape)


@converts("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """`stash_type` asks for float32 or less, and nothing is computed in less."""
    axes = range(b.axis_of(x, axis), x.rank)
    y = b.normalize(x, axes, epsilon) * scale
    mean = b.reduce("mean", x, axes, keepdims=True)
    deviation = b.elementwise("sqrt", b.reduce("mean", (x - mean) * (x - mean), axes, keepdims=True) + epsilon)
    return [y if bias is None else y + bias, b.cast(mean, "float32"), b.cast(1 / deviation, "float32")]


@converts("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ValueError(f"p is {p}, not 1 or 2")
    total = b.reduce("sum", x * x if p == 2 else b.elementwise("abs", x), axis, keepdims=True)
    return b.where(b.equal(total, 0), 0, x / (b.elementwise("sqrt", total) if p == 2 else total))


@converts("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return local_response_norm(x, 1, ((size - 1) // 2, size // 2), bias, alpha / size, beta)
