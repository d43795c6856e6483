"""The primitive operators. Each is a type rule and a NumPy definition; importing this package registers them all."""

from offramp.ir.ops import attention, camera, control, elementwise, layers, movement, reduction
from offramp.ir.ops.registry import OPS, Op

__all__ = ["OPS", "Op", "attention", "camera", "control", "elementwise", "layers", "movement", "reduction"]
