"""Decides which layers run on the accelerator, and gathers them into subgraphs."""

from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.pipeline import Partition, partition

__all__ = ["Fallback", "Partition", "partition"]
