"""Runs a bundle that is for another CPU, as `offramp-run` under QEMU's user-mode emulator."""

import io
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from offramp.deploy.firmware.emulation import EmulatedFirmware
from offramp.deploy.kit.build import baseline_target, build_runner
from offramp.deploy.loader.bundle import Bundle, Port, read_bundle, trimmed
from offramp.deploy.loader.feeds import choose_entry
from offramp.deploy.loader.layers import LayerTensor, read_dump
from offramp.deploy.loader.model import Model, checked_threads
from offramp.errors import OfframpError
from offramp.host import host_machine, require_linux
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.cpu.target import TARGETS, host_features

# For each machine: its dynamic linker, and the Debian package that installs that for other hosts.
_C_LIBRARIES = {
    "aarch64": ("lib/ld-linux-aarch64.so.1", "libc6-arm64-cross"),
    "armv7l": ("lib/ld-linux-armhf.so.3", "libc6-armhf-cross"),
    "riscv64": ("lib/ld-linux-riscv64-lp64d.so.1", "libc6-riscv64-cross"),
    "x86_64": ("lib64/ld-linux-x86-64.so.2", "libc6-amd64-cross"),
}


def runs_natively(folder: str | os.PathLike[str]) -> bool:
    target = read_bundle(folder).metadata["target"]
    return bool(target["machine"] == host_machine() and host_features().issuperset(target["features"]))


def emulator_command(target: Mapping[str, Any]) -> list[str]:
    """What to put before an executable of a bundle's target. Fails with directions if that is not installed."""
    require_linux("running a bundle")
    machine = target["machine"]
    cannot_run = f"the bundle is for the target {target['name']}, which this CPU cannot run"
    cpu = TARGETS[target["name"]].qemu_cpu if target["name"] in TARGETS else "max"
    if machine not in _C_LIBRARIES or not cpu:
        raise OfframpError(f"{cannot_run} and QEMU cannot emulate; compile it again with the target host")
    linker, package = _C_LIBRARIES[machine]
    architecture = baseline_target(machine).architecture
    program = shutil.which(f"qemu-{architecture.qemu}") or shutil.which(f"qemu-{architecture.qemu}-static")
    roots = (os.environ.get("QEMU_LD_PREFIX"), "/", f"/usr/{architecture.gnu_triple}")
    root = next((root for root in roots if root and Path(root, linker).exists()), None)
    if program is None or root is None:
        raise OfframpError(
            f"{cannot_run}. Copy it to the device, or install QEMU and a C library for {machine}: on Debian or Ubuntu, "
            f"`sudo apt install qemu-user {package}`; elsewhere, set QEMU_LD_PREFIX to the folder that holds {linker}"
        )
    return [program, "-L", root, "-cpu", cpu]


class EmulatedModel:
    """The part of `Model` that means something under emulation: results, and no times."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self.inputs, self.outputs, self.metadata = bundle.inputs, bundle.visible_outputs, bundle.metadata
        self._bundle = bundle
        emulator = emulator_command(bundle.metadata["target"])
        self._scratch = tempfile.TemporaryDirectory(prefix="offramp-")
        self._folder = Path(self._scratch.name)
        bundle.copy_to(self._folder)  # the runner may start again after the bundle has been recompiled
        build_runner(bundle, self._folder / "offramp-run")
        self._command = [*emulator, str(self._folder / "offramp-run"), str(self._folder), f"--threads={threads}"]
        self._runner: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> list[NDArray[Any]]:
        """One process serves all frames, which keeps recurrent state and QEMU's translations, until a frame fails."""
        (entry, arrays), frame = choose_entry(self._bundle, inputs, exact=False), io.BytesIO()
        for array in arrays:
            np.save(frame, array)
        with self._lock:
            if self._runner is None:
                pipe = subprocess.PIPE
                self._runner = subprocess.Popen([*self._command, "--stream"], stdin=pipe, stdout=pipe, stderr=pipe)
            runner = self._runner
            assert runner.stdin and runner.stdout
            try:
                runner.stdin.write(frame.getvalue() or b"\n")
                runner.stdin.flush()
                outputs = [_receive(runner.stdout, port) for port in entry.outputs]
            except (BrokenPipeError, ValueError):
                self._runner = None
                raise _failure(runner.communicate()[1], runner.returncode) from None
        return trimmed(entry.outputs, outputs, self.metadata.get("overflow"))

    def dump(self, inputs: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
        """Starts from the initial state."""
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            paths = [f"{name}/{index}.npy" for index in range(len(self.inputs))]
            for path, array in zip(paths, choose_entry(self._bundle, inputs)[1], strict=True):
                np.save(path, array)
            Path(folder).parent.mkdir(parents=True, exist_ok=True)
            done = subprocess.run([*self._command, *paths, f"--dump={os.fspath(folder)}"], capture_output=True)
        if done.returncode:
            raise _failure(done.stderr, done.returncode)

    def tap(self, inputs: Mapping[str, Any]) -> list[LayerTensor]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            self.dump(inputs, folder)
            return read_dump(folder)

    def reset(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.kill()
            runner.communicate()

    def close(self) -> None:
        self.reset()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _receive(stream: IO[bytes], port: Port) -> NDArray[Any]:
    """Raises ValueError if the stream ends first."""
    np.lib.format.read_magic(stream)
    np.lib.format.read_array_header_1_0(stream)
    return np.frombuffer(bytearray(stream.read(port.nbytes)), port.dtype).reshape(port.shape)


def _failure(message: bytes, status: int) -> OfframpError:
    said = message.decode(errors="replace").strip().removeprefix("offramp-run: error: ")
    if "decode_save_opc" in said:
        return OfframpError(
            "QEMU itself crashed, as version 7.2 does on some vector code for RISC-V; "
            "use a newer QEMU, or run the bundle on the board"
        )
    return OfframpError(said if status == 1 else f"QEMU stopped with status {status}: {said}")


def load_anywhere(
    folder: str | os.PathLike[str], threads: int = 1, notify: Callable[[str], None] = lambda message: None
) -> Model | EmulatedModel | EmulatedFirmware:
    bundle, threads = read_bundle(folder), checked_threads(threads)
    if runs_natively(folder):
        return Model(bundle, threads)
    name = bundle.metadata["target"]["name"]
    model = EmulatedFirmware(bundle, threads) if name in MICROCONTROLLERS else EmulatedModel(bundle, threads)
    notify(f"the bundle is for the target {name}, so it runs under QEMU, whose speed says nothing of the device's")
    return model
