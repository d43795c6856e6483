"""What a script holds as `mod`, between the import and the build."""

from dataclasses import dataclass, field
from pathlib import Path

from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.ir.text import format_module
from offramp.options import CompileOptions


@dataclass(frozen=True)
class IRModule:
    """A model, and how `TIDLCompiler.enable` said to compile it. Until then, all of it runs on the CPU."""

    source: Module
    options: CompileOptions = field(default_factory=lambda: CompileOptions(offload=False))
    artifacts_folder: Path | None = None

    def __str__(self) -> str:
        return format_module(self.source, constants=False)


def require_module(mod: object, params: object) -> IRModule:
    if not isinstance(mod, IRModule):
        raise OfframpError(f"mod must come from offramp.compat.relay.frontend, and is a {type(mod).__name__}")
    if params:
        raise OfframpError("the weights are part of the module, so params must stay as the frontend returned it")
    return mod
