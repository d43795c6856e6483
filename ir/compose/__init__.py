"""Operators written as short compositions of primitives, shared by the importers and the public builder."""
