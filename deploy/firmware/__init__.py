"""A program as a static library for a Cortex-M with no operating system, and running that under QEMU."""
