"""Whether distillation helped: the same student on the labels alone, and the difference."""
