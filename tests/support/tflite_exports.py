"""Judges exported TFLite files by LiteRT, which runs them, and by Arm's Vela, which says what reaches the NPU."""

import numpy as np
import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ethosu.vela import vela

from offramp.ir import Quant

RESOLVERS = ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN")  # the last one uses XNNPACK


def operator_names(content):
    model = tflite.Model.GetRootAsModel(content)
    operators = map(model.Subgraphs(0).Operators, range(model.Subgraphs(0).OperatorsLength()))
    return [tflite.opcode2name(model.OperatorCodes(one.OpcodeIndex()).BuiltinCode()) for one in operators]


def format_of(port):
    scale, zero_point = port["quantization"]
    return Quant.of(np.dtype(port["dtype"]).name, scale, zero_point) if scale else None


def run_in_reals(content, feed, resolver="BUILTIN", channels_last=()):
    """Takes and gives what the source model does: floats become the ports' codes, and codes become floats again."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[resolver])
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        values, quant = feed[port["name"]], format_of(port)
        values = values.transpose(0, 2, 3, 1) if port["name"] in channels_last else values
        interpreter.set_tensor(port["index"], quant.encode(values) if quant and values.dtype.kind == "f" else values)
    interpreter.invoke()
    results = [(interpreter.get_tensor(port["index"]), format_of(port)) for port in interpreter.get_output_details()]
    return [quant.decode(codes) if quant else codes for codes, quant in results]


def left_on_the_cpu(content, folder, accelerator="ethos-u65-256"):
    """The operators that Vela does not give to the NPU, by type."""
    (folder / "model.tflite").write_bytes(content)
    arguments = [folder / "model.tflite", "--output-dir", folder, "--accelerator-config", accelerator]
    assert vela.main(list(map(str, arguments))) == 0
    return [name for name in operator_names((folder / "model_vela.tflite").read_bytes()) if name != "CUSTOM"]
