"""What `offramp.export` does with the files that the exporters make: reads them back, judges them, and completes them.

`reading.py` imports a written model and `judging.py` gives its verdict. `ends.py` builds the bundles that stand before
and after it on the board. `record.py` lets `eval` and `compare` find all that again.
"""
