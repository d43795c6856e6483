"""Everything that a device needs to run a bundle, or several, in one folder."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from offramp.atomic import replacing_folder
from offramp.deploy.formats.destination import replacing_bundle
from offramp.deploy.kit.build import EXAMPLES_FOLDER, KIT_FOLDER, build_adapter, build_example, build_runner
from offramp.deploy.kit.scripts import ARCHIVE, write_scripts
from offramp.deploy.loader.bundle import LIBRARY_FILE, Bundle, read_bundle, soname
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.errors import OfframpError
from offramp.host import require_linux

_FILES = {
    "offramp-run": "runs .npy files, and times, profiles or dumps the run; needs no Python",
    "offramp_run.py": "the same from Python, as a command or a module; needs only NumPy",
    "run_images.py": "classifies, detects, segments or embeds images; needs NumPy and Pillow",
    ARCHIVE: "the code of those two scripts",
    "libofframp_onnxruntime.so": "an execution provider that runs the bundle in ONNX Runtime",
    "libofframp_litert.so": "a delegate that runs it in LiteRT",
    "offramp.h": "the C API",
    "printable.h": "prints names safely, for the examples",
    "CMakeLists.txt": "a CMake target for each bundle, and the examples' build",
}
_SCRIPTS = {"offramp_run.py": "offramp.deploy.loader.command", "run_images.py": "offramp.deploy.vision.script"}
_EXAMPLES = {
    "example": "capture, inference and display on three threads",
    "detect": "reads raw frames and prints boxes",
    "two_models": "links two bundles, and runs them at the same time",
    "cascade": "gives each of a detector's boxes to a second bundle",
}
_EDITABLE = tuple(f"{example}.c" for example in _EXAMPLES)
_ONLY_BUNDLE = "bundle"


@dataclass(frozen=True)
class Kit:
    machine: str
    targets: dict[str, str]  # by each bundle's folder in the kit
    contents: dict[str, str]  # what each entry is
    kept: tuple[str, ...]  # files that the user may have edited, and that were left as they were


def write_device_kit(bundle_folders: Sequence[str | os.PathLike[str]], folder: str | os.PathLike[str]) -> Kit:
    """Replaces the kit in `folder` whole or not at all, and keeps other files there."""
    require_linux("packaging")
    bundles, destination = _name_folders(list(map(read_bundle, bundle_folders))), Path(folder)
    with contextlib.ExitStack() as commits:  # nothing is put in place until everything has been written
        new = commits.enter_context(replacing_folder(destination, "the kit"))
        for name, bundle in bundles.items():
            bundle.verify()
            if (destination / name).resolve() != bundle.folder.resolve():
                bundle.copy_to(commits.enter_context(replacing_bundle(destination / name)))
        contents = dict.fromkeys(bundles, "the model's three files") | _link_libraries(bundles, new) | _FILES
        _write_tools(list(bundles.values()), new)
        contents |= _write_examples(bundles, new)
        kept = _spare_users_files(new, destination)
    targets = {name: bundle.metadata["target"]["name"] for name, bundle in bundles.items()}
    return Kit(next(iter(bundles.values())).machine, targets, contents, kept)


def _name_folders(bundles: Sequence[Bundle]) -> dict[str, Bundle]:
    if len(bundles) == 1:
        return {_ONLY_BUNDLE: bundles[0]}
    named: dict[str, Bundle] = {}
    for bundle in bundles:
        name = bundle.library_name
        if not name or name in named or name in _EXAMPLES:
            problem = f"its library name, {name}, is taken" if name else "it has no library name"
            raise OfframpError(
                f"{bundle.folder} cannot share a kit: {problem}; compile each bundle with a --library-name of its own"
            )
        named[name] = bundle
    machines = sorted({bundle.machine for bundle in bundles})
    if len(machines) > 1:
        raise OfframpError(f"the bundles are for {' and '.join(machines)}; compile them for one --target")
    return named


def _link_libraries(bundles: dict[str, Bundle], kit: Path) -> dict[str, str]:
    """The links stand outside the bundles' folders, where DLR would find two libraries."""
    links = {soname(bundle.library_name): name for name, bundle in bundles.items() if bundle.library_name}
    for link, name in links.items():
        (kit / link).symlink_to(Path(name, LIBRARY_FILE))
    return {link: f"a link to the library in {name}, for programs to link against" for link, name in links.items()}


def _write_tools(bundles: Sequence[Bundle], kit: Path) -> None:
    build_runner(bundles[0], kit / "offramp-run")
    for host in ("onnxruntime", "litert"):
        build_adapter(host, bundles[0], kit / f"libofframp_{host}.so")
    write_scripts(_SCRIPTS, kit)
    for header in (RUNTIME_FOLDER / "offramp.h", EXAMPLES_FOLDER / "printable.h"):
        (kit / header.name).write_bytes(header.read_bytes())
    names = " ".join(bundle.library_name for bundle in bundles if bundle.library_name)
    cmake = (KIT_FOLDER / "CMakeLists.txt").read_text(encoding="utf-8")
    (kit / "CMakeLists.txt").write_text(cmake.replace("@LIBRARY_NAMES@", names), encoding="utf-8")


def _write_examples(bundles: dict[str, Bundle], kit: Path) -> dict[str, str]:
    """Those that suit the bundles."""
    first, *others = bundles.values()
    examples = {"example": [first]}
    if first.frame and "boxes" in first.metadata.get("task", {}).get("outputs", {}):
        examples["detect"] = [first]
    if others:
        examples["two_models"] = [first, others[0]]
        if "detect" in examples and others[0].frame == first.frame:
            examples["cascade"] = [first, others[0]]
    contents: dict[str, str] = {}
    for name, linked in examples.items():
        (kit / f"{name}.c").write_bytes((EXAMPLES_FOLDER / f"{name}.c").read_bytes())
        build_example(name, linked, kit / name, "." if first.library_name else _ONLY_BUNDLE)
        contents |= {f"{name}.c": _EXAMPLES[name], name: "that example, built"}
    return contents


def _spare_users_files(new: Path, destination: Path) -> tuple[str, ...]:
    """The examples are there to be edited, and a folder that is no kit may have files of the same names."""
    is_kit, kept = (destination / "offramp.h").exists(), []
    for path in sorted(new.iterdir()):
        existing = destination / path.name
        if not existing.is_file() or (path.is_file() and existing.read_bytes() == path.read_bytes()):
            continue
        if not is_kit:
            raise OfframpError(f"{existing} would be overwritten; move it, or choose another folder")
        if path.name in _EDITABLE:
            path.unlink()
            kept.append(path.name)
    return tuple(kept)
