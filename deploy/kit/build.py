"""Cross-compiles the kit's native programs."""

from collections.abc import Sequence
from pathlib import Path

from offramp.deploy.loader.bundle import LIBRARY_FILE, Bundle
from offramp.deploy.runtime import RUNTIME_FOLDER, runtime_source
from offramp.errors import OfframpError
from offramp.targets.cpu.target import TARGETS, Target
from offramp.targets.toolchain import build_executable, build_library

KIT_FOLDER = Path(__file__).resolve().parent
EXAMPLES_FOLDER = KIT_FOLDER / "examples"


def build_runner(bundle: Bundle, output: Path) -> None:
    """`offramp-run`, for any CPU of the bundle's architecture."""
    build_executable([runtime_source(KIT_FOLDER / "runner" / "offramp_run.c")], baseline_target(bundle.machine), output)


def build_adapter(host: str, bundle: Bundle, output: Path) -> None:
    """The library that another runtime loads, for any bundle of this one's architecture."""
    source = runtime_source(RUNTIME_FOLDER / "adapters" / f"{host}.c")
    build_library([source], baseline_target(bundle.machine), output, ["-Wl,-Bsymbolic"])


def build_example(name: str, bundles: Sequence[Bundle], output: Path, library_folder: str) -> None:
    """A C example, which finds its libraries in `library_folder`, relative to itself."""
    macros = [f"-D{macro}={bundle.library_name}" for macro, bundle in zip(("FIRST", "SECOND"), bundles, strict=False)]
    link_flags = [*(str(bundle.folder / LIBRARY_FILE) for bundle in bundles), f"-Wl,-rpath,$ORIGIN/{library_folder}"]
    source = runtime_source(EXAMPLES_FOLDER / f"{name}.c", *(macros if len(bundles) > 1 else ()))
    build_executable([source], baseline_target(bundles[0].machine), output, link_flags)


def baseline_target(machine: str) -> Target:
    """Any target of that machine will do for sources that are built for its baseline CPU."""
    for target in TARGETS.values():
        if target.machine == machine:
            return target
    raise OfframpError(f"the bundle is for {machine}, which this Offramp cannot build for; use a newer Offramp")
