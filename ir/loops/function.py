"""A function of tensor expressions, checked and lowered to stages, which any target can print."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from offramp.ir.loops.schedule import Loops
from offramp.ir.loops.statements import Stage, expressions, sizes_in
from offramp.ir.ops.registry import require
from offramp.ir.te.affine import Extent, index, terms_of
from offramp.ir.te.expr import Expr
from offramp.ir.te.tensor import Buffer, buffers_behind


@dataclass(frozen=True)
class LoweredFunction:
    """The computed tensors among `arguments` are the outputs. Each call's arguments decide the `sizes`."""

    arguments: Sequence[Buffer]
    temporaries: Sequence[Buffer]
    sizes: Sequence[Expr]
    stages: Sequence[Stage]

    def linear(self, extent: Extent) -> tuple[int | None, int, int]:
        """`(number, scale, offset)` for `scale * sizes[number] + offset`. A fixed extent has no number."""
        terms, offset = terms_of(extent)
        numbers = {size: number for number, size in enumerate(self.sizes)}
        return next(((numbers[size], scale, offset) for size, scale in terms.items()), (None, 0, offset))


def lower_function(
    arguments: Sequence[Buffer], schedules: Mapping[Buffer, Loops], automatic: Callable[[Buffer], list[Stage]]
) -> LoweredFunction:
    """A tensor without a schedule gets the `automatic` one."""
    require(len(set(arguments)) == len(arguments), "a tensor is listed twice among the arguments")
    require(any(x.assignments for x in arguments), "no argument is computed; list the outputs after the inputs")
    needed = buffers_behind(arguments)
    temporaries = [x for x in needed if x not in arguments]
    for x in temporaries:
        require(x.assignments, f"the placeholder {x!r} is read, so it must be among the arguments")
    for x in schedules:
        require(x in needed, f"{x!r} has a schedule, but no output depends on it")
    stages = [stage for x in needed for stage in ([schedules[x].lower()] if x in schedules else automatic(x))]
    sizes = sizes_in(index(extent) for x in arguments for extent in x.shape)
    used = [
        *(index(extent) for x in temporaries for extent in x.shape),
        *(e for s in stages for e in expressions(s.body)),
    ]
    for size in sizes_in(used):
        require(size in set(sizes), f"the size {size} is in no argument's shape, so a call could not decide it")
    return LoweredFunction(arguments, temporaries, sizes, stages)
