"""Chooses each tensor's precision: 8 bits, 16 bits, or float on the CPU. A layer is as wide as the tensor it reads.

`prices.py` says what each choice costs in predicted error and estimated time, under the SoC's rules. The other files
hold the steps that choose.
"""
