"""From a trained student to one file that runs without kdforge."""
