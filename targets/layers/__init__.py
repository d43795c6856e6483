"""The integer layers that every back end runs, each defined in NumPy."""
