"""The steps of `kdforge search`: from a budget to the best small model."""
