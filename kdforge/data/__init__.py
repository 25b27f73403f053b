"""Which samples make each batch, and loading them."""
