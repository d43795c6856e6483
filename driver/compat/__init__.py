"""`relay`, `tidl` and `dlr` as a TVM + TIDL script uses them, over Offramp's own pipeline.

`from offramp.compat import dlr, relay, tidl` replaces the script's imports. docs/moving-from-tidl.md has the details.
"""
