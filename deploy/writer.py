"""Builds a program into the three deploy files."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offramp.deploy.formats.description import Json, describe
from offramp.deploy.formats.destination import TEMP_DIR, replacing_bundle
from offramp.deploy.formats.graph import executor_graph, graph_file
from offramp.deploy.formats.params import store_params
from offramp.deploy.formats.table import generate_exports, generate_table
from offramp.deploy.layout import Layout, lay_out
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE, STAMP_PREFIX, soname
from offramp.deploy.runtime import RUNTIME_FOLDER, runtime_source
from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.program import Program
from offramp.targets.toolchain import build_library, write_sources


def write_bundle(
    program: Program,
    folder: str | os.PathLike[str],
    metadata: Mapping[str, Any] | None = None,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """Builds in a temporary folder, which `finish` may load and add to, and then replaces the bundle in `folder`."""
    with replacing_bundle(folder) as staged:
        _build(program, staged, dict(metadata or {}))
        if finish:
            finish(staged)


def _build(program: Program, folder: Path, metadata: Json) -> None:
    layout = lay_out(program)
    metadata |= describe(program, layout)
    build_id = _build_id(program, layout, metadata)
    stamp, library_name = STAMP_PREFIX + build_id, metadata.get("library_name")

    source_folder = folder / TEMP_DIR / "src"
    source_folder.mkdir(parents=True)
    sources = write_sources(program.sources, source_folder)
    table = generate_table(program, layout, metadata, stamp) + generate_exports(program, metadata)
    (source_folder / "table.c").write_text(table)
    sources += map(runtime_source, [source_folder / "table.c", RUNTIME_FOLDER / "runtime.c"])
    # Binding symbols at link time lets one process hold several bundles, even when it links against one of them.
    link_flags = ["-Wl,-Bsymbolic", f"-Wl,-soname,{soname(library_name)}"]
    build_library(sources, program.target, folder / LIBRARY_FILE, link_flags)

    params = store_params(program, stamp)
    (folder / PARAMS_FILE).write_bytes(params.file)
    contents = {LIBRARY_FILE: (folder / LIBRARY_FILE).read_bytes(), PARAMS_FILE: params.file}
    checksums = {name: (len(content), zlib.crc32(content)) for name, content in contents.items()}
    graph = executor_graph(program, layout, params)
    (folder / GRAPH_FILE).write_bytes(graph_file(graph, metadata, build_id, checksums))


def _build_id(program: Program, layout: Layout, metadata: Json) -> str:
    """A hash of all that goes into the bundle, so that compiling the same thing again gives the same files."""
    wiring = [
        (routine.symbol, routine.weights_offset, [laid.places[value] for value in (*routine.inputs, *routine.outputs)])
        for entry, laid in zip(program.entries, layout.entries, strict=True)
        for routine in entry.routines
    ]
    states = [(state.nbytes, state.initial_offset) for state in program.states]
    our_code = sorted(path for folder in (RUNTIME_FOLDER, *INCLUDE_FOLDERS) for path in folder.rglob("*.*"))
    parts = [
        json.dumps([metadata, wiring, states, dict(program.sources)]).encode(),
        program.weights,
        *(path.read_bytes() for path in our_code if path.suffix in (".c", ".h", ".inc")),
    ]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()[:32]
