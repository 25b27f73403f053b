"""The teacher's outputs for a view, computed live or replayed from the store."""
