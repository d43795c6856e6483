"""A file for each public function, and for each command that has none."""
