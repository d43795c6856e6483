"""The typed, static-shape graph that every other folder reads and writes."""

from offramp.ir import builder
from offramp.ir.activation import RELU, RELU6, Activation
from offramp.ir.evaluator import evaluate, evaluate_module, evaluate_node, interpret
from offramp.ir.graph import Function, Label, Module, Node, Origin, ValidLength, Value, set_label
from offramp.ir.make import apply, apply_all, constant, originating_from, parameter
from offramp.ir.types import Array, Quant, Shape, TensorType
from offramp.ir.verifier import verify
from offramp.ir.window import Window

__all__ = [
    "RELU",
    "RELU6",
    "Activation",
    "Array",
    "Function",
    "Label",
    "Module",
    "Node",
    "Origin",
    "Quant",
    "Shape",
    "TensorType",
    "ValidLength",
    "Value",
    "Window",
    "apply",
    "apply_all",
    "builder",
    "constant",
    "evaluate",
    "evaluate_module",
    "evaluate_node",
    "interpret",
    "originating_from",
    "parameter",
    "set_label",
    "verify",
]
