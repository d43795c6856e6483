"""Turns a module into C: fusion, schedules, the emitter, and the routines that string kernels together."""

from offramp.targets.cpu.codegen.generator import generate

__all__ = ["generate"]
