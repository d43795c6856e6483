"""The demo: a small trained classifier, and the pictures of shapes that it tells apart."""
