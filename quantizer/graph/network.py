"""A partitioned module seen as one flat graph, so that no analysis has to think about calls."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from offramp import ir
from offramp.ir import Array, Function, Label, Module, Node, Value
from offramp.ir.cost import macs
from offramp.ir.evaluator import Step
from offramp.ir.ops import OPS
from offramp.ir.probes import selections
from offramp.ir.rewrite import Rule, clone, replay
from offramp.ir.traits import WEIGHTED

_ORDINARY_MACS = 1_900_000_000  # up to about ResNet-18, every step takes all the samples that it can use
_STATE_BYTES, _FEWEST_FRAMES = 256 << 20, 16  # where all states would take more, fewer frames are used

Samples = Sequence[Mapping[str, Array]]  # inputs by name; each reading may load them afresh
Change = Callable[[Value, Array], Array]  # gives the tensor to store in place of the one that was computed


@dataclass(frozen=True)
class Subset(Samples):
    samples: Samples
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[self.indices[index]]


class Frames(Samples):
    """The samples of a model with state, each with the state that the float model has on reaching it.

    So a step may take any of them, in any order. The state starts afresh at the indices in `starts`.
    """

    def __init__(self, module: Module, samples: Samples, starts: Collection[int]) -> None:
        self.samples, self.starts = samples, {0, *starts}
        affordable = _STATE_BYTES // (sum(array.nbytes for array in module.state) + 1)
        kept, state = set(evenly_spaced(len(samples), max(affordable, _FEWEST_FRAMES))), list(module.state)
        self._states: list[tuple[int, dict[str, Array]]] = []
        for index, sample in enumerate(samples):
            state = list(module.state) if index in self.starts else state
            if index in kept:
                self._states.append((index, dict(zip(state_names(module), state, strict=True))))
            inputs = [np.asarray(sample[name]) for name in module.input_names]
            state = ir.evaluate(module.main, [*inputs, *state])[-len(state) :]

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: Any) -> Any:
        place, state = self._states[index]
        return {**self.samples[place], **state}


def with_state(module: Module, samples: Samples) -> Samples:
    """The driver's samples say where each stream starts, if there are several."""
    return Frames(module, samples, getattr(samples, "starts", ())) if module.state else samples


def state_names(module: Module) -> list[str]:
    return [f"\0state {slot}" for slot in range(len(module.state))]  # no input has such a name


def evenly_spaced(total: int, count: int) -> list[int]:
    """Up to `count` indices below `total`."""
    return list(np.linspace(0, total, min(count, total), endpoint=False).astype(int).tolist())


def subgraph_of(node: Node) -> Function | None:
    function: Function | None = node.attrs["function"] if node.attrs.get("device") == "accelerator" else None
    return function


def channels(value: Value) -> int:
    """Statistics and gains run along the last axis, whatever it means."""
    return value.shape[-1] if value.shape else 1


def compute(node: Node, reals: Sequence[Array], activate: bool = True) -> Array:
    """The real result of an operator, before it is stored and optionally before its fused activation."""
    formula = OPS[node.op].evaluate
    assert formula is not None
    attrs = node.attrs if activate else {name: attr for name, attr in node.attrs.items() if name != "activation"}
    with np.errstate(all="ignore"):
        return np.asarray(formula(*reals, **attrs))


def real(value: Value, stored: Array) -> Array:
    return value.quant.decode(stored) if value.quant else stored


def changing(change: Change | None, held: Mapping[Value, Array] | None = None) -> Step:
    """The hook that passes each result through `change`, or gives what is `held` for it."""

    def stored(value: Value, computed: Array) -> Array:
        return held[value] if held and value in held else change(value, computed) if change else computed

    return lambda node, operands: list(map(stored, node.outputs, ir.evaluate_node(node, operands)))


