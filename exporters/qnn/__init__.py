"""Qualcomm's Hexagon, through the QNN provider of ONNX Runtime: a model in its forms, its compiler and its emulator.

The forms are from the provider's documents, and from running small graphs in onnxruntime-qnn 2.9.
"""
