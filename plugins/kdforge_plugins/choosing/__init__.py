"""How `kdforge init` chooses the models and the length of a run on images."""
