"""The modules that a TVM + TIDL script uses, over Offramp's own pipeline.

`from offramp.compat import dlr, graph_executor, relay, tidl, tvm` replaces the script's imports.
docs/moving-from-tidl.md has the details.
"""
