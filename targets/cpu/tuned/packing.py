"""Plans `kernels/packing.h`: a convolution's input as a product takes it."""

from dataclasses import dataclass

from offramp.ir import TensorType
from offramp.targets.cpu.isa import Product
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.shape import Fields, element, item_size
from offramp.targets.layers.definitions import Convolution

_CENTRE = 74  # more than half of 128, because the limit above it is on the sum of two codes


def sign_offset(type: TensorType, signed: bool) -> int:
    """What flipping the sign bit adds to a code, if that is needed to make codes signed, or unsigned."""
    half = 1 << (8 * item_size(type) - 1)
    return 0 if type.storage.startswith("u") != signed else -half if signed else half


def repeated(value: int, size: int) -> str:
    """A 32-bit word filled with a value of `size` bytes, as C."""
    word = sum((value % (1 << 8 * size)) << shift for shift in range(0, 32, 8 * size))
    return f"{word:#x}u" if word else ""


@dataclass(frozen=True)
class Packing:
    input: TensorType
    product: Product
    target: Target
    groups: int
    top: int
    left: int
    least_width: int
    in_place: bool = False
    depth: int = 0  # operands in a packed pixel, where they are not just a group's channels

    @staticmethod
    def of(layer: Convolution, product: Product, target: Target) -> "Packing":
        window, source = layer.window, layer.input
        width = (window.output_size(*source.shape[1:3])[1] - 1) * window.strides[1] + window.span(1)
        return Packing(source, product, target, layer.groups, window.pads[0][0], window.pads[1][0], width)

    @property
    def _packed_channels(self) -> int:
        return self.depth or self.input.shape[3] // self.groups

    @property
    def saturates(self) -> bool:
        return self.input.quant is not None and self.target.products[self.product].saturates

    @property
    def offset(self) -> int:
        """What is added to each code. For a product that saturates, it also lowers a high zero point."""
        form = self.target.products[self.product]
        if not self.input.quant or item_size(self.input) != self.product.size or form.either_sign:
            return 0
        offset = sign_offset(self.input, form.signed_input)
        return min(offset, _CENTRE - self.input.quant.zero_point) if form.saturates else offset

    @property
    def zero(self) -> int:
        return self.input.quant.zero_point + self.offset if self.input.quant else 0

    @property
    def width(self) -> int:
        return max(self.least_width, self.left + self.input.shape[2])

    @property
    def row_bytes(self) -> int:
        return self.width * self._packed_channels * self.product.size

    def fields(self) -> Fields:
        (_, height, width, channels), size = self.input.shape, self.product.size
        return {
            "product": self.product.name,
            "type": element(self.input),
            "height": height,
            "width": width,
            "channels": channels,
            "top": self.top,
            "left": self.left,
            "packed_width": self.width,
            "packed_channels": self._packed_channels,
            "offset": repeated(self.offset, size),
            "lowest": self.input.quant.limits[0] + self.offset if self.input.quant and size == 1 else 0,
            "padding": repeated(self.zero, size),
            "in_place": self.in_place,
        }
