"""The primitives for Helium, the vector extension of the Cortex-M55 and M85.

Its `vmladava` adds 16 products of bytes to an even-numbered general register. There are eight of those, which decides
the tiles: 4 pixels by 2 filters, or 1 pixel by 8. A vector instruction takes two cycles, and the second overlaps the
next instruction if that is for another unit, so loads, multiplications and other arithmetic take turns.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.cortex_m.assembly import (
    Cursor,
    Lines,
    Primitive,
    advance,
    constant,
    float_bits,
    listed,
    repeated,
    unrolling,
)
from offramp.targets.cpu.cortex_m.primitives import Codes, Filters, Patch, Product, rows_of
from offramp.targets.layers.runtimes import Affine

_SUMS = ("r0", "r2", "r4", "r6", "r8", "r10", "r12", "lr")
_VECTORS = tuple(f"q{number}" for number in range(8))
_UNROLLED_STEPS = 16  # about 1 KB of code
_WORD_REACH, _BYTE_REACH = 508, 127  # of a load's offset
_STRIP, _TAPS_TOGETHER = 4, 3  # a depthwise layer's sums and weights, which leave one vector for its input

Operand = tuple[str, int, int]  # its pointer register, its step, and its pixel or filter
LoadTap = Callable[[int, int, str], None]  # given the row, the tap, and a vector for its weights


def _unit(line: str) -> str:
    return "memory" if re.match("v(ld|st)", line) else "multiplier" if re.match("v(mul|cvt|fm)", line) else "other"


def _interleaved(chains: Sequence[Lines]) -> Lines:
    """Merges independent chains of instructions so that neighbours use different units where they can."""
    waiting, lines = [deque(chain) for chain in chains], list[str]()
    while waiting := [chain for chain in waiting if chain]:
        others = [chain for chain in waiting if not lines or _unit(chain[0]) != _unit(lines[-1])]
        lines.append((others or waiting)[0].popleft())
    return lines


def _steps(pixels: int, steps: range, resident: Mapping[Operand, str], starts: bool) -> Lines:
    """The products of some steps, with a load after each wherever a register is free for it."""
    products = [
        (_SUMS[filter * pixels + pixel], (("r1", step, pixel), ("r3", step, filter)))
        for step in steps
        for pixel in range(pixels)
        for filter in range(len(_SUMS) // pixels)
    ]
    uses = Counter(operand for _, operands in products for operand in operands if operand not in resident)
    pending, held, lines = deque(uses), dict(resident), list[str]()
    free = deque(vector for vector in _VECTORS if vector not in resident.values())

    def load() -> None:
        operand = pending.popleft()
        held[operand] = free.popleft()
        lines.append(f"vldrw.u32 {held[operand]}, [{operand[0]}], #16")

    for total, (left, right) in products:
        while left not in held or right not in held:
            load()
        adds = not starts or left[1] != steps[0]
        lines.append(f"vmladav{'a' * adds}.s8 {total}, {held[left]}, {held[right]}")
        for operand in (left, right):
            uses[operand] -= 1
            free += [held[operand]] if uses[operand] == 0 else []
        if pending and free:
            load()
    return lines


def _multiply(pixels: int, depth: int) -> Primitive:
    """The panel's first vectors stay in registers for all the filters. One pixel's sums start as their biases."""
    before, body, trips = unrolling(depth // 16, _UNROLLED_STEPS, peeled=6 if pixels == 1 else 1)
    first = [("r1", step, pixel) for step in range(before) for pixel in range(pixels)]
    resident = dict(zip(first, _VECTORS[2 if pixels == 1 else 4 :], strict=False))
    lines = ["mov r5, r0", "mov r7, r3", "mov r3, r2", *(f"vldrw.u32 {q}, [r1], #16" for q in resident.values()), "1:"]
    lines += [f"ldm r3!, {listed(_SUMS)}"] if pixels == 1 else []
    lines += _steps(pixels, range(before), resident, starts=pixels > 1)
    lines += repeated(_steps(pixels, range(before, before + body), resident, starts=False), trips, "r9", 2)
    rewind = pixels * depth - 16 * len(resident)
    if rewind and not trips and rewind - 16 <= _WORD_REACH:  # the last load can do it
        last = max(index for index, line in enumerate(lines) if "[r1]" in line)
        lines[last] = lines[last].replace("#16", f"#{16 - rewind}")
    else:
        lines += advance("r1", -rewind)
    return Primitive(
        "multiply", [*lines, f"subs r7, r7, #{len(_SUMS) // pixels}", f"stm r5!, {listed(_SUMS)}", "bne 1b"]
    )


def _to_sixteen_bytes(codes: Codes, scaled: Sequence[Lines]) -> tuple[Lines, Lines]:
    """Rounds q0 to q3 into q0, where each lane gets a byte from each in turn. `scaled` computes each of them.

    The first lines returned come before the loop, and fill r12, q5 and q6.
    """
    from_lowest = codes.offset == codes.lowest
    setup, halves = constant("r12", 0x80 if from_lowest else codes.offset % 2**16), []
    narrow = "vqmovn" if codes.signed and not from_lowest else "vqmovun"
    for low, high in ((0, 2), (1, 3)):
        chain = [*scaled[low], f"vcvtn.s32.f32 q{low}, q{low}", f"vqmovnb.s32 q{low}, q{low}"]
        chain += [*scaled[high], f"vcvtn.s32.f32 q{high}, q{high}", f"vqmovnt.s32 q{low}, q{high}"]
        chain += [] if from_lowest else [f"vqadd.s16 q{low}, q{low}, r12"]
        halves.append([*chain, f"{narrow}b.s16 q0, q0"] if low == 0 else chain)
    lines = [*_interleaved(halves), f"{narrow}t.s16 q0, q1"]
    lines += ["vadd.i8 q0, q0, r12"] if codes.signed and from_lowest else []
    for bound, vector, code, limit in (("vmax", "q5", codes.low, 0), ("vmin", "q6", codes.high, 255)):
        if code != codes.lowest + limit:
            setup += [f"vmov.i8 {vector}, #{code % 256}"]
            lines += [f"{bound}.{'s8' if codes.signed else 'u8'} q0, q0, {vector}"]
    return setup, lines


def _requantize_tile(product: Product, codes: Codes, pitch: int) -> tuple[Lines, Lines, Array]:
    """A vector of sums is one filter's, and a lane is a pixel. q4 holds the four pixels' addresses."""
    scaled = [
        [
            f"vldrw.u32 q{index}, [r{index % 2}], #32",
            f"vadd.i32 q{index}, q{index}, r{4 + 2 * index}",
            f"vcvt.f32.s32 q{index}, q{index}",
            f"vmul.f32 q{index}, q{index}, r{5 + 2 * index}",
        ]
        for index in range(4)
    ]
    setup, body = _to_sixteen_bytes(codes, scaled)
    setup += ["movs r4, #0", "vidup.u32 q4, r4, #1", *constant("r4", pitch), "vmul.i32 q4, q4, r4", "subs r0, r0, #4"]
    setup += ["vadd.i32 q4, q4, r0", "mov r0, r1", "adds r1, r1, #16"]  # a pointer each to the even and odd filters
    body = [f"ldm r2!, {listed([f'r{number}' for number in range(4, 12)])}", *body, "vstrw.32 q0, [q4, #4]!"]
    return setup, body, rows_of(len(product.bias), product.bias.astype("<i4"), product.multipliers.astype("<f4"))


def _requantize_pixel(product: Product, codes: Codes) -> tuple[Lines, Lines, Array]:
    """The sums are loaded so that each vector has every fourth filter."""
    multipliers = product.multipliers.astype("<f4")
    shared = bool((multipliers == multipliers[0]).all())
    scaled = [
        [
            f"vcvt.f32.s32 q{index}, q{index}",
            *([] if shared else [f"vldrw.u32 {factor}, [r2, #{16 * index}]"]),
            f"vmul.f32 q{index}, q{index}, {factor}",
        ]
        for index, factor in enumerate(["r2"] * 4 if shared else ["q4", "q7"] * 2)
    ]
    setup, body = _to_sixteen_bytes(codes, scaled)
    loads = [f"vld4{part}.32 {listed(_VECTORS[:4])}, [r1]{'!' * (part == 3)}" for part in range(4)]
    body = [*loads, *body, "vstrb.8 q0, [r0], #16"]
    if shared:
        return [*setup, "ldr r2, [r2]"], body, rows_of(1, multipliers[:1])
    return (
        setup,
        [*body, "adds r2, r2, #64"],
        rows_of(len(multipliers), multipliers.reshape(-1, 4, 4).transpose(0, 2, 1)),
    )


def _depthwise_row(
    patch: Patch, row: int, sums: Mapping[int, str], load_tap: LoadTap, at: Cursor, lines: Lines
) -> None:
    """Up to three taps stay in q4 to q6, while the columns that they meet pass through q7."""
    for first in range(0, patch.window.kernel[1], _TAPS_TOGETHER):
        held = dict(enumerate(("q4", "q5", "q6"), first))
        terms = [
            (column, tap, total) for o, total in sums.items() for column, tap in patch.taps(o).items() if tap in held
        ]
        loaded = set[int]()
        for column, uses in groupby(sorted(terms), key=itemgetter(0)):
            lines.append(f"vldrb.{'s32' if patch.signed else 'u32'} q7, {at.walking_to(patch.offset(row, column))}")
            lines.append("vcvt.f32.s32 q7, q7")
            for _, tap, total in uses:
                if tap not in loaded:
                    loaded.add(tap)
                    load_tap(row, tap, held[tap])
                lines.append(f"vfma.f32 {total}, q7, {held[tap]}")


def _lane_bounds(codes: Codes, low: str, high: str) -> Lines:
    """Fills the vectors that `_to_bytes` clamps with."""
    bounds = {low: codes.low - codes.offset, high: codes.high - codes.offset}
    if not bounds[low]:
        del bounds[low]
    return [f"vmov.i32 {q}, #{bound}" if bound >= 0 else f"vmvn.i32 {q}, #{~bound}" for q, bound in bounds.items()]


def _to_bytes(codes: Codes, vector: str, low: str, high: str) -> Lines:
    """Leaves a code in the low byte of each lane. r12 holds the offset."""
    if codes.low == codes.offset:  # converting to unsigned is the lower bound
        lines = [f"vcvtn.u32.f32 {vector}, {vector}", f"vmin.u32 {vector}, {vector}, {high}"]
    else:
        lines = [f"vcvtn.s32.f32 {vector}, {vector}", f"vmax.s32 {vector}, {vector}, {low}"]
        lines += [f"vmin.s32 {vector}, {vector}, {high}"]
    return [*lines, *([f"vadd.i32 {vector}, {vector}, r12"] if codes.offset else [])]


class Helium:
    depth_unit, panel_bytes, tile, lanes, patch_outputs = 16, 1, 4, 4, 2 * _STRIP

    def filter_group(self, pixels: int) -> int:
        return 16 // pixels

    def pack(self, pixels: int, runs: int, run: int, signed: bool) -> Primitive:
        """The pixels take turns, a vector each."""
        windows, step = [f"r{4 + pixel}" for pixel in range(pixels)], list[str]()
        for window in windows:
            step += [f"vldrb.u8 q0, [{window}], #16", *([] if signed else ["veor q0, q0, q1"]), "vstrb.8 q0, [r0], #16"]
        before, body, trips = unrolling(run // 16, 6)
        one_run = [*step * before, *repeated(step * body, trips, "r1", 2)]
        one_run += [f"add {window}, {window}, r3" for window in windows if runs > 1]
        lines = [
            f"ldm r1, {listed(windows)}" if pixels > 1 else "ldr r4, [r1]",
            *([] if signed else ["vmov.i8 q1, #128"]),
        ]
        return Primitive("pack", [*lines, *advance("r3", -run if runs > 1 else 0), *repeated(one_run, runs, "r2", 1)])

    def product(self, pixels: int, filters: Filters) -> Product:
        (count, depth), group = filters.weights.shape, len(_SUMS) // pixels
        vectors = filters.weights.reshape(count // group, group, depth // 16, 16).transpose(0, 2, 1, 3).astype("i1")
        parts = [filters.bias.astype("<i4"), vectors] if pixels == 1 else [vectors]
        rows = rows_of(count // group, *parts).reshape(count, -1)
        return Product(_multiply(pixels, depth), rows, filters.bias * (pixels > 1), filters.multipliers)

    def requantize(self, pixels: int, product: Product, codes: Codes, pitch: int) -> tuple[Primitive, Array]:
        """Sixteen sums at a time, of which each lane ends with four neighbouring filters."""
        setup, body, constants = (
            _requantize_tile(product, codes, pitch) if pixels > 1 else _requantize_pixel(product, codes)
        )
        setup += [f"lsrs r3, r3, #{self.filter_group(pixels).bit_length() - 1}", "dls lr, r3"]
        return Primitive("requantize", [*setup, "1:", *body, "le lr, 1b"]), constants

    def depthwise(
        self, patch: Patch, filters: Filters, codes: Codes | None, pitch: int, compact: bool
    ) -> tuple[Primitive, Array]:
        """Four channels at a time, as floats: only those multiply and add in one instruction, and they are exact."""
        (rows, width), (biases, kinds), tap_bytes = patch.window.kernel, patch.biases(filters), 4 if compact else 16
        first_tap = 16 + 16 * biases.shape[1]  # after the multipliers and the biases
        lines = [*constant("r12", codes.offset if codes else 0), "1:"]
        at, output = Cursor("r1", _BYTE_REACH, lines), Cursor("r0", _BYTE_REACH, lines)
        weights = Cursor("r2", _BYTE_REACH if compact else _WORD_REACH, lines)

        def load_tap(row: int, tap: int, vector: str) -> None:
            address = weights.at(first_tap + tap_bytes * (row * width + tap))
            converted = [f"vldrb.s32 {vector}, {address}", f"vcvt.f32.s32 {vector}, {vector}"]
            lines.extend(converted if compact else [f"vldrw.u32 {vector}, {address}"])

        for strip in np.array_split(range(patch.outputs), -(-patch.outputs // _STRIP)):
            sums: dict[int, str] = dict(zip(strip.tolist(), _VECTORS, strict=False))
            for pixel, total in sums.items():
                lines.append(f"vldrw.u32 {total}, {weights.at(16 + 16 * kinds[pixel])}")
            for row in range(rows):
                _depthwise_row(patch, row, sums, load_tap, at, lines)
            if codes:
                lines.append(f"vldrw.u32 q4, {weights.at(0)}")
                chains = [[f"vmul.f32 {q}, {q}, q4", *_to_bytes(codes, q, "q5", "q6")] for q in sums.values()]
                lines += [*_lane_bounds(codes, "q5", "q6"), *_interleaved(chains)]
            else:
                lines += [f"vcvt.s32.f32 {q}, {q}" for q in sums.values()]
            for pixel, total in sums.items():
                lines.append(f"{'vstrb' if codes else 'vstrw'}.32 {total}, {output.walking_to(pixel * pitch)}")
        at.move_to(4)
        output.move_to(4 if codes else 16)
        weights.move_to(first_tap + tap_bytes * rows * width)

        count = len(filters.bias) // 4
        biases, taps = (each.reshape(count, 4, -1).transpose(0, 2, 1) for each in (biases, filters.weights))
        floats = [filters.multipliers.astype("<f4"), biases.astype("<f4")]
        constants = rows_of(count, *floats, taps.astype("i1" if compact else "<f4"))
        return Primitive("depthwise", [*lines, "subs r3, r3, #4", "bne 1b"]), constants

    def add(self, signed: tuple[bool, bool], affine: Affine, codes: Codes) -> Primitive:
        first, second, offset = map(float_bits, affine)
        lines = [*constant("r4", second), "vdup.32 q4, r4", *constant("r4", first), *constant("r5", offset)]
        lines += [*_lane_bounds(codes, "q5", "q6"), "lsrs r3, r3, #3", "dls lr, r3", "1:"]
        left, right = ("s32" if is_signed else "u32" for is_signed in signed)
        chains = [
            [
                f"vldrb.{right} {b}, [r2], #4",
                f"vcvt.f32.s32 {b}, {b}",
                f"vldrb.{left} {a}, [r1], #4",
                f"vfmas.f32 {b}, q4, r5",
                f"vcvt.f32.s32 {a}, {a}",
                f"vfma.f32 {b}, {a}, r4",
                *_to_bytes(codes, b, "q5", "q6"),
                f"vstrb.32 {b}, [r0], #4",
            ]
            for a, b in (("q0", "q1"), ("q2", "q3"))
        ]
        return Primitive("add", [*lines, *_interleaved(chains), "le lr, 1b"])

    def look_up(self) -> Primitive:
        body = ["vldrb.u8 q0, [r1], #16", "vldrb.u8 q1, [r2, q0]", "vstrb.8 q1, [r0], #16"]
        return Primitive("look_up", ["lsrs r3, r3, #4", "dls lr, r3", "1:", *body, "le lr, 1b"])
