"""Runs a Cortex-M library on one of QEMU's boards. It is linked with `monitor.c`, which takes orders through a pipe."""

import contextlib
import enum
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from offramp.deploy.firmware.sources import FOLDER
from offramp.deploy.firmware.writer import file_names
from offramp.deploy.formats.description import Json
from offramp.deploy.loader.bundle import Bundle, Port, trimmed
from offramp.deploy.loader.feeds import choose_entry
from offramp.deploy.loader.layers import LayerTensor, layer_tensors, write_dump
from offramp.errors import OfframpError
from offramp.host import require_linux
from offramp.ir import Array
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.toolchain.zig import run_zig

QEMU = "qemu-system-arm"
_MONITOR_BYTES = 128 << 10  # its stack and code, and the compiler's support routines
_SPINS = 1_000_000
_OLDEST = MICROCONTROLLERS["cortex-m4"]  # every core runs its code, so zig builds its support routines only once


@dataclass(frozen=True)
class Board:
    machine: str
    vectors: int  # the address at which the core starts
    memory: int  # that of the largest RAM, which holds the code and weights too
    memory_bytes: int = 16 << 20


_AN547 = Board("mps3-an547", 0, 0x6000_0000, 256 << 20)
BOARDS = {
    "cortex-m4": Board("mps2-an386", 0, 0x2100_0000),
    "cortex-m7": Board("mps2-an500", 0, 0x6000_0000),
    "cortex-m33": Board("mps2-an505", 0x1000_0000, 0x8000_0000),
    "cortex-m55": _AN547,
    "cortex-m85": _AN547,  # QEMU has no M85, and the M55 has every instruction that the library uses
}


class _Order(enum.IntEnum):
    """`enum order` in monitor.c"""

    RESET, WRITE_INPUT, READ_OUTPUT, READ_ARENA, RUN, RUN_STEP, SPIN = range(7)


class _Outcome(NamedTuple):
    status: int
    stack_bytes: int
    ticks: int


class _Monitor:
    """One QEMU process."""

    def __init__(self, command: list[str]) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        self.exchange(_Order.RESET)

    def exchange(self, order: _Order, where: int = 0, data: bytes = b"", reply_bytes: int = 0) -> bytes:
        process, reply = self._process, None
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(struct.pack("<3I", order, where, len(data) or reply_bytes) + data)
            process.stdin.flush()
            reply = process.stdout.read(reply_bytes)
        if reply is None or len(reply) < reply_bytes:
            said = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise OfframpError(f"{QEMU} stopped: {said or f'status {process.returncode}'}")
        return reply

    def work(self, order: _Order, argument: int = 0) -> _Outcome:
        return _Outcome(*struct.unpack("<iIQ", self.exchange(order, argument, reply_bytes=16)))

    def read(self, order: _Order, where: int, port: Port) -> Array:
        data = bytearray(self.exchange(order, where, reply_bytes=port.nbytes))
        return np.frombuffer(data, port.dtype).reshape(port.shape)

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()


