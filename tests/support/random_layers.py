"""Seeded layers of every kind, with odd sizes, every storage type and extreme values."""

import numpy as np

from offramp import ir
from offramp.ir import Activation, Quant, TensorType, Window
from offramp.ir import builder as b
from offramp.ir.traits import FUNCTIONS

CODES = ("uint8", "int8", "uint8", "int16", "uint16")
ACTIVATIONS = (
    None,
    None,
    ir.RELU,
    Activation("clip", -1, 2),
    Activation("leaky_relu", 0.1),
    Activation("hard_sigmoid", 0.2, 0.5),
    Activation("hard_swish"),
    Activation("sigmoid"),
    Activation("silu"),
)


class Draw:
    """Each of `KINDS` returns the result of one kernel's worth of nodes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.params = []
        self.power_of_two = self.rng.random() < 0.3

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def quant(self, *dtypes, span=8.0):
        dtype = self.pick(*(dtypes or (*CODES, None)))
        if dtype is None:
            return None
        bounds = np.iinfo(dtype)
        scale = span / (int(bounds.max) - int(bounds.min) + 1)
        if self.power_of_two:
            return Quant.of(dtype, 2 ** np.round(np.log2(scale)), rounding="half_up")
        return Quant.of(dtype, scale * self.rng.uniform(0.7, 1.4), self.size(bounds.min, bounds.max))

    def data(self, type):
        if not type.quant:
            return (2 * self.rng.standard_normal(type.shape)).astype("float32")
        low, high = type.quant.limits
        codes = self.rng.integers(low, high + 1, type.shape)
        return np.where(self.rng.random(type.shape) < 0.2, self.pick(low, high), codes).astype(type.storage)

    def live(self, shape, quant):
        self.params.append(ir.parameter(TensorType(tuple(shape), quant=quant)))
        return self.params[-1]

    def operand(self, shape, quant):
        if self.rng.random() < 0.6:
            return self.live(shape, quant)
        return ir.constant(self.data(TensorType(tuple(shape), quant=quant)), quant=quant)

    def node(self, op, *inputs, quant="any", **attrs):
        return ir.apply_all(op, inputs, attrs, self.quant() if quant == "any" else quant)[0]

    def filters(self, x, shape, *dtypes):
        spread = 1 / np.sqrt(np.prod(shape[1:]))
        bias = ir.constant(self.rng.standard_normal(shape[0]) * self.pick(1, 1, 1, 3000), "float32")
        if not x.quant:
            return ir.constant(self.rng.standard_normal(shape) * spread, "float32"), bias
        quant = self.quant(*(dtypes or ("int8", "int8", "int8", "uint8", "int16")), span=3 * spread)
        if quant.dtype != "uint8":
            scales = quant.scale * (1 if self.power_of_two else self.rng.uniform(0.5, 2, shape[0]))
            quant = Quant.of(quant.dtype, scales, axis=0)
        codes = self.data(TensorType(shape, quant=quant))
        return ir.constant(np.maximum(codes, -32767) if quant.dtype == "int16" else codes, quant=quant), bias

    def window(self, largest=5):
        kernel = self.size(1, largest), self.size(1, largest)
        pads = tuple((self.size(0, k - 1), self.size(0, k - 1)) for k in kernel)
        return Window(kernel, (self.size(1, 2), self.size(1, 3)), (self.pick(1, 1, 2), self.pick(1, 1, 3)), pads)

    def map(self, window, channels, quant, extra=12):
        size = [max(window.span(axis) - sum(window.pads[axis]), 1) + self.size(0, extra) for axis in (0, 1)]
        return self.live((self.pick(1, 1, 2), *size, channels), quant)

    def finished(self, op, x, weights, bias, residuals=True, **attrs):
        """The layer alone, or with one of the tails that its kernel absorbs."""
        tail = self.pick(None, None, "gains" if x.quant else "residual" if residuals else None)
        if tail == "gains":
            y = self.node(op, x, weights, bias, quant=None, activation=self.pick(*ACTIVATIONS[-3:]), **attrs)
            return self.node("mul", y, ir.constant(self.rng.uniform(0.5, 2, y.shape[-1]), "float32"))
        if not x.quant and tail is None and self.rng.random() < 0.3:
            y = self.node(op, x, weights, bias, quant=None, **attrs)
            return b.activate(y, "gelu")
        if tail == "residual":
            y = self.node(op, x, weights, bias, quant=None, **attrs)
            return self.node("add", self.live(y.shape, None), y, quant=None, activation=self.pick(*ACTIVATIONS))
        quant = "any" if x.quant else None
        return self.node(op, x, weights, bias, quant=quant, activation=self.pick(*ACTIVATIONS), **attrs)

    def conv(self):
        window, groups, depth = self.window(), self.pick(1, 1, 1, 2, 3), self.size(1, 20)
        x = self.map(window, groups * depth, self.quant())
        filters = self.filters(x, (groups * self.size(2, 40), *window.kernel, depth))
        return self.finished("conv2d", x, *filters, window=window, groups=groups)

    def dense(self):
        x = self.live((self.pick(1, 2, 7, 50, 700), self.pick(1, 3, 16, 33, 64, 600)), self.quant())
        return self.finished("dense", x, *self.filters(x, (self.size(1, 150), x.shape[1])))

    def bytewise(self):
        """Whole quads of channels, and weights that every byte product takes."""
        window, groups, depth = self.window(3), self.pick(1, 1, 2), self.pick(16, 20, 36, 100, 256, 300)
        x = self.map(window, groups * depth, self.quant("uint8", "int8"), extra=8)
        weights, bias = self.filters(x, (groups * self.size(24, 70), *window.kernel, depth), "int8")
        weights = ir.constant(np.maximum(weights.data, self.pick(-127, -127, -128)), quant=weights.quant)
        return self.finished("conv2d", x, weights, bias, window=window, groups=groups)

    def integer_sums(self):
        x = self.live((self.size(1, 9), 1200), Quant.of("uint8", 1, self.size(0, 255)))
        quant = Quant.of(self.pick("int8", "uint8"), 1)
        weights = ir.constant(self.data(TensorType((self.size(1, 40), 1200), quant=quant)), quant=quant)
        bias = ir.constant(np.zeros(weights.shape[0], "float32"))
        return self.node("dense", x, weights, bias, quant=Quant.of("int32", 1))

    def three_by_three(self):
        window = Window((3, 3), pads=((self.size(0, 1), self.size(0, 2)), (self.size(0, 2), self.size(0, 1))))
        x = self.map(window, self.pick(17, 32, 45, 150), self.quant("uint8", "int8", None), extra=self.pick(6, 30))
        filters = self.filters(x, (self.size(5, 70), 3, 3, x.shape[3]), "int8")
        return self.finished("conv2d", x, *filters, window=window, groups=1)

    def depthwise(self):
        window, channels = self.window(), self.size(2, 100)
        x = self.map(window, channels, self.quant(), extra=self.pick(4, 30))
        filters = self.filters(x, (channels, *window.kernel, 1))
        return self.finished("conv2d", x, *filters, residuals=False, window=window, groups=channels)

    def expansion(self):
        """Large enough that the convolution is computed inside the depthwise layer."""
        first = self.pick(Window((1, 1)), Window((3, 3), (2, 2), pads=((0, 1), (1, 1))))
        second, channels = self.window(), self.size(13, 70)
        side = first.strides[0] * (int(np.sqrt(70_000 / channels)) + 1)
        x = self.live((self.pick(1, 2), side + self.pick(0, 200), side, self.size(1, 3)), None)
        filters = self.filters(x, (channels, *first.kernel, x.shape[3]))
        y = self.node("conv2d", x, *filters, quant=None, window=first, groups=1, activation=ir.RELU6)
        filters = self.filters(y, (channels, *second.kernel, 1))
        return self.node("conv2d", y, *filters, quant=None, window=second, groups=channels)

    def matrices(self, shape, quant):
        """Perhaps behind a transpose, as the heads of attention are."""
        order = self.pick(None, (0, 2, 1, 3), (0, 2, 3, 1), (0, 1, 3, 2))
        if order is None:
            return self.live(shape, quant)
        return b.transpose(self.live([shape[axis] for axis in np.argsort(order)], quant), order)

    def heads_last(self, x):
        return self.pick(x, b.transpose(x, (0, 2, 1, 3)))

    def matmul(self):
        m, k, n = self.size(1, 20), self.pick(self.size(1, 40), self.size(1, 600)), self.size(1, 150)
        dtypes = self.pick((None,), ("uint8", "int8"), CODES)
        shapes = (self.pick(1, 2), 3, m, k), (1, self.pick(1, 3), k, n)
        make = self.operand if dtypes is CODES else self.matrices  # sums of 48 bits read through nothing
        left = (self.live if dtypes is CODES else make)(shapes[0], self.quant(*dtypes, span=2))
        right = self.pick(make, self.operand)(shapes[1], self.quant(*dtypes, span=2))
        return self.heads_last(self.node("matmul", left, right))

    def attention(self):
        queries, keys, depth = self.size(1, 70), self.pick(16, 19, 64, 100, 257), self.pick(3, 8, 30, 64)
        inputs, inner = self.pick(((None,), (None,)), (("uint8", "int8"), CODES), (CODES, CODES))
        keys = min(keys, 100) if inputs is CODES else keys  # longer sums of 16-bit values take separate kernels
        query = self.matrices((self.pick(1, 2), 2, queries, depth), self.quant(*inputs, span=2))
        key = self.matrices((1, self.pick(1, 2), depth, keys), self.quant(*inputs, span=2))
        value = self.matrices((1, 2, keys, self.size(1, 70)), self.quant(*inputs))
        scores = self.node("matmul", query, key, quant=self.quant(*inner, span=30))
        probabilities = self.masked(scores, self.quant(*inner, span=1))
        return self.heads_last(self.node("matmul", probabilities, value, quant=query.quant and self.quant()))

    def pool(self):
        window = self.window(4)
        x = self.map(window, self.size(1, 150), self.quant())
        if self.rng.random() < 0.5:
            return self.node("max_pool2d", x, window=window, quant=self.pick(x.quant, x.quant, "any"))
        window = self.pick(window, window, Window(x.shape[1:3]))
        counted = self.pick(window.pads, ((0, 0), (0, 0)))
        attrs = {"window": window, "counted_pads": counted, "rounding": self.pick(None, "ties_away", "xnnpack")}
        return self.node("avg_pool2d", x, quant=self.pick(x.quant, "any"), **attrs)

    def resize(self):
        x = self.map(Window((1, 1)), self.size(1, 50), self.quant(), extra=6)
        rows, columns = (self.rng.uniform(0, extent - 1, self.size(1, 12)) for extent in x.shape[1:3])
        rows, columns = self.pick((rows, columns), (rows.round(), columns.round()))
        attrs = {"rows": tuple(rows.tolist()), "columns": tuple(columns.tolist())}
        return self.node("resize2d", x, quant=self.pick(x.quant, "any"), **attrs)

    def shape(self):
        return (*(self.size(1, 5) for _ in range(self.size(0, 2))), self.pick(1, 4, 40, 300), self.pick(1, 3, 19, 70))

    def arithmetic(self):
        shape, op = self.shape(), self.pick("add", "sub", "mul", "div", "minimum", "maximum", "prelu")
        other = [self.pick(extent, 1) for extent in shape][self.size(0, len(shape)) :]
        operands = [self.live(shape, self.quant(*CODES)), self.operand(other, self.quant())][:: self.pick(1, -1)]
        return self.node(op, *operands, activation=None if op == "prelu" else self.pick(*ACTIVATIONS))

    def activation(self):
        curve = self.pick(*ACTIVATIONS[2:], *map(Activation, ("tanh", "gelu", "mish")), Activation("elu", 1))
        return self.node("activation", self.live(self.shape(), self.quant(*CODES)), activation=curve)

    def rearranged(self, x, quant):
        op, rank = self.pick("transpose", "slice", "concat", "pad", "broadcast"), x.rank
        if op == "transpose":
            attrs = {"axes": tuple(self.rng.permutation(rank).tolist())}
        elif op == "slice":
            ranges = [range(n)[self.size(0, n - 1) :: self.pick(1, 1, 2, -1)] for n in x.shape]
            attrs = {"starts": tuple(r.start for r in ranges), "steps": tuple(r.step for r in ranges)}
            attrs["shape"] = tuple(map(len, ranges))
        elif op == "pad":
            pads = [(self.size(0, 2), self.size(0, 2)) if axis >= rank - 2 else (0, 0) for axis in range(rank)]
            attrs = {"pads": tuple(pads[:: self.pick(1, -1)]), "value": self.pick(0, 1.5) if quant == "any" else 0}
        elif op == "broadcast":
            attrs = {"shape": (2, *(self.pick(1, 9) if extent == 1 else extent for extent in x.shape))}
        else:
            axis = self.size(0, rank - 1)
            shape = [self.size(1, 20) if at == axis else extent for at, extent in enumerate(x.shape)]
            other = self.operand(shape, self.pick(x.quant, self.quant()) if quant == "any" else x.quant)
            return self.node(op, x, other, axis=axis, quant=quant)
        return self.node(op, x, quant=quant, **attrs)

    def movement(self):
        x = self.live(self.shape(), self.quant(*CODES))
        if self.rng.random() < 0.5:
            x = b.transpose(x, self.rng.permutation(x.rank).tolist())
        return self.rearranged(x, self.pick(x.quant, "any"))

    def transposition(self):
        """Large enough for whole tiles, which need not divide it."""
        x = self.live((self.size(1, 2), self.size(4, 150), self.size(1, 2), self.size(4, 40)), self.quant())
        return b.transpose(x, self.pick((0, 3, 2, 1), (3, 0, 2, 1), (0, 2, 3, 1)))

    def convert(self):
        source, result = self.pick((None, self.quant(*CODES)), (self.quant(*CODES), self.quant()))
        return self.node("convert", self.rearranged(self.live(self.shape(), source), source), quant=result)

    def image_entry(self):
        x = b.transpose(self.live((1, 3, self.size(1, 30), self.size(1, 300)), None), (0, 2, 3, 1))
        x = b.pad(x, ((0, 0), (self.size(0, 3), 1), (self.size(0, 3), 0), (0, 0)))
        gains, offsets = (ir.constant(self.rng.uniform(0.5, 2, 3), "float32") for _ in range(2))
        return self.node("add", x * gains, offsets, quant=self.quant(*CODES))

    def masked(self, scores, quant):
        """A softmax, perhaps under a mask that empties some rows."""
        if self.rng.random() < 0.5:
            return self.node("softmax", scores, axis=scores.rank - 1, quant=quant)
        shape = [self.pick(extent, extent, 1) for extent in scores.shape][self.size(0, 1) :]
        blocked = self.rng.choice([0, 0, -1.5, -1e9, -np.inf], shape)
        mask = self.pick(ir.constant(blocked, "float32"), None) or self.live(shape, None)
        return self.node("masked_softmax", scores, mask, axis=scores.rank - 1, zeroes_empty_rows=True, quant=quant)

    def rows(self):
        """Softmax and layer norm, which have kernels for floats too."""
        quant = self.quant()
        x = self.live((*self.shape()[:-1], self.pick(16, 19, 64, 70, 257, *([1, 2, 3, 4] if quant else []))), quant)
        if quant or self.rng.random() < 0.5:
            return self.masked(x, quant and self.quant(span=1))
        return self.node("normalize", x, axes=(x.rank - 1,), epsilon=1e-5, quant=None)

    def function(self):
        x, op = self.live(self.shape(), self.quant(*CODES)), self.pick(*FUNCTIONS)
        return self.node(op, x, *([ir.constant(self.pick(1.5, -1.0))] if op == "pow" else []))

    def sampling(self):
        x = self.map(Window((1, 1)), self.size(1, 80), self.quant(), extra=6)
        grid = self.operand((x.shape[0], self.size(1, 4), self.size(1, 9), 2), self.quant(span=3))
        return self.node("grid_sample", x, grid, align_corners=self.pick(False, True))

    def statistics(self):
        x = self.live(self.shape(), self.quant(*CODES))
        first, op = self.size(0, x.rank - 1), self.pick("reduce", "normalize", "arg_reduce")
        axes = tuple(range(first, self.size(first, x.rank - 1) + 1))
        if op == "reduce":
            return self.node(op, x, axes=axes, kind=self.pick("sum", "mean", "min", "max"))
        if op == "normalize":
            return self.node(op, x, axes=axes, epsilon=1e-5)
        return self.node(op, x, kind=self.pick("min", "max"), axis=first, quant=None)


KINDS = (
    *("conv", "dense", "three_by_three", "depthwise") * 2,
    *("bytewise", "expansion", "integer_sums", "matmul", "pool", "resize", "arithmetic", "activation"),
    *("movement", "transposition", "convert", "image_entry", "statistics", "rows", "attention", "function", "sampling"),
)


def random_layer(seed):
    """A function and arguments for it. Seeds take the kinds in turn."""
    draw, kind = Draw(seed), KINDS[seed % len(KINDS)]
    result = getattr(draw, kind)()
    return ir.Function(f"{kind}_{seed}", draw.params, [result]), [draw.data(value.type) for value in draw.params]


def softmax_of_short_rows(seed):
    """Enough rows for each to take a lane, and some left over."""
    draw = Draw(seed)
    dtypes = CODES if seed % 2 else ("uint8", "int8")
    x = draw.live((draw.size(40, 90), draw.size(1, 4) if seed % 2 else 16), draw.quant(*dtypes))
    y = draw.node("softmax", x, axis=1, quant=draw.quant(*dtypes, span=1))
    return ir.Function(f"short_rows_{seed}", draw.params, [y]), [draw.data(x.type)]
