"""The primitives for the DSP extension of the Cortex-M4, M7 and M33.

Its `smlad` adds two products of 16-bit halves to a sum. There are 14 registers for sums, operands and pointers, which
decides the tiles: 3 pixels by 2 filters, or 1 pixel by 4.
"""

from collections.abc import Iterator, Sequence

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

_FREE = (*(f"r{number}" for number in range(3, 13)), "lr")  # beside the three pointers
_UNROLLED_WORDS = 16  # about 1 KB of code, as much as a flash cache holds
_TAPS_TOGETHER = 3  # two registers hold them as both pairs of neighbours


def _load(pointer: str, registers: Sequence[str]) -> str:
    if len(registers) > 2:
        return f"ldm {pointer}!, {listed(registers)}"
    return f"{'ldrd' if len(registers) == 2 else 'ldr'} {', '.join(registers)}, [{pointer}], #{4 * len(registers)}"


def _words(pointer: str, registers: Sequence[str], lines: Lines) -> Iterator[str]:
    """The register that holds each next word, loading them several at a time."""
    while True:
        lines.append(_load(pointer, registers))
        yield from registers


def _multiply(pixels: int, group: int, depth: int, stacked: bool) -> Primitive:
    """A word of weights holds two filters' bytes for two steps of depth.

    If they are `stacked`, each half of the word is `256 * second + first`. The word then serves as it is for the second
    filter, whose sum comes out 256 times too large, with the first filter's added. That saves unpacking it.
    """
    free = list(_FREE)
    sums = [[free.pop(0) for _ in range(pixels)] for _ in range(group)]
    inputs = [free.pop(0) for _ in range(max(pixels, 2))]
    weights, spare = (free[:4] if pixels == 1 else free[: 1 + stacked]), free[-1]

    def steps(words: int, starts: bool) -> Lines:
        lines: Lines = []
        next_input, next_weights = _words("r1", inputs, lines), _words("r2", weights, lines)
        for step in range(2 * words):
            xs = [next(next_input) for _ in range(pixels)]
            for first, second in zip(sums[::2], sums[1::2], strict=True):
                word = next(next_weights)
                for row, operand, unpack in (
                    (second, word, []) if stacked else (second, spare, [f"sxtb16 {spare}, {word}, ror #8"]),
                    (first, word, [f"sxtb16 {word}, {word}"]),
                ):
                    addends = [row[-1]] * pixels if starts and step == 0 else row  # the last starts as the bias
                    lines += unpack
                    lines += [f"smlad {s}, {x}, {operand}, {a}" for s, x, a in zip(row, xs, addends, strict=True)]
        return lines

    before, body, trips = unrolling(depth // 4, _UNROLLED_WORDS, peeled=1)
    panel = 2 * pixels * depth
    # No register is left for a counter, so both loops compare a pointer with its end on the stack.
    lines = [*constant("r4", 4 * pixels), "mla r3, r3, r4, r0", *constant("r4", panel), "add r4, r4, r1"]
    lines += ["push {r3, r4}", "1:", _load("r2", [row[-1] for row in sums]), *steps(before, starts=True)]
    if trips:
        lines += ["2:", *steps(body, starts=False), "ldr lr, [sp, #4]", "cmp r1, lr", "bne 2b"]
    if stacked:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        lines += [f"subs {b}, {b}, {a}" for first, second in pairs for a, b in zip(first, second, strict=True)]
    lines += [f"stm r0!, {listed(_FREE[: pixels * group])}", *advance("r1", -panel)]
    return Primitive("multiply", [*lines, "ldr lr, [sp]", "cmp r0, lr", "bne 1b", "add sp, #8"])


def _store_words(codes: Codes, floats: Sequence[str], address: str) -> Lines:
    """Rounds four floats to bytes, two to an instruction. It uses r4 to r7, and what `_word_offset` leaves in r8."""
    lines = [f"vcvtr.s32.f32 s{16 + index}, {value}" for index, value in enumerate(floats)]
    lines += ["vmov r4, r5, s16, s17", "vmov r6, r7, s18, s19"]
    if codes.largest >= 2**15 - 1:
        lines += [f"ssat r{number}, #16, r{number}" for number in range(4, 8)]
    lines += ["pkhbt r4, r4, r6, lsl #16", "pkhbt r5, r5, r7, lsl #16"]
    above = codes.lowest + 255 - codes.high
    for pair in ("r4", "r5"):
        lines += [f"qadd16 {pair}, {pair}, r8"] if codes.offset != codes.low else []
        lines += [f"usat16 {pair}, #8, {pair}"]
        if codes.is_narrowed:  # the upper bound moves to where a byte saturates
            lines += [
                f"add {pair}, {pair}, #{(codes.low - codes.lowest + above) * 0x10001}",
                f"usat16 {pair}, #8, {pair}",
            ]
    lines += ["orr r4, r4, r5, lsl #8", *([f"sub r4, r4, #{above * 0x01010101}"] if above else [])]
    return [*lines, *(["eor r4, r4, #0x80808080"] if codes.signed else []), f"str r4, {address}"]


def _word_offset(codes: Codes) -> Lines:
    return constant("r8", (codes.offset - codes.low) % 2**16 * 0x10001) if codes.offset != codes.low else []


def _to_byte(codes: Codes, register: str) -> Lines:
    """The same for one rounded value."""
    if not codes.is_narrowed:
        return [*advance(register, codes.offset), f"{'ssat' if codes.signed else 'usat'} {register}, #8, {register}"]
    saturate, above = f"usat {register}, #8, {register}", 255 - (codes.high - codes.low)
    lines = [*advance(register, codes.offset - codes.low), saturate, *advance(register, above), saturate]
    return [*lines, *advance(register, codes.low - above)]


def _depthwise_row(patch: Patch, row: int, taps: range, addends: dict[str, str], at: Cursor, lines: Lines) -> None:
    """Adds up to three taps to each sum. r4 holds the weights of the first two, and r5 those of the last two.

    `addends` says for each sum which register holds its value so far.
    """
    load = "ldrsb" if patch.signed else "ldrb"
    tap_of = [
        {column: tap - taps[0] for column, tap in patch.taps(output).items() if tap in taps}
        for output in range(patch.outputs)
    ]
    columns = sorted({column for read in tap_of for column in read})
    while columns:
        first = columns.pop(0)
        paired = bool(columns) and any(first in read and columns[0] in read for read in tap_of)
        held = [first, columns.pop(0)] if paired else [first]
        for register, column in zip(("r6", "r7"), held, strict=False):
            lines.append(f"{load} {register}, {at.at(patch.offset(row, column))}")
        lines += ["pkhbt r6, r6, r7, lsl #16"] if paired else []
        for total, read in zip(addends, tap_of, strict=True):
            used = [(half, read[column]) for half, column in zip("bt", held, strict=False) if column in read]
            if not used:
                continue
            (half, tap), addend, addends[total] = used[0], addends[total], total
            if len(used) == 2:
                lines.append(f"smlad {total}, r6, r{4 + tap}, {addend}")
            else:
                lines.append(f"smla{half}{'btt'[tap]} {total}, r6, r{4 + tap // 2}, {addend}")


class Dsp:
    depth_unit, panel_bytes, tile, lanes, patch_outputs = 4, 2, 3, 1, 6

    def filter_group(self, pixels: int) -> int:
        return 4

    def pack(self, pixels: int, runs: int, run: int, signed: bool) -> Primitive:
        """A word gives its even bytes as one pair of halves, and its odd bytes as the next."""
        windows, halves = _FREE[1 : 1 + pixels], _FREE[4 : 4 + 2 * pixels]
        extend = "sxtb16 {}, " if signed else "uxtab16 {}, r2, "
        word = [f"ldr {odd}, [{window}], #4" for window, odd in zip(windows, halves[pixels:], strict=True)]
        for even, odd in zip(halves, halves[pixels:], strict=False):
            word += [f"{extend.format(even)}{odd}", f"{extend.format(odd)}{odd}, ror #8"]
        word.append(f"stm r0!, {listed(halves)}")
        before, body, trips = unrolling(run // 4, 8)
        one_run = [*word * before, *repeated(word * body, trips, "r1", 2)]
        one_run += [f"add {window}, {window}, r3" for window in windows if runs > 1]
        lines = [_load("r1", windows), *([] if signed else constant("r2", 0xFF80FF80))]
        return Primitive("pack", [*lines, *advance("r3", -run if runs > 1 else 0), *repeated(one_run, runs, "lr", 1)])

    def product(self, pixels: int, filters: Filters) -> Product:
        (count, depth), group = filters.weights.shape, 4 if pixels == 1 else 2
        weights, bias, multipliers = filters.weights.astype(np.int64), filters.bias.copy(), filters.multipliers.copy()
        stacks = 256 * weights[1::2] + weights[::2]
        stacked = bool(filters.largest[1::2].max() < 2**23 and stacks.min() >= -(2**15))
        if stacked:
            bias[1::2], multipliers[1::2] = 256 * bias[1::2] + bias[::2], multipliers[1::2] / 256
        else:
            stacks = 256 * weights[1::2] + weights[::2] % 256
        # A group's halves go by word of the window, even and odd bytes, pair of filters, and half of the word.
        halves = stacks.reshape(count // group, group // 2, depth // 4, 2, 2).transpose(0, 2, 4, 1, 3)
        rows = rows_of(count // group, bias.astype("<i4"), halves.astype("<i2")).reshape(count, -1)
        return Product(_multiply(pixels, group, depth, stacked), rows, np.zeros_like(bias), multipliers)

    def requantize(self, pixels: int, product: Product, codes: Codes, pitch: int) -> tuple[Primitive, Array]:
        multipliers = product.multipliers.astype("<f4").reshape(-1, 4)
        shared = bool((multipliers == multipliers[0]).all())
        load, sums = ["vldm r2!, {s12, s13, s14, s15}"], [f"s{number}" for number in range(4 * pixels)]
        lines = [*_word_offset(codes), *(load if shared else []), "1:", *([] if shared else load)]
        lines += [f"vldm r1!, {listed(sums)}", *(f"vcvt.f32.s32 {value}, {value}" for value in sums)]
        lines += [f"vmul.f32 {value}, {value}, s{12 + index // pixels}" for index, value in enumerate(sums)]
        output = Cursor("r0", 4095, lines)
        for pixel in range(pixels):
            address = output.at(pixel * pitch)
            lines += _store_words(codes, sums[pixel::pixels], address)
        output.move_to(4)
        constants = rows_of(1, multipliers[0]) if shared else rows_of(multipliers.size, multipliers)
        return Primitive("requantize", [*lines, "subs r3, r3, #4", "bne 1b"]), constants

    def depthwise(
        self, patch: Patch, filters: Filters, codes: Codes | None, pitch: int, compact: bool
    ) -> tuple[Primitive, Array]:
        """One channel at a time. Two neighbouring columns share a register, so that `smlad` takes two taps."""
        sums, (rows, width), (biases, kinds) = _FREE[5 : 5 + patch.outputs], patch.window.kernel, patch.biases(filters)
        holders = dict(zip(kinds, sums, strict=True))  # the last sum of each kind starts as the bias of them all
        addends = {total: holders[kind] for total, kind in zip(sums, kinds, strict=True)}
        lines = ["1:", _load("r2", list(holders.values()))]
        at, output = Cursor("r1", 4095, lines), Cursor("r0", 4095, lines)
        for row in range(rows):
            for tap in range(0, width, _TAPS_TOGETHER):
                unpack = ["ldr r5, [r2], #4", "sxtb16 r4, r5", "sxtb16 r5, r5, ror #8"]
                lines += unpack if compact else [_load("r2", ["r4", "r5"])]
                _depthwise_row(patch, row, range(tap, tap + _TAPS_TOGETHER), addends, at, lines)
        if codes:
            lines += ["vldm r2!, {s15}", *_scaled_and_rounded(sums)]
        for pixel, total in enumerate(sums):
            lines += _to_byte(codes, total) if codes else []
            lines.append(f"{'strb' if codes else 'str'} {total}, {output.at(pixel * pitch)}")
        at.move_to(1)
        output.move_to(1 if codes else 4)

        count = len(filters.bias)
        taps = np.pad(filters.weights.reshape(count, rows, width), ((0, 0), (0, 0), (0, -width % _TAPS_TOGETHER)))
        pairs = taps.reshape(count, -1, _TAPS_TOGETHER)[..., [0, 1, 1, 2]].astype("i1" if compact else "<i2")
        parts = [biases.astype("<i4"), pairs, *([filters.multipliers.astype("<f4")] if codes else [])]
        return Primitive("depthwise", [*lines, "subs r3, r3, #1", "bne 1b"]), rows_of(count, *parts)

    def add(self, signed: tuple[bool, bool], affine: Affine, codes: Codes) -> Primitive:
        first, second, offset = map(float_bits, affine)
        lines = [*constant("r4", first), *constant("r5", second), "vmov s14, s15, r4, r5", *constant("r9", offset)]
        lines += [*_word_offset(codes), "1:", "vmov s8, s9, r9, r9", "vmov s10, s11, r9, r9"]
        for pointer, is_signed, factor in (("r2", signed[1], "s15"), ("r1", signed[0], "s14")):
            lines += [f"{'ldrsb' if is_signed else 'ldrb'} r{4 + index}, [{pointer}], #1" for index in range(4)]
            lines += ["vmov s0, s1, r4, r5", "vmov s2, s3, r6, r7"]
            lines += [f"vcvt.f32.s32 s{index}, s{index}" for index in range(4)]
            lines += [f"vfma.f32 s{8 + index}, s{index}, {factor}" for index in range(4)]
        lines += _store_words(codes, ["s8", "s9", "s10", "s11"], "[r0], #4")
        return Primitive("add", [*lines, "subs r3, r3, #4", "bne 1b"])

    def look_up(self) -> Primitive:
        held = _FREE[1:9]
        lines = [f"ldrb {each}, [r1], #1" for each in held] + [f"ldrb {each}, [r2, {each}]" for each in held]
        lines += [f"strb {each}, [r0], #1" for each in held]
        return Primitive("look_up", ["1:", *lines, f"subs r3, r3, #{len(held)}", "bne 1b"])


def _scaled_and_rounded(sums: Sequence[str]) -> Lines:
    """Multiplies each by s15. A move between the register files takes two values at once."""
    moves = [
        (", ".join(f"s{at + index}" for index in range(len(pair))), ", ".join(pair))
        for at in range(0, len(sums), 2)
        for pair in [sums[at : at + 2]]
    ]
    lines = [f"vmov {floats}, {integers}" for floats, integers in moves]
    for step in ("vcvt.f32.s32 s{0}, s{0}", "vmul.f32 s{0}, s{0}, s15", "vcvtr.s32.f32 s{0}, s{0}"):
        lines += [step.format(index) for index in range(len(sums))]
    return [*lines, *(f"vmov {integers}, {floats}" for floats, integers in moves)]
