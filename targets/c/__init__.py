"""Prints loop nests in C and its dialects, for the CPU and the GPU alike."""
