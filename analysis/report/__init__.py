"""What a compile or a check found, as data, as text and as pictures."""

from offramp.analysis.report.build import build_report
from offramp.analysis.report.files import write_report
from offramp.analysis.report.model import Fidelity, LayerError, OutputFidelity, Validation, Widening
from offramp.analysis.report.summary import Report

__all__ = [
    "Fidelity",
    "LayerError",
    "OutputFidelity",
    "Report",
    "Validation",
    "Widening",
    "build_report",
    "write_report",
]
