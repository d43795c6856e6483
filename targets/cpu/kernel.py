"""The C for one step of a function, whether it is a tuned kernel or generated from tensor expressions."""

from dataclasses import dataclass

from offramp.ir import Node, Value
from offramp.targets.cpu.headers import header_constant

ALIGNMENT = header_constant("routine.h", "OFR_ALIGNMENT")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Weights:
    """Constant data, each piece aligned and stored once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, data: bytes) -> int:
        if data not in self._offsets:
            self._offsets[data] = self._size
            self._size += aligned(len(data))
        return self._offsets[data]

    def pack(self) -> bytes:
        return b"".join(data.ljust(aligned(len(data)), b"\0") for data in self._offsets)


@dataclass(frozen=True)
class Kernel:
    """`source` defines `void KERNEL(run)`, an `ofr_routine`, and names its own statics with the same macro.

    It holds no name or weight from the model, so steps of one shape have equal sources and share their code.
    A kernel that stands for several nodes runs in the place of the last one.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]  # a tuned kernel takes live values only, and packs constants into `weights`
    outputs: tuple[Value, ...]
    source: str
    weights: bytes = b""
    scratch_bytes: int = 0  # shared by the threads, and lost after the step
    workspace_bytes: int = 0  # for each thread
    checks_floats: bool = False  # it fails the run itself where a NaN would become a code
