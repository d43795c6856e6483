"""What the ports of a model say about how it should be compiled."""

from offramp.errors import OfframpError
from offramp.frontends.streams.decoder import PAST, TOKENS
from offramp.frontends.streams.ports import likely_state
from offramp.ir import Module
from offramp.ir.passes import simplify
from offramp.messages import Notify
from offramp.options import CompileOptions
from offramp.streams.keywords import UNCALIBRATED_DECODER


def check_ports(module: Module, options: CompileOptions, notify: Notify) -> None:
    """Says where state is left to the caller, and refuses to calibrate a decoder of the Llama family."""
    if options.context or options.state:
        return
    if TOKENS in module.inputs and any(name.startswith(PAST) for name in module.inputs):
        calibrated = options.calibrates and options.calibration is not None
        if calibrated and any(node.op == "rms_normalize" for node in simplify(module).main.walk()):
            raise OfframpError(UNCALIBRATED_DECODER)
        notify("the model is a decoder; with --context N the bundle keeps its keys and values, and takes any length")
    elif pairs := likely_state(module):
        flags = " ".join(f"--state {output}={name}" for output, name in pairs.items())
        notify(f"some ports look like state, which is calibrated and checked here one step at a time; give {flags}")
