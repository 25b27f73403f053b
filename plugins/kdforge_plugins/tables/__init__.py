"""Labels, splits and files, for any kind of sample."""
