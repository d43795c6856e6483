"""A calibrated model as standard ONNX."""
