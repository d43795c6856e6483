"""From a picture to a task's results, on the PC and on a board: this runs on Python 3.8, NumPy 1.19 and Pillow 8.1."""
