"""The calibration: every decision by name, its file, and how it is matched to a network again."""
