"""How long a node takes on the Arm cores.

The constants are assumptions: only the convolution rate in a description has a published source.
"""

from offramp.ir import Node, Value
from offramp.ir.cost import macs
from offramp.ir.traits import traits_of
from offramp.targets.soc import Arm

NOMINAL = Arm(cores=4, clock_ghz=1.5, cache_kb=512, gmacs_per_s=8.0)  # ranks choices where no CPU is described

_CALL_MS = 0.002
_DDR_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 2, 8  # for all cores together
_SIMPLE_CYCLES, _OTHER_CYCLES = 0.5, 4  # per element and core
_MAC_SPEEDUP = {1: 2.5, 2: 1.25}  # of integer operands over floats, by their bytes


def node_ms(node: Node, arm: Arm, code_bytes: int | None = None) -> float:
    """`code_bytes` prices a node as it will be once its floats are quantized to that width.

    A branch counts as its slower side, and a loop as one trip.
    """
    if node.bodies:
        totals = [sum(node_ms(inner, arm, code_bytes) for inner in body.nodes) for body in node.bodies]
        return _CALL_MS + (max(totals) if node.op == "if" else sum(totals))
    traits = traits_of(node)
    if traits.reads == "nothing":
        return 0.0

    def size(value: Value) -> int:
        is_float = value.dtype == "float32" and not value.quant
        return value.size * code_bytes if code_bytes and is_float else value.type.nbytes

    read = (node.output,) if traits.reads == "picks" else node.inputs
    maps = sum(size(value) for value in (*read, node.output) if not value.is_constant)
    streamed = sum(size(value) for value in read if value.is_constant) + max(maps - 1024 * arm.cache_kb, 0)
    memory_ns = (maps / _CACHE_BYTES_PER_CYCLE + streamed / _DDR_BYTES_PER_CYCLE) / arm.clock_ghz
    if count := macs(node):
        known = arm.int8_gmacs_per_s if code_bytes == 1 else None
        compute_ns = count / (known or arm.gmacs_per_s * (_MAC_SPEEDUP[code_bytes] if code_bytes else 1))
    elif traits.reads == "windows":
        compute_ns = _elements_ns(node.output.size * node.attrs["window"].taps, _SIMPLE_CYCLES, arm)
    else:
        cycles = _SIMPLE_CYCLES if traits.light else _OTHER_CYCLES
        compute_ns = _elements_ns(max(value.size for value in (*read, node.output)), cycles, arm)
    return _CALL_MS + max(compute_ns, memory_ns) / 1e6


def conversion_ms(value: Value, arm: Arm) -> float:
    """Quantizing or dequantizing a tensor. One that holds codes or integers already needs neither."""
    is_float = value.dtype == "float32" and not value.quant
    return _elements_ns(value.size, _SIMPLE_CYCLES, arm) / 1e6 if is_float else 0.0


def _elements_ns(count: int, cycles_each: float, arm: Arm) -> float:
    return count * cycles_each / arm.cores / arm.clock_ghz
