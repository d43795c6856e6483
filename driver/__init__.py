"""Offramp compiles ONNX and TFLite models for an Arm CPU and a simulated DSP/matrix accelerator."""