class EmulatedFirmware:
    """What `EmulatedModel` is to a bundle for Linux."""

    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        require_linux("running a library")
        self.inputs, self.outputs, self.metadata = bundle.inputs, bundle.visible_outputs, bundle.metadata
        self._bundle, self._target = bundle, MICROCONTROLLERS[bundle.metadata["target"]["name"]]
        self._board, memory = BOARDS[self._target.name], bundle.metadata["memory"]
        if threads != 1:
            raise OfframpError(f"a library for the {self._target.name} has no threads; leave out --threads")
        if not shutil.which(QEMU):
            raise OfframpError(
                f"the library is for the {self._target.name}, and running it here needs QEMU; on Debian or Ubuntu, "
                f"`sudo apt install {QEMU}`"
            )
        if (needed := memory["ram_bytes"] + memory["flash_bytes"] + _MONITOR_BYTES) > self._board.memory_bytes:
            raise OfframpError(
                f"the library needs {needed:,} bytes of RAM and flash to run, and QEMU's {self._board.machine} has "
                f"{self._board.memory_bytes:,}; run a bundle for the host instead, whose integers are the same"
            )
        self._scratch = tempfile.TemporaryDirectory(prefix="offramp-")
        self._image = self._link(Path(self._scratch.name))
        self._monitor: _Monitor | None = None
        self._lock = threading.Lock()

    def _link(self, folder: Path) -> Path:
        name, board = self.metadata["library_name"], self._board
        archive, header, *_ = file_names(name)
        (folder / "library.a").write_bytes(self._bundle.read(archive))
        (folder / "library.h").write_bytes(self._bundle.read(header))
        (folder / "board.ld").write_text(
            f"SECTIONS {{ .vectors {board.vectors} : {{ KEEP(*(.vectors)) }} .text {board.memory} : {{ *(.text*) }} "
            ".rodata : { *(.rodata*) } .bss ALIGN(4096) : { *(.bss*) } /DISCARD/ : { *(.ARM.exidx*) } }"
        )
        defines = [f"-DLIBRARY(function)={name}_##function", f"-DLIBRARY_ARENA_BYTES={name.upper()}_ARENA_BYTES"]
        arguments = [
            "-target",
            self._target.triple,
            f"-mcpu={_OLDEST.cpu}",
            "-O2",
            "-ffreestanding",
            "-I.",
            *defines,
        ]
        arguments += ["-Wl,-T,board.ld", "-Wl,-e,start", "-Wl,--gc-sections", "library.a", "-o", "image.elf"]
        run_zig(["cc", str(FOLDER / "monitor.c"), *arguments], folder, folder, "link the library for QEMU")
        return folder / "image.elf"

    def _start(self, counts: bool = False) -> _Monitor:
        """With `counts`, each instruction takes 128 ns of the board's time, which is a few ticks of its timer."""
        unplugged = [word for device in ("-nic", "-display", "-monitor", "-serial") for word in (device, "none")]
        command = [QEMU, "-M", self._board.machine, *unplugged, "-semihosting", "-kernel", str(self._image)]
        return _Monitor(command + ["-icount", "shift=7,sleep=off"] * counts)

    def _feed(self, monitor: _Monitor, arrays: list[Array]) -> None:
        for index, array in enumerate(arrays):
            monitor.exchange(_Order.WRITE_INPUT, index, array.tobytes())

    def _checked(self, outcome: _Outcome) -> _Outcome:
        if outcome.status:
            (layer,) = self.metadata["nodes"][outcome.status - 1]["layers"]
            raise OfframpError(f"{layer['name']} met data that it cannot take: an index out of range, or a NaN")
        return outcome

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        (_, arrays), ports = choose_entry(self._bundle, inputs), self._bundle.outputs
        with self._lock:
            monitor, self._monitor = self._monitor or self._start(), None  # it is dropped if it stops
            self._feed(monitor, arrays)
            outcome, self._monitor = monitor.work(_Order.RUN), monitor
            self._checked(outcome)
            outputs = [monitor.read(_Order.READ_OUTPUT, index, port) for index, port in enumerate(ports)]
        return trimmed(ports, outputs, self.metadata.get("overflow"))

    def _steps(self, monitor: _Monitor, inputs: Mapping[str, Any]) -> Iterator[tuple[int, _Outcome]]:
        self._feed(monitor, choose_entry(self._bundle, inputs)[1])
        for step in range(len(self.metadata["nodes"])):
            yield step, self._checked(monitor.work(_Order.RUN_STEP, step))

    def tap(self, inputs: Mapping[str, Any]) -> list[LayerTensor]:
        """Starts from the initial state."""
        arrays = {}
        with contextlib.closing(self._start()) as monitor:
            for step, _ in self._steps(monitor, inputs):
                node = self.metadata["nodes"][step]
                for slot, (offset, output) in enumerate(
                    zip(node["output_offsets"], node["layers"][0]["outputs"], strict=True)
                ):
                    arrays[step, 0, slot] = monitor.read(_Order.READ_ARENA, offset, Port.from_json(output))
        return layer_tensors(self.metadata, arrays)

    def dump(self, inputs: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
        write_dump(self._bundle, self.tap(inputs), folder)

    def count(self, inputs: Mapping[str, Any]) -> Json:
        """The instructions and the stack of one run from the initial state, as `offramp bench --json` gives them."""
        with contextlib.closing(self._start(counts=True)) as monitor:
            idle, busy = (monitor.work(_Order.SPIN, 1 + turns).ticks for turns in (0, _SPINS))
            outcomes = [outcome for _, outcome in self._steps(monitor, inputs)]
        counts = [round((outcome.ticks - idle) * 2 * _SPINS / (busy - idle)) for outcome in outcomes]
        layers = [
            {"place": f"{node['name']}:0", "name": layer["name"], "op": layer["op"], "instructions": count}
            for node, count in zip(self.metadata["nodes"], counts, strict=True)
            for layer in node["layers"]
        ]
        return {"instructions": sum(counts), "stack_bytes": outcomes[-1].stack_bytes, "layers": layers}

    def reset(self) -> None:
        with self._lock:
            if self._monitor:
                self._monitor.exchange(_Order.RESET)

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
