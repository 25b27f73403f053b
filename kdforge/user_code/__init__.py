"""Users' own Python: which files it is made of, running them, and whether they may run."""
