"""Enlarging pictures: the data, models, evaluator and task."""
