"""The simulated accelerator: integer layers, their NumPy definition, and their timing."""
