"""A file for each loss, and the few pieces that several share."""
