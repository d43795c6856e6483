"""A kernel as RAM planning sees it: the tensors that it holds, its scratch, and what its output may overwrite."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from offramp.ir import Value
from offramp.targets.cpu.codegen.sequence import Home
from offramp.targets.cpu.cortex_m.streams import Streamed, aligned
from offramp.targets.cpu.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Call:
    kernels: tuple[Kernel, ...]  # several if they run in bands
    inputs: tuple[Value, ...]  # the values whose memory it reads: for one kernel in its order, less any constants
    outputs: tuple[Value, ...]
    scratch_bytes: int
    leads: Mapping[Value, int]  # the output may overlap each of these inputs, if it starts that many bytes earlier

    @staticmethod
    def of(kernel: Kernel, home: Home) -> "Call":
        inputs = tuple(value for value in map(home, kernel.inputs) if not value.is_constant)
        leads = dict.fromkeys(inputs, kernel.stream.lead) if isinstance(kernel, Streamed) else {}
        scratch = aligned(kernel.scratch_bytes) + aligned(kernel.workspace_bytes)
        return Call((kernel,), inputs, tuple(map(home, kernel.outputs)), scratch, leads)


@dataclass(frozen=True)
class Tensors:
    """What a program's surroundings ask of its tensors."""

    inputs: Sequence[Value]  # all written before a run
    lasting: Collection[Value]  # never overwritten once they are written: outputs, and inputs that have a default
    elsewhere: Collection[Value]  # the state, which has its own place

    def size(self, value: Value) -> int:
        return 0 if value in self.elsewhere else aligned(value.type.nbytes)

    def total(self, values: Iterable[Value]) -> int:
        return sum(map(self.size, values))

    def last_uses(self, calls: Sequence[Call]) -> dict[Value, int]:
        """The last call that needs each value: -1 if none reads an input, and one past the end if it lasts."""
        uses = {value: index for index, call in enumerate(calls) for value in (*call.inputs, *call.outputs)}
        return dict.fromkeys(self.inputs, -1) | uses | dict.fromkeys(self.lasting, len(calls))

    def added_by(self, call: Call, dying: Collection[Value]) -> int:
        """What a call needs beside the tensors that were there before it. It is the last to read the `dying` ones."""
        output = self.total(call.outputs)
        shared = [min(output - aligned(lead), self.size(v), output) for v, lead in call.leads.items() if v in dying]
        return call.scratch_bytes + output - max([0, *shared])
