"""Hands a calibrated model to other toolchains. Each file format has a folder."""
