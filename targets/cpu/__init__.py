"""Native code: schedules, the C emitter, tuned kernels and the toolchain."""
