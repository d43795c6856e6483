"""Hands a calibrated model to other toolchains. Each has a folder, and a row here.

A SoC's description names the rows that it gets, under `exports`.
"""

from offramp.errors import OfframpError
from offramp.exporters.exporter import Exporter
from offramp.exporters.onnx.files import ONNX
from offramp.exporters.qnn.files import QNN
from offramp.exporters.tflite.files import TFLITE
from offramp.exporters.tidl.files import TIDL
from offramp.targets.soc import Soc

EXPORTERS = {"onnx": ONNX, "tflite": TFLITE, "tidl": TIDL, "qnn": QNN}


def exporters_for(soc: Soc) -> list[Exporter]:
    known = ", ".join(EXPORTERS)
    if not soc.exports:
        raise OfframpError(f"the description of the {soc.name} lists no `exports`; give it one or more of {known}")
    if unknown := [name for name in soc.exports if name not in EXPORTERS]:
        raise OfframpError(f"the description of the {soc.name} has the unknown export {unknown[0]!r}; use {known}")
    return [EXPORTERS[name] for name in dict.fromkeys(soc.exports)]
