"""The demo: a small trained classifier and detector, and the pictures of shapes that they tell apart."""
