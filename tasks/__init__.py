"""What a model is for: its data and preprocessing, and each task's decoding, metric and drawing."""
