"""Packs our own modules for the device, so that it runs the code that we test."""

import ast
import importlib.util
import re
import tempfile
import zipapp
from collections.abc import Iterator, Mapping
from pathlib import Path

ARCHIVE = "offramp_kit.pyz"
_PACKAGE = "offramp_kit"  # not `offramp`, which a PC may have too, in another version
_SCRIPT = '''#!/usr/bin/env python3
"""{summary} The code is in {archive}, which must stand beside this file."""

import os
import runpy
import sys

sys.path.append(os.path.join(os.path.dirname(os.path.realpath(__file__)), "{archive}"))

from {package}.deploy.loader.bundle import BoundReached
from {package}.deploy.loader.model import Model, load
from {package}.errors import OfframpError

if __name__ == "__main__":
    runpy.run_module("{module}", run_name="__main__")
'''


def write_scripts(modules: Mapping[str, str], folder: Path) -> None:
    """A script of each name that runs that module, and one archive of the modules with all that they import."""
    with tempfile.TemporaryDirectory(prefix="offramp-") as tree:
        for module in modules.values():
            _copy_module(module, Path(tree))
        zipapp.create_archive(tree, folder / ARCHIVE, main=f"{_PACKAGE}.deploy.loader.command:main", compressed=True)
    for name, module in modules.items():
        summary = (ast.get_docstring(ast.parse(_source(module))) or "").partition("\n")[0]
        text = _SCRIPT.format(summary=summary, archive=ARCHIVE, package=_PACKAGE, module=_renamed(module))
        (folder / name).write_text(text, encoding="utf-8")
        (folder / name).chmod(0o755)


def _copy_module(module: str, tree: Path) -> None:
    """Its packages are left empty, since their own imports may need more than a device has."""
    relative = Path(*_renamed(module).split(".")).with_suffix(".py")
    if (tree / relative).exists():
        return
    (tree / relative).parent.mkdir(parents=True, exist_ok=True)
    for package in relative.parents[:-1]:
        (tree / package / "__init__.py").touch()
    source = _source(module)
    (tree / relative).write_text(re.sub(r"(?m)^( *from )offramp\.", rf"\1{_PACKAGE}.", source), encoding="utf-8")
    for imported in _imports(ast.parse(source)):
        _copy_module(imported, tree)


def _imports(node: ast.AST) -> Iterator[str]:
    """Those of our modules that run, which leaves out any under `if TYPE_CHECKING`."""
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("offramp."):
        yield str(node.module)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _source(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).read_text(encoding="utf-8")


def _renamed(module: str) -> str:
    return _PACKAGE + module.removeprefix("offramp")
