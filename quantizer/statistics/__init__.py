"""What is measured on the samples, or predicted from those measurements. Nothing here decides anything."""
