"""What TI's tools read, beside the ONNX models: name lists, a prototxt of ranges, and compile options.

The facts are from edgeai-tidl-tools: docs/operators.md, quantization.md, quantization_proto.md and
model_compilation.md.
"""
