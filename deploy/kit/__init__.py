"""Everything that a device needs to run a bundle, in one folder."""

import ast
import importlib
import os
import shutil
import tempfile
from pathlib import Path

from offramp.deploy.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE, Bundle, read_bundle
from offramp.deploy.destination import check_destination, replacing_bundle
from offramp.deploy.device.build import DEVICE_FOLDER, RUNTIME_FOLDER, build_example, build_runner
from offramp.errors import OfframpError

CONTENTS = {
    "bundle": "the model's three files",
    "offramp-run": "runs .npy files, and times, profiles or dumps the run; needs no Python",
    "offramp_run.py": "the same from Python, as a command or a module; needs only NumPy",
    "classify.py": "classifies images; needs NumPy and Pillow",
    "offramp.h": "the C API",
    "example.c": "capture, inference and display on three threads",
    "example": "that example, built",
}
_BUNDLE = "bundle"


def write_device_kit(
    bundle_folder: str | os.PathLike[str], folder: str | os.PathLike[str], image_script: str
) -> Bundle:
    """Writes `CONTENTS` into `folder`, and leaves other files there alone. `image_script` names a module."""
    bundle, destination = read_bundle(bundle_folder), Path(folder)
    files = {GRAPH_FILE: bundle.graph, LIBRARY_FILE: bundle.read(LIBRARY_FILE), PARAMS_FILE: bundle.read(PARAMS_FILE)}
    check_destination(destination / _BUNDLE)
    with tempfile.TemporaryDirectory(prefix="offramp-") as name:
        built = Path(name)
        build_runner(bundle, built / "offramp-run")
        build_example(bundle, built / "example", _BUNDLE)
        shutil.copyfile(RUNTIME_FOLDER / "offramp.h", built / "offramp.h")
        shutil.copyfile(DEVICE_FOLDER / "example.c", built / "example.c")
        for script, module in (
            ("offramp_run.py", "offramp.deploy.device.command"),
            ("classify.py", image_script),
        ):
            (built / script).write_text(single_file(module), encoding="utf-8")
            (built / script).chmod(0o755)
        _refuse_to_overwrite(destination, built)
        if (destination / _BUNDLE).resolve() != bundle.folder.resolve():
            with replacing_bundle(destination / _BUNDLE) as staged:
                for file, content in files.items():
                    (staged / file).write_bytes(content)
        for path in built.iterdir():
            (destination / path.name).unlink(missing_ok=True)  # a program that is running cannot be written to
            shutil.copy(path, destination)
    return bundle


def _refuse_to_overwrite(destination: Path, built: Path) -> None:
    """The example is there to be edited, and a folder that is no kit may have files of the same names."""
    is_kit = (destination / "offramp.h").exists()
    for path in built.iterdir():
        existing = destination / path.name
        replaceable = is_kit and path.name != "example.c"
        if existing.is_dir() or (existing.exists() and not replaceable and existing.read_bytes() != path.read_bytes()):
            raise OfframpError(f"{existing} would be overwritten; move it, or choose another folder")


def single_file(module: str) -> str:
    """A script made of one of our modules and those that it imports, so that the device runs the code that we test."""
    parts: dict[str, str] = {}

    def add(name: str) -> None:
        source = Path(importlib.import_module(name).__file__ or "").read_text(encoding="utf-8")
        lines, tree = source.splitlines(keepends=True), ast.parse(source)
        dropped: set[int] = set()
        for statement in tree.body:
            imported = statement.module or "" if isinstance(statement, ast.ImportFrom) else ""
            if imported.startswith("offramp.") and imported not in parts:
                add(imported)
            if imported.startswith(("offramp.", "__future__")):
                dropped.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
        parts[name] = f"# ---- {name}\n" + "".join(line for at, line in enumerate(lines, 1) if at not in dropped)

    add(module)
    summary = importlib.import_module(module).__doc__
    head = f'#!/usr/bin/env python3\n"""{summary}\n\nJoined from Offramp\'s modules by `offramp package`.\n"""\n'
    return "\n\n".join([f"{head}\nfrom __future__ import annotations\n", *parts.values()])
