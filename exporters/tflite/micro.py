"""Which operators TFLite Micro has no kernel for. It is the runtime on the Cortex-M beside an Ethos-U."""

from offramp.exporters.tflite.flatbuffer import Operator

_ABSENT = ("ATAN2", "GELU", "POW", "REDUCE_ANY", "REDUCE_PROD", "TILE", "TOPK_V2")
_OF_ANY_TYPE = ("RESHAPE", "SQUEEZE", "BROADCAST_TO", "IF", "WHILE")
_ONLY_FLOAT = ("EXP", "LOG")
_NO_INT16 = ("GATHER", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR")
_ON_INT32 = (
    *("ADD", "SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "EQUAL", "LESS", "LESS_EQUAL"),
    *("CAST", "CONCATENATION", "SLICE", "STRIDED_SLICE", "PAD", "PADV2"),
)
_ON_BOOLEANS = (
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "EQUAL", "NOT_EQUAL", "REDUCE_ALL"),
    *("CAST", "CONCATENATION", "SLICE", "STRIDED_SLICE"),
)


def micro_lacks(operator: Operator) -> str | None:
    """The operator in words, if there is no kernel for it."""
    name, made = operator.name, operator.outputs[0].dtype
    dtype = operator.inputs[1 if name == "SELECT_V2" else 0].dtype
    if name in _ABSENT:
        return name
    if name == "CAST" and made not in ("int8", "int16", "int32", "uint32", "float32"):
        return f"CAST to {made}"
    has_kernel = {
        "float32": True,
        "int8": name not in _ONLY_FLOAT,
        "int16": name not in (*_ONLY_FLOAT, *_NO_INT16),
        "uint8": name in ("QUANTIZE", "DEQUANTIZE"),
        "int32": name in _ON_INT32,
        "bool": name in _ON_BOOLEANS,
    }
    return None if name in _OF_ANY_TYPE or has_kernel.get(dtype) else f"{name} on {dtype}"
