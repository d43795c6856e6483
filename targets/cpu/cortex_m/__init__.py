"""The kernel family for Cortex-M cores, and the planning that fits a model into little RAM.

`program.py` lists the steps. The kernels are C, in `kernels/`, around inner loops that `dsp.py` or `helium.py` write in
assembly for each layer.
"""
