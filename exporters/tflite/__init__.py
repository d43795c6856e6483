"""A calibrated model as a TFLite file, for LiteRT and for the compilers of NPUs.

`ports.py` chooses the inputs and outputs, `legalize.py` rewrites the graph until each node is one of the operators in
`operators.py`, `writer.py` turns nodes into operators, and `flatbuffer.py` turns those into bytes.
"""
