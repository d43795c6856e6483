"""Native code: schedules, the C emitter and tuned kernels."""
