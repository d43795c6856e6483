"""ONNX and TFLite to IR."""
