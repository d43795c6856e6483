"""The bundle: its format, its runtime and its loader."""
