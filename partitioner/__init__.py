"""Decides which layers the accelerator takes."""
