"""Modules and data in memory, for `distill` and `Distiller`."""
