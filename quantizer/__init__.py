"""Gives the tensors of accelerator subgraphs their scales, and rounds their weights."""
