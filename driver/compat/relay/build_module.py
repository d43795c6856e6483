"""Stands for `tvm.relay.build_module`. A build is a whole compile, handed over as the bundle's three files."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from offramp.analysis.report import Report
from offramp.api.compile import Compilation
from offramp.atomic import replacing_folder, write_file
from offramp.compat.module import IRModule, require_module
from offramp.compat.notices import check_keywords, warn
from offramp.deploy.formats.destination import TEMP_DIR
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE
from offramp.errors import OfframpError
from offramp.frontends import Source
from offramp.options import CompileOptions

__all__ = ["build", "save_param_dict"]

_OWN_TOOLCHAIN = "Offramp has linked the library with its own toolchain"


@dataclass(frozen=True)
class Library:
    content: bytes = field(repr=False)

    def export_library(self, file_name: str | os.PathLike[str], **keywords: Any) -> None:
        given = [name for name, value in keywords.items() if value is not None]
        check_keywords("export_library", given, (), dict.fromkeys(("cc", "fcompile", "options"), _OWN_TOOLCHAIN))
        path = Path(file_name)
        if path.suffix != ".so":
            raise OfframpError(f"the library is a shared object, so name it like {LIBRARY_FILE}, not {path.name}")
        write_file(path, self.content, "the library")


@dataclass(frozen=True)
class Params:
    """The weights of the CPU's layers, packed for their kernels."""

    content: bytes = field(repr=False)


class Built(NamedTuple):
    """Unpacks as older TVM's result does, and has the accessors of the newer one."""

    graph: str
    lib: Library
    params: Params

    def get_graph_json(self) -> str:
        return self.graph

    def get_lib(self) -> Library:
        return self.lib

    def get_params(self) -> Params:
        return self.params


def build(mod: IRModule, target: str = "llvm", target_host: str | None = None, params: Any = None) -> Built:
    options = replace(require_module(mod, params).options, target=_target(target))
    if target_host is not None and _target(target_host) != options.target:
        raise OfframpError(f"target {target!r} and target_host {target_host!r} are different CPUs; a bundle has one")
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        bundle = Path(scratch, "bundle")
        compile_with_warnings(mod.source, options, bundle)
        if mod.artifacts_folder:
            with replacing_folder(mod.artifacts_folder / TEMP_DIR, "the report") as new:
                shutil.copytree(bundle / TEMP_DIR, new, dirs_exist_ok=True)
        graph, library, weights = ((bundle / name).read_bytes() for name in (GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE))
    return Built(graph.decode(), Library(library), Params(weights))


def compile_with_warnings(source: Source, options: CompileOptions, folder: str | os.PathLike[str]) -> Report:
    report = Compilation(source, options, warn).write(folder)
    for warning in report.fidelity.warnings if report.fidelity else ():
        warn(warning)
    return report


def save_param_dict(params: Params) -> bytes:
    if not isinstance(params, Params):
        raise OfframpError("save_param_dict takes the params that build returned")
    return params.content


def _target(target: str) -> str:
    """From TVM's description of a CPU to the name of ours."""
    kind, *words = str(target).split() or [""]
    flags = dict(re.findall(r"-+([\w-]+)=(\S+)", " ".join(words)))
    triple = flags.pop("mtriple", None) or flags.pop("target", None)
    if kind != "llvm" or (triple and not triple.startswith("aarch64")):
        raise OfframpError(
            f"cannot build for {target!r}; use 'llvm' for this computer, "
            "or 'llvm -device=arm_cpu -mtriple=aarch64-linux-gnu' for the board"
        )
    unused = dict.fromkeys(("mcpu", "mattr", "model", "mfloat-abi"), "`offramp compile --target` chooses among CPUs")
    check_keywords("the target", flags, ("device", "keys"), unused)
    return "aarch64" if triple else "host"
