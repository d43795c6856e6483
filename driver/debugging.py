"""What the debug levels add to a compile. Asking for one is the only way to make the API print."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from offramp.analysis.compare.dump import save_pairs
from offramp.analysis.compare.layers import Pair
from offramp.analysis.compare.table import as_record
from offramp.ir import Module, verify
from offramp.ir.text import format_module

STAGES, GRAPHS, LAYERS, TENSORS = 1, 2, 3, 4


class DebugLog:
    def __init__(self, level: int) -> None:
        self._level = level
        self._since = time.perf_counter()
        self._graphs: dict[str, str] = {}

    def finished(self, stage: str, module: Module | None = None) -> None:
        if self._level >= STAGES:
            size = f", {sum(1 for _ in module.main.walk())} nodes" if module else ""
            print(f"offramp: {stage} took {time.perf_counter() - self._since:.2f} s{size}", file=sys.stderr)
        if self._level >= GRAPHS and module:
            verify(module)
            self._graphs[stage] = format_module(module, constants=False)
        self._since = time.perf_counter()

    def save(self, folder: Path, pairs: Sequence[Pair]) -> None:
        if self._level < GRAPHS:
            return
        folder.mkdir()
        for stage, text in self._graphs.items():
            (folder / f"{stage}.ir").write_text(text, "utf-8")
        if self._level >= LAYERS:
            (folder / "layers.json").write_text(json.dumps([as_record(pair.layer) for pair in pairs], indent=2))
            if not pairs:
                print("offramp: no layers were compared; run `offramp compare` with an input", file=sys.stderr)
        if self._level >= TENSORS:
            save_pairs(pairs, folder / "tensors")
