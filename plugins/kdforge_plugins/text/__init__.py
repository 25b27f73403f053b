"""Classifying text with transformers: its data, models and task."""
