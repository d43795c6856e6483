"""Cross-compiles the device's native programs."""

from pathlib import Path

from offramp.deploy.bundle import LIBRARY_FILE, Bundle
from offramp.errors import OfframpError
from offramp.targets.cpu.target import TARGETS, Target
from offramp.targets.cpu.toolchain import Source, build_executable

DEVICE_FOLDER = Path(__file__).resolve().parent
RUNTIME_FOLDER = DEVICE_FOLDER.parent / "runtime"


def build_runner(bundle: Bundle, output: Path) -> None:
    """`offramp-run`, for any CPU of the bundle's architecture."""
    build_executable([_source("offramp_run.c")], _architecture(bundle), output)


def build_example(bundle: Bundle, output: Path, bundle_folder: str) -> None:
    """The C example, which finds the library in `bundle_folder`, relative to itself."""
    link_flags = [str(bundle.folder / LIBRARY_FILE), f"-Wl,-rpath,$ORIGIN/{bundle_folder}"]
    build_executable([_source("example.c")], _architecture(bundle), output, link_flags)


def _source(name: str) -> Source:
    return Source(DEVICE_FOLDER / name, (f"-I{RUNTIME_FOLDER}",), baseline=True)


def _architecture(bundle: Bundle) -> Target:
    machine = bundle.metadata["target"]["machine"]
    for target in TARGETS.values():
        if target.machine == machine:
            return target
    raise OfframpError(f"{bundle.folder} is for {machine}, which this Offramp cannot build for; use a newer Offramp")
