"""Judges exported TFLite files by LiteRT, which runs them, and by Arm's Vela, which says what reaches the NPU."""

import numpy as np
import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ethosu.vela import vela

from offramp.ir import Quant
from support.board_runtimes import INSTALLED, RUNTIMES, run_on_board
from support.tools import require

RESOLVERS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN")  # the last one uses XNNPACK
ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-512"}


def operator_names(content):
    model = tflite.Model.GetRootAsModel(content)
    operators = map(model.Subgraphs(0).Operators, range(model.Subgraphs(0).OperatorsLength()))
    return [tflite.opcode2name(model.OperatorCodes(one.OpcodeIndex()).BuiltinCode()) for one in operators]


def format_of(port):
    scale, zero_point = port["quantization"]
    return Quant.of(np.dtype(port["dtype"]).name, scale, zero_point) if scale else None


def run_in_reals(content, feed, runtime="BUILTIN", channels_last=()):
    """Takes and gives what the source model does: floats become the ports' codes, and codes become floats again.

    `runtime` is one of LiteRT's `RESOLVERS`, or one of the boards' `RUNTIMES`.
    """
    resolver = OpResolverType["BUILTIN" if runtime in RUNTIMES else runtime]
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    inputs, outputs, stored = interpreter.get_input_details(), interpreter.get_output_details(), []
    for port in inputs:
        values, quant = feed[port["name"]], format_of(port)
        values = values.transpose(0, 2, 3, 1) if port["name"] in channels_last else values
        stored.append(quant.encode(values) if quant and values.dtype.kind == "f" else values)
    if runtime in RUNTIMES:
        require(INSTALLED, "tflite-runtime with TFLite Micro")
        results = run_on_board(runtime, content, [np.array(values, order="C") for values in stored])
    else:
        interpreter.allocate_tensors()
        for port, values in zip(inputs, stored, strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        results = [interpreter.get_tensor(port["index"]) for port in outputs]
    formats = map(format_of, outputs)
    return [quant.decode(codes) if quant else codes for codes, quant in zip(results, formats, strict=True)]


def left_on_the_cpu(content, folder, accelerator="ethos-u65-256"):
    """The operators that Vela does not give to the NPU, by type."""
    (folder / "model.tflite").write_bytes(content)
    arguments = [folder / "model.tflite", "--output-dir", folder, "--accelerator-config", accelerator]
    assert vela.main(list(map(str, arguments))) == 0
    return [name for name in operator_names((folder / "model_vela.tflite").read_bytes()) if name != "CUSTOM"]
