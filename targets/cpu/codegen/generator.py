"""From a module to routines: gives each node a kernel, and each value its memory."""

import itertools
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from offramp.ir import Function, Module, Node, Value
from offramp.ir.loops.fusion import fuse
from offramp.ir.ops.control import Device
from offramp.ir.passes.dead_filters import drop_dead_filters
from offramp.targets.cpu.codegen.kernels import copy_kernel, group_kernel, replaces_rows, rows_kernel
from offramp.targets.cpu.codegen.sequence import Caller, first_offset, if_kernel, sequence_kernel, while_kernel
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.kernel import Kernel, aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import KernelOptions, tuned_kernels
from offramp.targets.layers.lowering import REARRANGEMENTS, run_layer
from offramp.targets.program import Entry, Program, Routine, Step, holdable_inputs, store_states

_NAMED_OPS = 4  # how many of a fused kernel's operators go into its name

# Gives tuned kernels to some of a function's nodes. The rest are printed from tensor expressions.
Choose = Callable[[Function, Target, KernelOptions | None], Sequence[Kernel]]


def generate(module: Module, target: Target, options: KernelOptions | None = None) -> Program:
    generator = Generator(target, options)
    modules = module.entries
    if not (options and options.tap_all):
        modules = tuple(
            replace(entry, main=drop_dead_filters(entry.main, run_layer, target.lanes)) for entry in modules
        )
    entries = tuple(
        Entry(entry, *generator.routines(entry.main, _row_updates(entry), holdable_inputs(entry))) for entry in modules
    )
    states = store_states(entries, generator.sources.weights)
    return Program(target, entries, states, generator.sources.weights.pack(), generator.sources.files())


@dataclass(frozen=True)
class KernelOrder:
    """A function's kernels in order. Each of `results` is written by one of them, and appears once."""

    kernels: list[Kernel]
    results: tuple[Value, ...]
    homes: dict[Value, Value]  # for a value that shares another's memory, as a reshape does: that other

    def home(self, value: Value) -> Value:
        return self.homes.get(value, value)


