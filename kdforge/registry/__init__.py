"""The hooks, and what the plugins answer to them. Nothing here imports torch."""
