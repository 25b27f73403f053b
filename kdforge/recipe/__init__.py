"""A recipe: from TOML text to validated settings and the plugin parts that it names."""
