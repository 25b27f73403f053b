"""Classifying images, and what `kdforge init` and `kdforge search` choose from."""
