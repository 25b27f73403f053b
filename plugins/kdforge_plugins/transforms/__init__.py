"""Changes to the student at a stage's start."""
