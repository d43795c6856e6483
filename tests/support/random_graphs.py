"""Seeded random modules that look like imported ONNX models: channels-first, with transposes around each layer.

module = random_module(seed)
outputs = ir.evaluate_module(module, random_feed(module, seed))
"""

import numpy as np

from offramp import ir
from offramp.ir import builder as b
from offramp.ir import control

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
MAX_ELEMENTS = 4096


class _Grower:
    """Each `grow_` method makes a new value from a map [N, C, H, W], or returns None where it does not fit."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.maps = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, *shape, scale=1.0):
        return ir.constant((scale * self.rng.standard_normal(shape)).astype(np.float32))

    def partner(self, fits):
        return self.pick(*[value for value in self.maps if fits(value.shape)])

    def window(self, x):
        kernel = [self.pick(*(k for k in (1, 2, 3) if k <= extent)) for extent in x.shape[2:]]
        pads = [(self.pick(0, k // 2), self.pick(0, k // 2)) for k in kernel]
        return ir.Window(kernel, (self.pick(1, 1, 2),) * 2, pads=pads)

    def filters(self, x, window):
        groups = self.pick(1, 1, x.shape[1])
        count, depth = groups * self.pick(1, 2) if groups > 1 else self.pick(1, 4, 6), x.shape[1] // groups
        weights = self.numbers(count, *window.kernel, depth, scale=(depth * window.taps) ** -0.5)
        return weights, self.numbers(count, scale=0.3), window, groups

    def grow_conv(self, x):
        return b.transpose(b.conv2d(b.transpose(x, TO_LAST), *self.filters(x, self.window(x))), TO_FIRST)

    grow_another_conv = grow_a_third_conv = grow_conv

    def grow_transposed_conv(self, x):
        window = ir.Window((self.pick(2, 3, 4),) * 2, (2, 2), pads=((self.pick(0, 1), 0), (0, self.pick(0, 1))))
        return b.transpose(b.conv2d_transpose(b.transpose(x, TO_LAST), *self.filters(x, window)), TO_FIRST)

    def grow_pool(self, x):
        return b.transpose(self.pick(b.max_pool2d, b.avg_pool2d)(b.transpose(x, TO_LAST), self.window(x)), TO_FIRST)

    def grow_resize(self, x):
        rows, columns = (np.arange(2 * extent) // 2 for extent in x.shape[2:])
        return b.transpose(b.resize2d(b.transpose(x, TO_LAST), rows, columns), TO_FIRST)

    def grow_batch_norm(self, x):
        return x * self.numbers(x.shape[1], 1, 1) + self.numbers(x.shape[1], 1, 1)

    def grow_arithmetic(self, x):
        shape = self.pick((), (x.shape[1], 1, 1), (x.shape[3],), x.shape)
        other = self.pick(self.numbers(*shape), self.numbers(*shape), 0.0, 1.0)
        op = self.pick("add", "sub", "mul", "maximum", "minimum", "prelu")
        return self.pick(b.elementwise(op, x, other), b.elementwise(op, other, x), x / 1.5)

    def grow_activation(self, x):
        named = [ir.Activation(kind) for kind in ("sigmoid", "tanh", "hard_swish", "silu")]
        return b.activate(x, self.pick(ir.RELU, ir.RELU, ir.RELU6, ir.Activation("leaky_relu", 0.1), *named))

    def grow_spelled_activation(self, x):
        ramp = b.activate(x + 3, ir.RELU6)
        return self.pick(x * b.activate(x, "sigmoid"), x * ramp / 6, ramp / 6, x * (ramp * (1 / 6)))

    def grow_join(self, x):
        other = self.partner(lambda shape: all(n in (1, m) for n, m in zip(shape, x.shape, strict=True)))
        return self.pick(x + other, other - x, x * b.activate(other, "sigmoid"))

    def grow_concat(self, x):
        axis = self.pick(1, 1, 2, 3)
        other = self.partner(lambda shape: np.array_equal(np.delete(shape, axis), np.delete(x.shape, axis)))
        return b.concat([x, other], axis)

    def grow_slice(self, x):
        axis = self.pick(1, 2, 3)
        return b.slice_axis(x, axis, self.pick(None, x.shape[axis] // 2), None, self.pick(1, 1, 2, -1))

    def grow_pad(self, x):
        pads = [(0, 0), (0, self.pick(0, 0, 0, 1)), (self.pick(0, 1), 1), (1, self.pick(0, 2))]
        return b.pad(x, pads, self.pick(0, 0, 0, 0.5))

    def grow_reduce(self, x):
        return b.reduce(self.pick("mean", "max", "sum"), x, self.pick((2, 3), (2, 3), 1, 3), keepdims=True)

    def grow_softmax(self, x):
        return b.softmax(x, self.pick(1, 1, 2, 3))

    def grow_normalize(self, x):
        return b.normalize(x, self.pick(1, (2, 3), 3), 0.1)

    def grow_shuffle(self, x):
        batch, channels, height, width = x.shape
        if channels % 2:
            return None
        return b.reshape(b.transpose(b.reshape(x, (batch, 2, -1, height, width)), (0, 2, 1, 3, 4)), x.shape)

    def grow_rearrangement(self, x):
        moved = b.transpose(x, (0, *1 + self.rng.permutation(3)))
        return self.pick(moved, b.reshape(moved, x.shape))

    def grow_sequence(self, x):
        flat = b.reshape(x, (*x.shape[:2], -1))
        return b.reshape(b.activate(flat * self.numbers(x.shape[1], 1), ir.RELU), x.shape)

    def grow_dense(self, x):
        flat = b.reshape(x, (x.shape[0], -1))
        weights = self.numbers(4, flat.shape[1], scale=flat.shape[1] ** -0.5)
        return b.reshape(b.dense(flat, weights, self.numbers(4)), (-1, 4, 1, 1))

    def grow_loop(self, x):
        def body(count, y):
            return [count + 1, self.grow_sequence(self.grow_spelled_activation(y)) / 4 + x]

        return control.while_loop(lambda count, _: count < 2, body, [ir.constant(0), b.convert(x, None)])[1]

    def grow_branch(self, x):
        flag = b.reduce("sum", x) > 0.123
        return control.cond(flag, lambda: [x, self.grow_batch_norm(x)], lambda: [-x, self.grow_activation(x)])[1]

    def round_off(self, x):
        quant = ir.Quant.of(*self.pick(("uint8", 0.031, 120), ("int8", 0.043, 0), ("uint8", 0.023, 0)))
        return self.pick(b.convert(x, quant), b.convert(b.convert(x, quant), None))


CONTROL = ("loop", "branch")
STEPS = tuple(name[5:] for name in vars(_Grower) if name.startswith("grow_") and name[5:] not in CONTROL)


def random_module(seed, steps=12, kinds=STEPS, quantized=False):
    """`steps` source nodes of the given `kinds`, named n0, n1, ... with tensors t0, t1, ...

    With `quantized`, some values are rounded to 8 bits, as in a QDQ model. Outputs are always float32.
    """
    grower = _Grower(seed)
    shape = (grower.pick(1, 1, 2), grower.pick(1, 3, 4), grower.pick(1, 5, 6, 8), grower.pick(4, 6, 7))
    x = ir.parameter(ir.TensorType(shape), "x")
    grower.maps.append(x)
    unread = {x: None}
    while len(grower.maps) <= steps:
        index, kind = len(grower.maps) - 1, grower.pick(*kinds)
        source = grower.pick(*[grower.maps[-1]] * 4, grower.pick(*grower.maps))
        with ir.originating_from(ir.Origin(f"n{index}", kind)):
            value = getattr(grower, f"grow_{kind}")(source)
            if value is None or value.size > MAX_ELEMENTS:
                continue
            if quantized and grower.pick(True, False):
                value = grower.round_off(value)
        grower.maps.append(ir.set_label(value, f"t{index}"))
        unread.pop(source, None)
        unread[value] = None
    results = [b.convert(value, None) for value in dict.fromkeys([*unread, grower.pick(*grower.maps[1:])])]
    return ir.Module(ir.Function("main", [x], results), ("x",), tuple(f"y{slot}" for slot in range(len(results))))


def random_feed(module, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(value.shape).astype(value.dtype) for name, value in module.inputs.items()}
