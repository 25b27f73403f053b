"""Hardware, signals, files, errors and the console."""
