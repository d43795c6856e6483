"""What a model runs on: the SoC, its simulated accelerator (`mma`) and its CPU (`cpu`)."""
