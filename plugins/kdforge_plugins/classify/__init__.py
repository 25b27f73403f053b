"""What classifiers of images, clips and text share."""
