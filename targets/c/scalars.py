"""How C spells a scalar type, a number and one operation. What needs more than an operator is in `scalar.h`."""

import math
from collections.abc import Sequence

import numpy as np

from offramp.ir.te.expr import INDEX, LIMITS, Expr
from offramp.ir.types import FLOATS

_FLOAT_TYPES = {"float16": "_Float16", "float32": "float", "float64": "double"}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_PLAIN = {"and": "&", "or": "|", "xor": "^", "equal": "==", "less": "<", "less_equal": "<="}
_LIBRARY_NAMES = {"round": "rint", "abs": "fabs"}
_OWN_FLOAT32 = ("exp", "expm1", "log", "tanh", "erf")


def c_type(dtype: str) -> str:
    return _FLOAT_TYPES.get(dtype) or ("uint8_t" if dtype == "bool" else f"{dtype}_t")


def literal(value: float, dtype: str) -> str:
    if dtype not in FLOATS:
        return (
            "INT64_MIN" if value == LIMITS[INDEX][0] else f"{value}u" if dtype in ("uint32", "uint64") else f"{value}"
        )
    suffix = "" if dtype == "float64" else "f"
    if math.isfinite(value):
        return f"{np.float32(value) if suffix else value!s}{suffix}"
    return f'__builtin_nan{suffix}("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf{suffix}()"


def operation(expr: Expr, operands: Sequence[str]) -> str:
    """C for `expr`, to be assigned to a variable of its type. Each operand is a name or a literal."""
    op, source, a, b = expr.op, expr.args[-1].dtype, operands[0], operands[-1]
    match op:
        case "affine":
            return _affine(expr, operands)
        case "where":
            return f"{a} ? {operands[1]} : {b}"
        case "check":
            return f"ofr_check({a}, {b}, &failed)"
        case "cast" if expr.dtype == "bool":
            return f"{a} != 0"
        case "cast" if source in FLOATS and expr.dtype not in FLOATS:
            return f"({c_type(expr.dtype)})ofr_whole({a})"
        case "cast" | "truncate":
            return f"({c_type(expr.dtype)}){a}"
        case "bitcast":
            return f"OFR_BITCAST({c_type(source)}, {c_type(expr.dtype)}, {a})"
        case "minimum" | "maximum":
            return f"{b} {'<' if op == 'minimum' else '>'} {a}{f' || {b} != {b}' * (source in FLOATS)} ? {b} : {a}"
        case "sign":
            return f"{a} > 0 ? 1 : {a} < 0 ? -1 : {a}"
        case "not":
            return f"!{a}" if source == "bool" else f"~{a}"
        case _ if op in _PLAIN:
            return f"{a} {_PLAIN[op]} {b}"
    return _float_operation(op, source, operands) if source in FLOATS else _integer_operation(expr, a, b)


def _float_operation(op: str, dtype: str, operands: Sequence[str]) -> str:
    if symbol := (_WRAPPING | {"div": "/"}).get(op):
        return f" {symbol} ".join(operands)
    if op == "neg":
        return f"-{operands[0]}"
    wide = dtype == "float64"
    if op == "mod" or (op in _OWN_FLOAT32 and not wide):
        return f"ofr_{op}_{'float64' if wide else 'float32'}({', '.join(operands)})"
    return f"__builtin_{_LIBRARY_NAMES.get(op, op)}{'' if wide else 'f'}({', '.join(operands)})"


def _integer_operation(expr: Expr, a: str, b: str) -> str:
    op, low, high = expr.op, *LIMITS[expr.dtype]
    # Unsigned arithmetic wraps where signed overflow would be undefined.
    unsigned = "(uint64_t)" if expr.dtype.endswith("64") else "(uint32_t)"
    if op in _WRAPPING:
        cast = "" if low < expr.low and expr.high < high else unsigned
        return f"{cast}{a} {_WRAPPING[op]} {cast}{b}"
    if op in ("neg", "abs"):
        return f"-{unsigned}{a}" if op == "neg" else f"{a} < 0 ? -{unsigned}{a} : {unsigned}{a}"
    if op in ("div", "floordiv", "mod", "fmod") and expr.args[0].low >= 0 and expr.args[1].low > 0:
        return f"{unsigned}{a} {'/' if 'div' in op else '%'} {b}"
    return f"ofr_{op}_{expr.dtype}({a}, {b})"


def _affine(expr: Expr, operands: Sequence[str]) -> str:
    coefficients, constant = expr.value
    reach = abs(constant) + sum(abs(k) * max(-x.low, x.high, 1) for k, x in zip(coefficients, expr.args, strict=True))
    terms = list(zip(coefficients, operands, strict=True))
    if reach > LIMITS[INDEX][1]:
        return " + ".join([f"(uint64_t){name} * {k % 2**64}u" for k, name in terms] + [f"{constant % 2**64}u"])
    parts = [(k, name if abs(k) == 1 else f"{name} * {abs(k)}") for k, name in terms]
    parts += [(constant, str(abs(constant)))] * (constant != 0)
    return " ".join(f"{'-' if k < 0 else '+'} {text}" for k, text in parts).removeprefix("+ ")
