"""Instruction sets: each is a header in `kernels/isa/` and a record of how it multiplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offramp.targets.cpu.headers import header_constant


@dataclass(frozen=True)
class Product:
    """`enum product`: what one step of a register tile multiplies."""

    name: str
    dtype: str  # of weights in registers
    steps: int = 1  # it takes this many steps at a time,
    rows: int = 1  # and this many rows

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def depth(self) -> int:
        """Input channels per step."""
        return 4 // self.size


FMA_F32 = Product("FMA_F32", "float32")
DOT2_I16 = Product("DOT2_I16", "int16")
DOT4_I8 = Product("DOT4_I8", "int8")
DOT8_I8 = Product("DOT8_I8", "int8", steps=2, rows=2)
DOT16_I8 = Product("DOT16_I8", "int8", steps=4)
MATRIX_I8 = Product("MATRIX_I8", "int8")


@dataclass(frozen=True)
class ProductForm:
    """How an instruction set computes a product."""

    registers: Callable[[int, int], int]  # what a tile of mr x nv needs beside its sums
    block_steps: int = 1  # steps in one turn of the loop
    row_loads: float = 1  # for each row and step
    batch: Callable[[int, int], int] | None = (
        None  # if it is a chain of instructions: how many go through each together
    )
    signed_input: bool = True
    either_sign: bool = False  # it has an instruction for each signedness
    planar: bool = False  # weights come as every lane's first half, and then every lane's second
    saturates: bool = False  # it gives halves of 16 bits: see kernels/halves.h
    weight_floor: int = -(2**15)  # a lower weight could overflow


@dataclass(frozen=True, eq=False)
class InstructionSet:
    header: str
    lanes: int  # 32-bit lanes in a vector
    registers: int
    products: Mapping[Product, ProductForm]
    depthwise_tile: tuple[int, int]  # the most sums, and vectors of channels, that kernels/depthwise.h can hold


def _broadcasting(spare: int) -> ProductForm:
    """Holds a step's weights, and broadcasts each row from memory in turn."""
    return ProductForm(lambda mr, nv: (nv if mr > 1 else 1) + spare)


def _x86(header: str, lanes: int, registers: int, vnni: bool) -> InstructionSet:
    byte_dot = replace(_broadcasting(1 if vnni else 2), signed_input=False, saturates=not vnni)
    products = {FMA_F32: _broadcasting(1), DOT2_I16: _broadcasting(1 if vnni else 2), DOT4_I8: byte_dot}
    return InstructionSet(header, lanes, registers, products, (min(registers - 4, 24), 4))


_NEON_STEPS = header_constant("isa/neon_common.h", "BLOCK_STEPS")
_NEON_BATCH = header_constant("isa/neon.h", "BATCH")
_BY_LANE = ProductForm(lambda mr, nv: mr + 4, _NEON_STEPS, row_loads=1 / _NEON_STEPS)


def _lines(length: int, count: int) -> int:
    """How many of a tile's `count` rows or columns make a batch: `lines_per_batch` in neon.h."""
    return max(lines for lines in range(1, max(_NEON_BATCH // length, 1) + 1) if count % lines == 0)


_BROADCAST_CHAIN = ProductForm(
    lambda mr, nv: nv + _lines(nv, mr) * (nv + 2),
    _NEON_STEPS,
    row_loads=2,
    batch=lambda mr, nv: _lines(nv, mr) * nv,
    planar=True,
    weight_floor=-127,
)
_REVERSED_CHAIN = ProductForm(
    lambda mr, nv: mr + _lines(mr, nv) * mr + (3 if mr > 4 else 4 if mr > 2 else 8),
    _NEON_STEPS,
    batch=lambda mr, nv: _lines(mr, nv) * mr,
    weight_floor=-127,
)


def _neon(header: str, byte_products: Mapping[Product, ProductForm]) -> InstructionSet:
    products = {FMA_F32: _BY_LANE, DOT2_I16: replace(_BY_LANE, planar=True), **byte_products}
    return InstructionSet(header, 4, 32, products, (12, 4))


PORTABLE = InstructionSet("portable.h", 4, 16, {FMA_F32: _broadcasting(1), DOT2_I16: _broadcasting(2)}, (12, 4))
AVX2 = _x86("avx2.h", 8, 16, vnni=False)
AVX512 = _x86("avx512.h", 16, 32, vnni=False)
AVX512_VNNI = _x86("avx512_vnni.h", 16, 32, vnni=True)
AMX = replace(
    AVX512_VNNI,
    header="amx.h",
    products={**AVX512_VNNI.products, MATRIX_I8: ProductForm(lambda mr, nv: 0, either_sign=True)},
)
NEON = _neon("neon.h", {DOT4_I8: _BROADCAST_CHAIN, DOT16_I8: _REVERSED_CHAIN})
NEON_DOT = _neon("neon_dot.h", {DOT4_I8: _BY_LANE})
NEON_I8MM = _neon("neon_dot.h", {DOT4_I8: _BY_LANE, DOT8_I8: replace(_BY_LANE, registers=lambda mr, nv: mr + 5)})
NEON_ARMV7 = InstructionSet(
    "neon_armv7.h",
    4,
    16,
    {
        FMA_F32: _broadcasting(2),
        DOT2_I16: replace(_broadcasting(2), planar=True),
        DOT4_I8: replace(_broadcasting(4), row_loads=2, planar=True, weight_floor=-127),
    },
    (8, 2),
)
RVV = InstructionSet(
    "rvv.h", 4, 32, {FMA_F32: _broadcasting(2), DOT2_I16: ProductForm(lambda mr, nv: 2 * nv + 3, planar=True)}, (16, 4)
)
