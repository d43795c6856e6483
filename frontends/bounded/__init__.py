"""Tensors whose length along one axis depends on the data, for both importers.

The IR has only fixed shapes. Such a tensor is an ordinary value, padded to a bound, and `Bounds` keeps its valid length
on the side while the model is imported. Nothing of that is left afterwards but masks, and the outputs' lengths.
"""

from offramp.frontends.bounded.extents import Extent
from offramp.frontends.bounded.propagation import follow
from offramp.frontends.bounded.table import Bounds

__all__ = ["Bounds", "Extent", "follow"]
