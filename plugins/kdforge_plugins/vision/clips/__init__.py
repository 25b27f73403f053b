"""Classifying clips with image models: their data, evaluator and task."""
