"""Tensor expressions: what each element of a tensor is, as a scalar function of its indices."""