class Network:
    """`nodes` lists everything in order, with each subgraph's nodes, which are `offloaded`, in place of its call."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.nodes: list[Node] = []
        self.offloaded: list[Node] = []
        self.subgraphs: list[Function] = []
        self._aliases: dict[Value, Value] = {}
        for node in module.main.nodes:
            if function := subgraph_of(node):
                self._aliases.update(zip(function.params, map(self.resolve, node.inputs), strict=True))
                self._aliases.update(zip(node.outputs, map(self.resolve, function.results), strict=True))
                self.subgraphs.append(function)
                self.offloaded += function.nodes
            self.nodes += function.nodes if function else [node]
        self.results = [self.resolve(value) for value in module.main.results]
        self.layers = [node for node in self.offloaded if node.op in WEIGHTED]
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(self.operands(node)):
                self.users[value].append(node)

    def resolve(self, value: Value) -> Value:
        """The value that a subgraph's parameter or a call's result stands for."""
        return self._aliases.get(value, value)

    def operands(self, node: Node) -> list[Value]:
        return [self.resolve(value) for value in node.inputs]

    def spent_by(self, node: Node) -> list[Value]:
        """The values that nothing after `node` reads."""
        touched = dict.fromkeys([*self.operands(node), *node.outputs])
        return [value for value in touched if not value.is_constant and self.users[value][-1:] in ([], [node])]

    @property
    def state_pairs(self) -> list[tuple[Value, Value]]:
        """Each item of state, as it comes in and as it goes out."""
        count = len(self.module.state)
        return list(zip(self.module.main.params[-count:], self.results[-count:], strict=True)) if count else []

    def _label_of(self, value: Value) -> Label | None:
        """A tensor's own label, or that of the input which it only converts."""
        while not value.label and (node := value.producer("convert", "transpose")):
            value = self.resolve(node.inputs[0])
        return value.label

    @cached_property
    def names(self) -> dict[Value, str]:
        """A unique name for each offloaded result: its own in the source model, or else its layer's."""
        seen: Counter[str] = Counter()
        names = {}
        for node in sorted(self.offloaded, key=lambda node: node.op in ("reshape", "transpose")):  # these need no range
            seen[name := label.name if (label := self._label_of(node.output)) else node.name] += 1
            names[node.output] = name if seen[name] == 1 else f"{name} #{seen[name]}"
        return names

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the subgraphs' layers, shapes and constants."""
        digest = hashlib.sha256()
        for node in self.offloaded:
            digest.update(f"{node.op} {self.names[node.output]} {node.output.shape}\n".encode(errors="replace"))
            for value in node.inputs:
                digest.update(value.array.tobytes() if value.is_constant else b"")
        return digest.hexdigest()[:16]

    @cached_property
    def selections(self) -> list[Value]:
        """The indices that the model chooses by comparing floats, in order."""
        chosen = selections(self, self.resolve)
        return [value for node in self.nodes for value in node.outputs if value in chosen]

    def affordable(self, most: int, fewest: int) -> int:
        """How many samples a step should take: `most` for a small model, and down to `fewest` for a large one."""
        return int(np.clip(most * _ORDINARY_MACS // (sum(map(macs, self.nodes)) + 1), fewest, most))

    def arguments(self, samples: Samples, count: int | None = None) -> Iterator[list[Array]]:
        """What to run the model on for `count` evenly spaced samples. For a model with state, those are `Frames`."""
        names = [*self.module.input_names, *state_names(self.module)]
        for sample in Subset(samples, evenly_spaced(len(samples), count or len(samples))):
            yield [np.asarray(sample[name]) for name in names]

    def trace(self, arguments: Sequence[Array], step: Step = ir.evaluate_node) -> Iterator[tuple[Value, Array]]:
        """Runs the model once, and yields each tensor as it is stored. `step` is the interpreter's hook."""
        given = dict(zip(self.module.main.params, arguments, strict=True))
        yield from given.items()
        yield from ir.interpret(self.nodes, given, step, self.resolve)

    def watch(self, arguments: Sequence[Array], values: Collection[Value], see: Callable[[Value, Array], None]) -> None:
        """Runs the model as far as it needs to, and shows the real contents of each of `values`."""
        pending = set(values)
        for value, stored in self.trace(arguments):
            if value in pending:
                see(value, real(value, stored))
                pending.remove(value)
            if not pending:
                return

    def map_subgraphs(self, transform: Callable[[Function], Function]) -> tuple[Module, dict[Value, Value]]:
        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
            subgraph = subgraph_of(node)
            return clone(node, inputs, function=transform(subgraph)) if subgraph else None

        main = self.module.main
        new = replay(main.nodes, {}, rule)
        return replace(self.module, main=Function(main.name, main.params, [new.get(v, v) for v in main.results])), new

    def rewrite(self, rule: Rule) -> tuple[Module, dict[Value, Value]]:
        """Applies `rule` to each offloaded node. Also returns what stands for the result of each node."""
        new: dict[Value, Value] = {}

        def transform(function: Function) -> Function:
            new.update(replay(function.nodes, {}, rule))
            return Function(function.name, function.params, [new.get(value, value) for value in function.results])

        module, outside = self.map_subgraphs(transform)
        return module, new | outside
