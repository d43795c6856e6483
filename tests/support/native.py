"""Runs functions as generated code, many to one C compile, with no bundle and no runtime around them."""

import ctypes
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from offramp import ir
from offramp.errors import OfframpError
from offramp.targets.cpu.codegen.generator import Generator
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_library, write_sources

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_TASK = ctypes.CFUNCTYPE(None, _POINTER, _INT, _INT, _POINTER)
_PARALLEL = ctypes.CFUNCTYPE(None, _POINTER, _TASK, _POINTER, _INT)
_STEP_DONE = ctypes.CFUNCTYPE(None, _POINTER, _INT, ctypes.POINTER(_POINTER))
_ROUTINE = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, _POINTER)
_FILL = 0xA5
_MARGIN = 256


class _Context(ctypes.Structure):
    _fields_ = (("parallel", _PARALLEL), ("workspace", _POINTER), ("step_done", _STEP_DONE), ("error", ctypes.c_char_p))


class _Block:
    """Aligned memory that starts out as rubbish, between margins that must stay untouched."""

    def __init__(self, size, content=b""):
        self._whole = np.full(size + 3 * _MARGIN, _FILL, np.uint8)
        self._start = _MARGIN + -self._whole.ctypes.data % 64
        self.address = self._whole.ctypes.data + self._start
        self.bytes = self._whole[self._start :][:size]
        self.bytes[: len(content)] = np.frombuffer(content, np.uint8)

    def check(self):
        margins = self._whole[: self._start], self._whole[self._start + len(self.bytes) :]
        assert all((margin == _FILL).all() for margin in margins), "a routine wrote outside its buffers"


def _array(data, value):
    return np.frombuffer(data, value.type.storage).reshape(value.shape).copy()


class Native:
    """Call it with the stored form of each parameter. `threads` shares run one after another, the last first.

    `observe(step, arrays)` sees each step's outputs.
    """

    def __init__(self, function, routines, results, entries, weights):
        self.function, self.routines, self.results = function, routines, results
        self._entries, self._weights = entries, weights

    def __call__(self, *arguments, threads=1, observe=None):
        memory = {}
        for param, argument in zip(self.function.params, map(np.asarray, arguments), strict=True):
            assert (argument.shape, argument.dtype.name) == (param.shape, param.type.storage)
            memory[param] = _Block(argument.nbytes, argument.tobytes())
        for routine in self.routines:
            memory |= {value: _Block(value.type.nbytes) for value in routine.outputs}
            self._run(routine, [memory[value] for value in (*routine.inputs, *routine.outputs)], threads, observe)
        return [_array(memory[value].bytes.tobytes(), value) for value in self.results]

    def _run(self, routine, tensors, threads, observe):
        weights, scratch = self._weights.address + routine.weights_offset, _Block(routine.scratch_bytes)
        workspaces = [_Block(routine.workspace_bytes) for _ in range(threads)]

        def parallel(_, task, closure, count):
            for share in reversed(range(threads)):
                begin, end = count * share // threads, count * (share + 1) // threads
                if begin < end:
                    task(closure, begin, end, workspaces[share].address)

        def step_done(_, index, outputs):
            step = routine.steps[index]
            observe(step, [_array(ctypes.string_at(outputs[i], v.type.nbytes), v) for i, v in enumerate(step.outputs)])

        context = _Context(_PARALLEL(parallel), workspaces[0].address, _STEP_DONE(step_done if observe else 0), None)
        pointers = (_POINTER * len(tensors))(*(tensor.address for tensor in tensors))
        self._entries[routine.symbol](ctypes.byref(context), pointers, weights, scratch.address)
        for block in (*tensors, scratch, *workspaces):
            block.check()
        if context.error:
            raise OfframpError(context.error.decode())


def compile_all(graphs, target="host", flags=()):
    """A `Native` for each function or module."""
    target = find_target(target) if isinstance(target, str) else target
    functions = [graph.main if isinstance(graph, ir.Module) else graph for graph in graphs]
    generator = Generator(target)
    generated = [generator.routines(function) for function in functions]
    symbols = list({routine.symbol: None for routines, _ in generated for routine in routines})
    table = "".join(['#include "routine.h"\n', *(f"ofr_routine {symbol};\n" for symbol in symbols)])
    table += f'__attribute__((visibility("default"))) ofr_routine *const entries[] = {{{", ".join([*symbols, "0"])}}};'
    with tempfile.TemporaryDirectory() as folder:
        sources = write_sources({**generator.sources.files(), "entries.c": table}, Path(folder))
        build_library([replace(source, flags=tuple(flags)) for source in sources], target, Path(folder, "native.so"))
        library = ctypes.CDLL(f"{folder}/native.so")
    entries = dict(zip(symbols, (_ROUTINE * len(symbols)).in_dll(library, "entries"), strict=True))
    pool = generator.sources.weights.pack()
    weights = _Block(len(pool), pool)
    return [Native(function, *parts, entries, weights) for function, parts in zip(functions, generated, strict=True)]


def trace(build, *arrays):
    """The function that `build` makes of one parameter per array, or per (array of codes, Quant) pair."""
    pairs = [array if isinstance(array, tuple) else (array, None) for array in arrays]
    params = [ir.parameter(ir.TensorType(a.shape, "float32" if q else a.dtype.name, q)) for a, q in pairs]
    results = build(*params)
    return ir.Function("traced", params, [results] if isinstance(results, ir.Value) else results)
