"""Measures a bundle against the model that it was compiled from: as a whole, and layer by layer."""
