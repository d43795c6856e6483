"""Helps to write Thumb-2 assembly, and wraps it as a C function."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Lines = list[str]


@dataclass(frozen=True)
class Primitive:
    """An `mcu_primitive`: its arguments arrive in r0 to r3. The registers that `body` uses are saved around it."""

    role: str
    body: Sequence[str]

    @property
    def name(self) -> str:
        return f"mcu_{self.role}_{hashlib.sha256(' '.join(self.body).encode()).hexdigest()[:8]}"

    @property
    def source(self) -> str:
        """A library is one translation unit, so the guard lets layers share equal primitives."""
        words = set(re.findall(r"\w+", " ".join(self.body)))
        saved = [register for register in (f"r{number}" for number in range(4, 12)) if register in words]
        vectors = [n for n in range(4, 8) if words & {f"q{n}", *(f"s{4 * n + lane}" for lane in range(4))}]
        floats = [listed([f"d{number}" for number in range(8, 2 * vectors[-1] + 2)])] if vectors else []
        lines = [f"push {listed([*saved, 'lr'])}", *(f"vpush {each}" for each in floats), *self.body]
        lines += [*(f"vpop {each}" for each in floats), f"pop {listed([*saved, 'pc'])}"]
        text = "\n".join(f'        "{line}\\n"' for line in lines)
        guard = self.name.upper()
        return f"#ifndef {guard}\n#define {guard}\nMCU_PRIMITIVE({self.name}) {{\n    __asm__(\n{text});\n}}\n#endif\n"


def listed(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def constant(register: str, value: int) -> Lines:
    high, low = divmod(value % 2**32, 2**16)
    return [f"movw {register}, #{low}", *([f"movt {register}, #{high}"] if high else [])]


def float_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def advance(register: str, distance: int) -> Lines:
    """Adds any constant, in the pieces that an instruction can hold. It leaves the flags alone."""
    pieces = [abs(distance) & mask for mask in (0xFFF, 0xFF000, 0xFF00000)]
    return [f"{'add' if distance > 0 else 'sub'} {register}, {register}, #{piece}" for piece in pieces if piece]


def repeated(body: Lines, times: int, counter: str, label: int) -> Lines:
    if times < 2:
        return body * times
    return [*constant(counter, times), f"{label}:", *body, f"subs {counter}, {counter}, #1", f"bne {label}b"]


def unrolling(steps: int, most: int, peeled: int = 0) -> tuple[int, int, int]:
    """How many steps stand before a loop, how many are in its body, and its trips. At least `peeled` stand before it.

    Up to `most` steps need no loop. Beyond that, this is the shortest code whose body has half as many or more.
    """
    if steps <= most:
        return steps, 0, 0
    body = min(range(most // 2, most - peeled + 1), key=lambda size: size + (steps - peeled) % size)
    trips = (steps - peeled) // body
    return steps - trips * body, body, trips


class Cursor:
    """A pointer register whose place is known, so that it can reach offsets beyond what one load holds."""

    def __init__(self, register: str, reach: int, lines: Lines) -> None:
        self._register, self._reach, self._lines, self._place = register, reach, lines, 0

    def at(self, offset: int) -> str:
        """An address, valid for the next instruction."""
        if not -min(self._reach, 255) <= offset - self._place <= self._reach:
            self.move_to(offset)
        return f"[{self._register}, #{offset - self._place}]"

    def walking_to(self, offset: int) -> str:
        """The same, for a short reach in both directions: the instruction itself moves the pointer."""
        if abs(offset - self._place) > self._reach:
            self.move_to(offset)
        step, self._place = offset - self._place, offset
        return f"[{self._register}, #{step}]!" if step else f"[{self._register}]"

    def move_to(self, offset: int) -> None:
        self._lines += advance(self._register, offset - self._place)
        self._place = offset
