"""Image data sets: each lists rows, and `base` does the rest."""
