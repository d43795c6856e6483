"""Hands a calibrated model to other toolchains, as standard ONNX."""
