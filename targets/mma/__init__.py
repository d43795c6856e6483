"""The timing model of a DSP/matrix accelerator."""
