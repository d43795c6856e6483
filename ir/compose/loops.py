"""Loops over the first axis of tensors."""

from collections.abc import Callable, Sequence

from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.arithmetic import full
from offramp.ir.graph import Value
from offramp.ir.make import constant, parameter
from offramp.ir.types import TensorType

# (index, state) -> (next state, this step's outputs)
Step = Callable[[Value, Sequence[Value]], tuple[Sequence[Value], Sequence[Value]]]


def plain(x: Value) -> Value:
    """The same numbers, not quantized: a value that a loop carries must be able to leave the range it started in."""
    return b.convert(x, None) if x.quant else x


def scan(step: Step, initial: Sequence[Value], count: int, reverse: bool = False) -> tuple[list[Value], list[Value]]:
    """Runs `step` for each int64 index below `count`. Returns the last state, and each output stacked by index."""
    initial = [plain(value) for value in initial]
    if count == 1:
        state, outputs = step(constant(0, "int64"), initial)
        return list(state), [b.expand_dims(output, 0) for output in outputs]
    _, samples = step(parameter(TensorType((), "int64")), [parameter(value.type) for value in initial])
    stacks = [full((count, *sample.shape), 0, sample.dtype) for sample in samples]
    if count == 0:
        return list(initial), stacks

    def body(done: Value, *carried: Value) -> list[Value]:
        index = count - 1 - done if reverse else done
        state, outputs = step(index, carried[: len(initial)])
        rows = zip(carried[len(initial) :], outputs, strict=True)
        return [done + 1, *state, *(b.scatter(old, b.reshape(index, (1,)), b.expand_dims(row, 0)) for old, row in rows)]

    _, *results = control.while_loop(lambda done, *_: done < count, body, [constant(0, "int64"), *initial, *stacks])
    return results[: len(initial)], results[len(initial) :]
