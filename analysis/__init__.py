"""What a compile found: the comparison with the source model, and the report."""
