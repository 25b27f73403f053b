"""Classifying images, and how `kdforge init` chooses the models and the length of a run."""
