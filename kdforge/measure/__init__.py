"""What a model costs, how it scores, and whether two scores differ."""
