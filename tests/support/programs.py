"""Small programs assembled from routines.c, which test the bundle and its runtime apart from the code generator."""

from pathlib import Path

import numpy as np

from offramp import ir
from offramp.targets.cpu.kernel import Weights
from offramp.targets.cpu.target import find_target
from offramp.targets.program import Entry, Program, Routine, Step, store_states

SIZE = 1001
FACTORS = np.linspace(0.5, 1.5, SIZE, dtype=np.float32)


class Assembler:
    def __init__(self):
        self.inputs, self.states, self.routines, self.pool = {}, {}, [], Weights()

    def input(self, name, shape=(SIZE,), dtype="float32", quant=None):
        self.inputs[name] = ir.parameter(ir.TensorType(shape, dtype, quant), name)
        return self.inputs[name]

    def state(self, initial):
        value = ir.parameter(ir.TensorType(initial.shape))
        self.states[value] = initial
        return value

    def scale_twice(self, x, factors, device="cpu"):
        middle = ir.parameter(x.type)
        middle.label = ir.Label(f"middle{len(self.routines)}", (0,), (1, x.size), tuple(factors.tolist()))
        return self._add("scale_twice", device, [x], x.size, factors.tobytes(), [middle])

    def add(self, a, b, device="cpu"):
        return self._add("add_numbers", device, [a, b], a.size)

    def copy(self, x, device="cpu", symbol="copy_bytes"):
        return self._add(symbol, device, [x], x.type.nbytes)

    def _add(self, symbol, device, inputs, count, floats=b"", earlier_steps=()):
        index, output = len(self.routines), ir.parameter(inputs[0].type)
        origin = ir.Origin(f'layer "{index}"/é', symbol)
        steps = tuple(Step((ir.Node(symbol, [], {}, [], [origin]),), (value,)) for value in (*earlier_steps, output))
        weights = np.int32(count).tobytes().ljust(64, b"\0") + floats
        name = f"{'cpu' if device == 'cpu' else 'tidl'}_{sum(r.device == device for r in self.routines)}"
        memory = self.pool.add(weights), len(weights), len(floats), len(floats)
        self.routines.append(Routine(name, symbol, device, tuple(inputs), (output,), *memory, steps))
        return output

    def program(self, outputs, next_states=(), target="host", **meaning):
        results = (*outputs.values(), *next_states)
        main = ir.Function("main", [*self.inputs.values(), *self.states], results)
        module = ir.Module(main, tuple(self.inputs), tuple(outputs), tuple(self.states.values()), **meaning)
        sources = {"routines.c": Path(__file__).with_name("routines.c").read_text()}
        entries = (Entry(module, tuple(self.routines), results),)
        return Program(find_target(target), entries, store_states(entries, self.pool), self.pool.pack(), sources)


def split_program(factors=FACTORS, target="host"):
    """Two branches, one on each device, joined on the CPU. `split_result` is what it computes."""
    assembler = Assembler()
    x, y = assembler.input("x"), assembler.input("y")
    left = assembler.scale_twice(x, factors, "accelerator")
    right = assembler.scale_twice(assembler.copy(y), factors[::-1])
    total = assembler.scale_twice(assembler.add(left, right), factors, "accelerator")
    return assembler.program({"total": total, "left": assembler.copy(left)}, target=target)


def split_feed(seed=0):
    x, y = np.random.default_rng(seed).normal(size=(2, SIZE)).astype(np.float32)
    return {"x": x, "y": y}


def split_result(feed, factors=FACTORS):
    left = feed["x"] * factors * factors
    return [(left + feed["y"] * factors[::-1] * factors[::-1]) * factors * factors, left]


def summing_program(target="host"):
    """Returns its state, which starts as FACTORS, and adds the input to it."""
    assembler = Assembler()
    x, total = assembler.input("x"), assembler.state(FACTORS)
    before = assembler.copy(total, "accelerator")
    return assembler.program({"before": before}, [assembler.add(x, total)], target)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
