"""Loads and runs a bundle. The kit carries this code, so it needs only Python 3.8 and NumPy."""
