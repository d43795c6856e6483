"""Seeded layers and networks of bytes, and running them as a Cortex-M library under QEMU."""

import shutil

import numpy as np

from offramp import ir
from offramp.deploy.firmware.emulation import QEMU, EmulatedFirmware
from offramp.deploy.firmware.writer import write_firmware
from offramp.deploy.loader.bundle import read_bundle
from offramp.ir import Activation, Window
from offramp.ir.window import NO_PADS
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.layers.lowering import simulate
from support.random_layers import ACTIVATIONS, Draw
from support.tools import require

CORES = ("cortex-m4", "cortex-m55")
BYTES = ("int8", "int8", "uint8")
CLIPS = (None, ir.RELU, Activation("clip", -1, 2))
SAME = Window((3, 3), pads=((1, 1), (1, 1)))


def require_qemu():
    require(shutil.which(QEMU), QEMU)


class Bytes(Draw):
    """Each of `KINDS` gives the result of one layer that has a Cortex-M kernel."""

    KINDS = (
        "window_layer",
        "pointwise",
        "one_row",
        "channelwise",
        "channelwise",
        "add",
        "table",
        "pooled",
        "normalized",
    )

    def __init__(self, seed):
        super().__init__(seed)
        self.power_of_two = False

    def codes(self, span=8.0):
        quant = self.quant(*BYTES, span=span)
        return self.pick(quant, ir.Quant.of(quant.dtype, quant.scale, quant.limits[0]))

    def weighted(self, op, x, shape, plain=False, **attrs):
        weights, _ = self.filters(x, shape, "int8")
        quant = self.pick(weights.quant, ir.Quant.of("int8", weights.quant.scales[0]))
        weights = ir.constant(np.maximum(weights.data, self.pick(-127, -127, -128)), quant=quant)
        bias = ir.constant(self.rng.standard_normal(shape[0]), "float32")
        if plain or self.rng.random() < 0.75:
            quant, activation = self.codes(8 if plain else self.pick(8, 8, 0.02)), self.pick(*CLIPS)
        else:
            quant, activation = self.quant(), self.pick(*ACTIVATIONS)
        return self.node(op, x, weights, bias, quant=quant, activation=activation, **attrs)

    def layer(self, x, filters, window=SAME, groups=1, plain=True):
        shape = (filters, *window.kernel, x.shape[3] // groups)
        return self.weighted("conv2d", x, shape, plain, window=window, groups=groups)

    def window_layer(self):
        window = self.pick(SAME, self.window(4))
        x = self.map(window, self.pick(1, 3, 8, 16, 21, 48), self.codes(), extra=6)
        return self.layer(x, self.pick(self.size(1, 20), 16, 72), window, plain=False)

    def pointwise(self):
        x = self.live((1, self.size(1, 5), self.size(1, 5), self.pick(5, 16, 64, 300, 1200)), self.codes())
        return self.layer(x, self.pick(self.size(1, 70), 32), Window((1, 1)), plain=False)

    def one_row(self):
        x = self.live((self.pick(1, 1, 2), self.pick(7, 16, 128, 640)), self.codes())
        return self.weighted("dense", x, (self.pick(self.size(1, 40), 16, 150, 272), x.shape[1]))

    def channelwise(self):
        window, channels = self.pick(SAME, self.window()), self.pick(4, 7, 24, 70, 136)
        x = self.map(window, channels, self.codes(), extra=self.pick(3, 14))
        return self.layer(x, channels, window, channels, plain=False)

    def add(self, x=None, y=None):
        shape = x.shape if x else (self.size(1, 4), self.pick(16, self.size(1, 50)))
        operands = [value or self.live(shape, self.codes()) for value in (x, y)]
        return self.node(self.pick("add", "sub"), *operands, quant=self.codes(12), activation=self.pick(*CLIPS))

    def table(self, x=None):
        x = x or self.live((self.size(1, 99),), self.codes())
        return self.node("activation", x, activation=self.pick(*ACTIVATIONS[4:]), quant=self.codes(4))

    def pooled(self):
        x = self.map(window := self.window(4), self.pick(1, 3, 8, 21), self.codes(), extra=5)
        if self.pick(True, False):
            return self.node("max_pool2d", x, window=window, quant=x.quant)
        window = self.pick(Window(x.shape[1:3]), Window(window.kernel, window.strides, pads=window.pads))
        attrs = {"counted_pads": self.pick(window.pads, NO_PADS), "rounding": self.pick(None, "ties_away")}
        return self.node("avg_pool2d", x, window=window, quant=self.pick(x.quant, self.codes()), **attrs)

    def normalized(self):
        x = self.live((self.size(1, 4), self.size(1, 300)), self.codes(self.pick(4, 200)))
        return self.node("softmax", x, axis=1, quant=self.pick(self.codes(1), None))

    def network(self, size=24, layers=7):
        """Wide at first, as real ones are, with residual sums and strides."""
        x = self.live((1, size, self.size(size // 2, size), self.pick(1, 3)), self.codes())
        x = self.layer(x, self.pick(8, 10, 16))
        for _ in range(layers):
            channels, strided = x.shape[3], Window((3, 3), (2, 2), pads=((self.size(0, 1), 1), (1, 1)))
            match self.size(0, 5):
                case 0:
                    x = self.add(x, self.layer(self.layer(x, 2 * channels, Window((1, 1))), channels))
                case 1:
                    x = self.layer(x, channels, self.pick(SAME, strided), channels)
                case 2:
                    x = self.layer(x, self.pick(8, 12, 18), self.pick(SAME, strided, Window((1, 1))))
                case 3:
                    x = self.node("max_pool2d", x, window=strided, quant=x.quant)
                case 4:
                    x = self.add(self.layer(x, 8, Window((1, 1))), self.layer(x, 8))
                case 5:
                    x = self.table(x)
        return self.node("avg_pool2d", x, window=Window(x.shape[1:3]), counted_pads=NO_PADS, quant=x.quant)

    def module(self, results):
        inputs, outputs = ([f"{side}{n}" for n in range(len(of))] for side, of in (("x", self.params), ("y", results)))
        return ir.Module(ir.Function("main", self.params, results), tuple(inputs), tuple(outputs))

    def feed(self, module):
        return {name: self.data(value.type) for name, value in module.inputs.items()}


def emulated(module, core, folder, **keywords):
    """The monitor that runs it has guards around the arena, and fails a run that writes to them."""
    require_qemu()
    write_firmware(module, MICROCONTROLLERS[core], folder, **keywords)
    return EmulatedFirmware(read_bundle(folder))


def assert_gives_the_definitions_bytes(model, module, feed):
    expected = simulate(module.main, list(feed.values()))
    for value, actual, wanted in zip(module.outputs, model.run(feed), expected, strict=True):
        node, wanted = (
            value.node,
            np.where(np.abs(wanted, dtype=float) < np.finfo("float32").tiny, 0, wanted),
        )  # as targets flush
        np.testing.assert_array_equal(actual, wanted, f"{node.op} {node.inputs} {dict(node.attrs)} {value.quant}")
