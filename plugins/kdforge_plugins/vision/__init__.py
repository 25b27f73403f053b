"""Images: decoding, views and backbones, and the tasks that are built on them."""
