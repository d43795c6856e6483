"""`offramp.Builder`: graphs written in Python."""