class Generator:
    """Functions that go through one generator share their kernels' code and weights."""

    def __init__(self, target: Target, options: KernelOptions | None = None, choose: Choose | None = None) -> None:
        self.sources, self._options, self._choose = Sources(target), options, choose or tuned_kernels
        self._subgraphs: dict[Node, Sequence[Kernel]] = {}  # the steps of main's calls to the accelerator
        self._holdable: Container[Value] = ()

    def routines(
        self, main: Function, row_updates: Sequence[Node] = (), holdable: Container[Value] = ()
    ) -> tuple[tuple[Routine, ...], tuple[Value, ...]]:
        self._holdable = holdable
        self._subgraphs = {node: () for node in main.nodes if node.attrs.get("device") == "accelerator"}
        order, names = self.order_kernels(main, row_updates=row_updates), _subgraph_names(list(self._subgraphs))
        routines = []
        for number, kernel in enumerate(order.kernels):
            inputs, outputs = (tuple(map(order.home, values)) for values in (kernel.inputs, kernel.outputs))
            if kernel.nodes and (call := kernel.nodes[0]) in names:
                assert isinstance(kernel, Caller)
                whole = replace(kernel, inputs=inputs, outputs=outputs)
                routines.append(self._routine(names[call], "accelerator", whole, self._subgraphs[call]))
            else:
                live = [value for value in dict.fromkeys(inputs) if not value.is_constant]
                whole = sequence_kernel([kernel], live, outputs, order.home, self.sources, reports=True)
                ops = list(dict.fromkeys(node.op for node in kernel.nodes))[:_NAMED_OPS] or ["copy"]
                routines.append(self._routine("_".join(["fused", *ops, str(number)]), "cpu", whole, [kernel]))
        return tuple(routines), order.results

    def _routine(self, name: str, device: Device, whole: Caller, steps: Sequence[Kernel]) -> Routine:
        return Routine(
            name,
            self.sources.symbol(whole.source),
            device,
            whole.inputs,
            whole.outputs,
            first_offset(whole.pieces),
            sum(aligned(size) for _, size in whole.pieces),
            whole.scratch_bytes,
            whole.workspace_bytes,
            tuple(Step(step.nodes, _shown_outputs(step)) for step in steps),
        )

    def order_kernels(
        self,
        function: Function,
        constants: dict[Value, Value] | None = None,
        in_place: Container[Value] = (),
        row_updates: Sequence[Node] = (),
    ) -> KernelOrder:
        """`constants` stand in for some of the parameters. An `in_place` result already holds its old value.

        A kernel writes straight into a result where it can. A result that is a parameter, a constant or a repeat of
        another gets a kernel that copies it.
        """
        kernels = list(self._choose(function, self.sources.target, self._options))
        kernels += map(rows_kernel, row_updates)
        kernels += [kernel for node in function.nodes if node.bodies for kernel in self._control(node)]
        groups, aliases = fuse(function, {node for kernel in kernels for node in kernel.nodes})
        kernels += [group_kernel(group, group.nodes[-1].output in in_place) for group in groups]
        kernels.sort(key=lambda kernel: max(node.serial for node in kernel.nodes))

        roots = dict(constants or {})
        for node in aliases:
            roots[node.output] = roots.get(node.inputs[0], node.inputs[0])
        unclaimed = {value for kernel in kernels for value in kernel.outputs}
        results, renamed = [], {}
        for result in function.results:
            root = roots.get(result, result)
            if root in unclaimed:
                unclaimed.remove(root)
                renamed[root] = result
                results.append(result)
            else:
                results.append(Value(result.type))
                kernels.append(copy_kernel(result, results[-1]))
        homes = {value: renamed.get(root, root) for value, root in roots.items()}
        return KernelOrder(kernels, tuple(results), homes | renamed)

    def _body(self, function: Function, in_place: Container[Value] = ()) -> Kernel:
        order = self.order_kernels(function, in_place=in_place)
        return sequence_kernel(order.kernels, function.params, order.results, order.home, self.sources)

    def _control(self, node: Node) -> list[Kernel]:
        if node.op == "call":
            return self._call(node, node.attrs["function"])
        if node.op == "if":
            return [if_kernel(node, self._body(node.attrs["then"]), self._body(node.attrs["otherwise"]), self.sources)]
        body: Function = node.attrs["body"]
        scan_outputs = _scan_outputs(body)
        in_place = [result in scan_outputs for result in body.results]
        condition = self._body(node.attrs["condition"])
        return [while_kernel(node, condition, self._body(body, scan_outputs), in_place, self.sources)]

    def _call(self, node: Node, function: Function) -> list[Kernel]:
        """A subgraph's conversion of an input that can be held becomes a routine of its own, which a run can skip."""
        arguments = dict(zip(function.params, node.inputs, strict=True))
        order = self.order_kernels(function, {param: value for param, value in arguments.items() if value.is_constant})
        live = {param: value for param, value in arguments.items() if not value.is_constant}
        reports, steps, before = node in self._subgraphs, [], []
        for step in order.kernels:
            source = live.get(order.home(step.inputs[0])) if len(step.inputs) == 1 else None
            converts = (
                all(inner.op in REARRANGEMENTS for inner in step.nodes)
                and order.home(step.outputs[0]) not in order.results
            )
            if reports and converts and source and source in self._holdable:
                before.append(replace(step, inputs=(source,)))
            else:
                steps.append(step)
        live |= {step.outputs[0]: step.outputs[0] for step in before}
        if reports:
            self._subgraphs[node] = steps
        kernel = sequence_kernel(steps, list(live), order.results, order.home, self.sources, reports)
        return [*before, replace(kernel, nodes=(node,), inputs=tuple(live.values()), outputs=node.outputs)]


def _row_updates(module: Module) -> list[Node]:
    """The nodes that make a next state by replacing rows of the state, where nothing else reads the old rows."""
    main = module.main
    pairs = zip(main.params[len(module.input_names) :], main.results[len(module.output_names) :], strict=True)
    return [
        node
        for state, following in pairs
        if (node := following.node) and replaces_rows(node) and main.sole_user(state) is node
        if [value is state for value in node.inputs] == [True, False, False]
    ]


def _shown_outputs(step: Kernel) -> tuple[Value, ...]:
    """A journal is no tensor of the model."""
    return step.outputs[:1] if step.nodes and step.nodes[-1].op == "scatter" else step.outputs


def _scan_outputs(body: Function) -> set[Value]:
    """The carried values of which each trip changes only some rows, as a scan's outputs.

    They are updated in place, since a copy on every trip would take quadratic time.
    """
    return {
        result
        for param, result in zip(body.params, body.results, strict=False)
        if (node := result.producer("scatter"))
        and body.sole_user(param) is node
        and [value is param for value in node.inputs] == [True, False, False]
        and not body.users[result]
        and body.results.count(result) == 1
        and not result.quant
        and result.dtype != "float16"
    }


def _subgraph_names(calls: Sequence[Node]) -> dict[Node, str]:
    """The functions' own names, unless one repeats or was not made by the partitioner."""
    owners = {call.attrs["function"].name: call for call in reversed(calls)}
    kept = {call: name for name, call in owners.items() if re.fullmatch(r"tidl_[0-9]+", name)}
    unused = (name for number in itertools.count() if (name := f"tidl_{number}") not in owners)
    return {call: kept.get(call) or next(unused) for call in calls}
