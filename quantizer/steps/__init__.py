"""The steps that choose gains, ranges and weights. `pipeline.py` has their order."""
