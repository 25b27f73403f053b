"""What the Python functions and the commands both call."""
