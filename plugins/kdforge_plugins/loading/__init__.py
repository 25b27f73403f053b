"""Users' checkpoints and modules, and models from a hub."""
