"""Joins our own modules into the single-file scripts of the device kit."""

import ast
import importlib
from pathlib import Path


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
