"""Image models: each family builds a `Network`, which then serves as a teacher or a student."""
