"""Image models: a family builds a backbone, which a teacher or a student holds."""
