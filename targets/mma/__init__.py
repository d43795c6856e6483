"""The timing model of a SoC: its matrix accelerator, its Arm cores and the hand-overs between them."""
