"""What the launcher needs of a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from offramp.ir.types import Array


class Device(Protocol):
    """Memory, modules and kernels are the driver's own handles. Memory is freed with its last reference."""

    target: str
    has_float64: bool
    max_blocks: Sequence[int]  # along x, y and z
    max_threads: Sequence[int]

    def in_use(self) -> AbstractContextManager[None]:
        """Goes around every call below. It makes them safe from any thread, and turns failures into our errors."""

    def allocate(self, size: int) -> Any: ...

    def upload(self, memory: Any, array: Array) -> None: ...

    def download(self, memory: Any, array: Array) -> None:
        """Waits for the kernels launched before it."""

    def overlap(self, first: Any, second: Any) -> bool: ...

    def load(self, code: str, names: Sequence[str]) -> list[tuple[Any, int]]:
        """Each kernel, with the most threads that one of its blocks can have."""

    def launch(self, kernel: Any, blocks: Sequence[int], threads: Sequence[int], arguments: Sequence[Any]) -> None:
        """An argument is memory or a Python integer."""
